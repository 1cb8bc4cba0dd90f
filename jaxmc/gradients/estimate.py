"""A Monte Carlo estimate with its error, and the state to start the next one from."""

import jax

from jaxmc.core.pytrees import PyTree, pytree
from jaxmc.model.findings import Problem
from jaxmc.run.following import WarmStart
from jaxmc.run.result import Result


@pytree
class Estimate:
    """One independent estimate from each chain. A pytree.

    Attributes:
        by_chain: Each leaf is led by the chain axis. It is differentiable, so
            `Estimate(jax.jacfwd(...))` of it gives a derivative with its own error.
        result: The run behind the estimate.
        warm_start: The chains and their tuning, for the next `expectation` or for `persistent`.
    """

    by_chain: PyTree
    result: Result | None = None
    warm_start: WarmStart | None = None

    @property
    def _axis(self) -> int:
        # Under vmap, the batch axes come first.
        return 0 if self.result is None else self.result.run.iteration.ndim

    @property
    def value(self) -> PyTree:
        """The mean over chains."""
        return jax.tree.map(lambda leaf: leaf.mean(self._axis), self.by_chain)

    @property
    def error(self) -> PyTree:
        """The Monte Carlo standard error of `value`."""
        axis, values = self._axis, jax.lax.stop_gradient(self.by_chain)
        return jax.tree.map(lambda x: x.std(axis, ddof=1) / x.shape[axis] ** 0.5, values)

    @property
    def problems(self) -> tuple[Problem, ...]:
        """The problems of the run. Read them outside `jit`."""
        return () if self.result is None else self.result.problems
