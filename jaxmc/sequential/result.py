"""The function `smc`, and its result."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from jax import Array

from jaxmc import diagnostics
from jaxmc.core.arguments import optional_count
from jaxmc.core.pytrees import PyTree, is_traced, on_host, pytree
from jaxmc.core.staging import is_tracing
from jaxmc.core.variables import listed
from jaxmc.run import config
from jaxmc.run.result import RESULT_TYPES, Result
from jaxmc.run.sample import warned
from jaxmc.sequential.bayes import Bayes, read_bayes
from jaxmc.sequential.derivative import with_evidence_derivative
from jaxmc.sequential.driver import Driver, Start
from jaxmc.sequential.modes import Mode, modes_of
from jaxmc.sequential.options import Options
from jaxmc.sequential.verdict import Annealed, SmcVerdict

_FEWEST_PARTICLES = 16


def smc(
    key: Array,
    log_likelihood: Any,
    prior: PyTree = None,
    data: PyTree = None,
    *,
    kernel: Any = None,
    num_particles: int | None = None,
    dtype: Any = None,
    devices: Any = None,
    progress: bool | None = None,
) -> "SmcResult":
    """Draw from a posterior and find its evidence, by tempering particles from the prior.

    It makes 16 independent runs, and chooses the temperatures and the number of moves at each. It
    also works under `jax.jit` and `jax.vmap`, where it makes one attempt and raises nothing.
    `log_evidence` is differentiable, once, in the data and in whatever the model closes over.

    Args:
        key: One JAX key. The same call with the same key gives the same result.
        log_likelihood: A function of the position, with its constants. Or what `from_numpyro` or
            `from_pymc` returned, alone; its factors count as likelihood.
        prior: A distribution from `jaxmc.dist` or NumPyro, or a dict or other tree of them. It
            also gives the position its shapes and supports.
        data: Passed last to the likelihood, as in `sample`.
        kernel: The moves. By default they are steps of many lengths and fresh draws, or HMC
            above 10 dimensions, with a Gibbs block for each discrete variable.
        num_particles: In each run. By default it grows until the log evidence has an error of
            about 0.1, or more would take over about a minute.
        dtype: As for `sample`, like `devices` and `progress`.
    """
    options = Options(
        optional_count("num_particles", num_particles, _FEWEST_PARTICLES),
        config.read_dtype(dtype),
        config.read_devices(devices),
        progress,
    )
    bayes = read_bayes(log_likelihood, prior, data, kernel)
    result: Any = _outcome(Driver(bayes, config.read_key(key), options))
    return result if is_tracing() else warned(result)  # type: ignore[return-value]


def _outcome(driver: Driver, start: Start | None = None) -> Result:
    return with_evidence_derivative(driver, start) if is_tracing() else driver.finish(start)


@pytree
class SmcResult(Result):
    """A `Result` whose draws are equally weighted particles, led by (run, particle)."""

    @property
    def _annealed(self) -> Annealed:
        assert isinstance(self.run.kernel, Annealed)
        return self.run.kernel

    @cached_property
    def modes(self) -> tuple[Mode, ...]:
        """The parts of the posterior that valleys separate, the heaviest first.

        Each has a `weight` with its `weight_error`, and the `mean` and `std` of its draws. Those
        under half a percent are counted with a neighbour.
        """
        self.require_values()
        return modes_of(self.draws)

    def update(self, key: Array, more_data: PyTree, *, so_far: Sequence[Any] = ()) -> "SmcResult":
        """The result with the likelihood of more data added, and the evidence of all so far.

        The new data must be independent of the old, given the variables. If the particles cannot
        follow it, the runs start again from the prior with more.

        Args:
            more_data: As `data` was, of any length. For a NumPyro or PyMC model it may also be what
                `from_numpyro` or `from_pymc` returns for the new data alone.
            so_far: For a result that was loaded or came out of `jit`, and so has lost its model:
                the arguments of `smc` after the key, and then the data of each update.
        """
        if not is_traced(self):
            self.require_values()
            if self._annealed.beta < 1:
                raise ValueError("This result is unfinished. Finish it first with jaxmc.resume.")
        bayes, options = self._call_or(so_far)
        start = self._start(np.zeros(()), len(bayes.batches))
        driver = Driver(bayes.with_batch(more_data), config.read_key(key), options)
        result: Any = _outcome(driver, start)
        return result if is_tracing() else warned(result)  # type: ignore[return-value]

    def _call_or(self, so_far: Sequence[Any]) -> tuple[Bayes, Options]:
        if so_far:
            first, *rest = so_far
            own, later = ([None, None], rest) if isinstance(first, dict) else (rest[:2], rest[2:])
            bayes = read_bayes(first, *[*own, None][:2], None)  # type: ignore[call-arg]
            return reduce(Bayes.with_batch, later, bayes), Options()
        if not hasattr(self, "_call"):
            raise ValueError(
                "This result does not hold its model. Pass it to update, as in "
                "so_far=(log_likelihood, prior, data)."
            )
        return self._call

    def _start(self, beta: Any, num_settled: int) -> Start:
        annealed = on_host(self._annealed)
        positions = on_host(self.draws if annealed.positions is None else annealed.positions)
        return Start(positions, annealed.log_evidences, beta, num_settled, annealed.witness)

    def _finished(self, progress: bool | None) -> Result:
        annealed = self._annealed
        if annealed.beta == 1 or not hasattr(self, "_call"):
            raise ValueError(
                "resume goes on only with an smc result that was just interrupted. Add data with "
                "result.update, or call smc again with a larger num_particles."
            )
        bayes, options = self._call
        driver = Driver(bayes, self.run.noise.fork("resumed"), replace(options, progress=progress))
        return driver.finish(self._start(annealed.beta, annealed.num_settled))

    def _verdict(self) -> Any:
        self.require_values()
        return SmcVerdict(on_host(self.run), self.layout)

    def summary(self, variables: str | Sequence[str] | None = None) -> diagnostics.Summary:
        """The usual table, above any problems, the evidence and the weights of the modes."""
        self.require_values()
        table, weights = diagnostics.summary(self), [f"{x.weight:.1%}" for x in self.modes]
        notes = [f"The log evidence is {self.log_evidence:.2f} ± {self.log_evidence_error:.2f}."]
        if len(weights) > 1:
            notes.append(f"There are {len(weights)} modes, with {listed(weights)} of the mass.")
        table = replace(table, notes=(*table.notes, *notes))
        return table if variables is None else table.of(variables)

    def __repr__(self) -> str:
        return super().__repr__().replace("chains", "runs", 1).replace("draws", "particles", 1)


RESULT_TYPES[Annealed] = SmcResult
