"""Chains that live in a training loop: a pair of pure functions, as in Optax."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core import staging
from jaxmc.core.arguments import optional_count, require_count
from jaxmc.core.chain_map import with_batch_last
from jaxmc.core.jaxprs import open_closure
from jaxmc.core.pytrees import PyTree, precision, take
from jaxmc.gradients.expectation import refuse_bounds, require_density
from jaxmc.kernels.hamiltonian.following import with_following_hmc
from jaxmc.model.data import cast
from jaxmc.model.starts import bad_start, per_chain
from jaxmc.model.target import Target
from jaxmc.run import config, following
from jaxmc.run import program as programs
from jaxmc.run.config import Model, Request
from jaxmc.run.following import PersistentState, WarmStart
from jaxmc.run.setup import set_up
from jaxmc.tuning.tuner import EndlessClock

_NUM_CHAINS = 32
# Fewer chains than this neither fill the vector lanes nor show the tuners a covariance.
_MANY_CHAINS = 16


def persistent(
    log_density: Callable[..., Any] | None,
    num_chains: int | None = None,
    kernel: Any = None,
    constraints: Any = None,
    *,
    num_steps: int = 1,
) -> "Persistent":
    """Chains that keep their state and go on tuning while their target moves.

    It unpacks as `init, step`. Both are pure, and work under `jit`, `vmap` and `scan`. Nothing
    checks the draws as `sample` does, so watch `state.is_behind`.

    Args:
        log_density: As for `sample`, like `constraints`.
        num_chains: By default 32. One will do.
        kernel: Any kernel. By default as for `sample`, except that below 16 chains HMC takes
            three leapfrog steps with a diagonal metric.
        num_steps: The kernel's steps in each call of `step`.
    """
    counts = optional_count("num_chains", num_chains, 1), require_count("num_steps", num_steps, 1)
    return Persistent(log_density, kernel, constraints, *counts)


@dataclass(frozen=True, eq=False)
class Persistent:
    """What `persistent` returns."""

    log_density: Callable[..., Any] | None
    kernel: Any
    constraints: Any
    num_chains: int | None
    num_steps: int

    def __iter__(self) -> Iterator[Callable[..., PersistentState]]:
        return iter((self.init, self.step))

    def _model(self, init: Any, kernel: Any, data: PyTree) -> Model:
        model = config.read_model(self.log_density, init, kernel, data, self.constraints, None)
        return replace(model, fixes_data=False)

    def init(self, key: Array, position: Any, data: PyTree = None) -> PersistentState:
        """The state before any step. `position` is as `sample`'s `init`, or a `warm_start`."""
        is_warm, kernel = isinstance(position, WarmStart), self.kernel
        if is_warm:
            position, kernel = per_chain(position.positions), position.kernel
        model = self._model(position, kernel, data).with_repairs(Request())
        num_chains = config.read_chains(model, self.num_chains) or _NUM_CHAINS

        def start() -> PersistentState:
            setup = set_up(model, config.read_key(key), num_chains)
            is_few = num_chains < _MANY_CHAINS
            kernel = with_following_hmc(setup.kernel) if is_few else setup.kernel
            numbers, reach = np.arange(num_chains, dtype=np.uint32), cast(np.ones(()))
            call = partial(staging.call, must_compile=setup.program.is_opaque)
            starts = call(programs.find_starts, setup.program, setup.start, numbers, reach)
            if not staging.is_tracing() and (error := bad_start(setup.program.target, *starts)):
                raise error
            # Chains that are already warm need no search for the posterior.
            clock = EndlessClock.at(np.int32(EndlessClock.SEARCH_STEPS * is_warm), 0 * reach)
            return call(following.first_state, setup.program, kernel, clock, *starts)

        with precision():
            return _without_derivatives(start, is_batch_last=False)

    def step(self, key: Array, state: PersistentState, data: PyTree = None) -> PersistentState:
        """The state after a step on the target for this data. No derivative flows through it."""
        if not isinstance(state, PersistentState):
            raise TypeError(f"step takes a key, then the state from init, but got {state!r}.")
        if np.ndim(state.count):
            raise ValueError("This state came from jax.vmap of init, so step needs jax.vmap too.")
        num_chains, noise = len(state.log_density), config.read_key(key)

        def advance() -> PersistentState:
            model = self._model(take(state.chains.position, (..., 0)), state.kernel, data)
            program = set_up(model, noise, num_chains).program
            count = None if self.num_steps == 1 else np.int32(self.num_steps)
            return staging.call(following.advance, program, state, count, must_compile=True)

        with precision():
            return _without_derivatives(advance, is_batch_last=num_chains < _MANY_CHAINS)

    def _log_densities(self, state: PersistentState, data: PyTree) -> tuple[Target, Array]:
        require_density(self.log_density)
        target = Target(self.log_density, data, refuse_bounds(self.constraints))
        return target, jax.vmap(target.unchecked)(state.position)

    def mean_log_density(self, state: PersistentState, data: PyTree = None) -> Array:
        """The chains' mean log density. Its gradient estimates that of the log evidence.

        That is Fisher's identity, so the density must include every term that depends on what is
        differentiated, normalising constants too.
        """
        return self._log_densities(state, data)[1].mean()

    def expectation(
        self,
        fn: Callable[..., PyTree],
        state: PersistentState,
        data: PyTree = None,
        *,
        differentiate_fn: bool = True,
    ) -> PyTree:
        """The chains' mean of `fn(position)`, with the derivatives that `jaxmc.expectation` has.

        It needs two chains or more, and does not look for an edge that moves with the inputs.
        """
        target, heights = self._log_densities(state, data)
        if (count := len(heights)) < 2:
            raise ValueError(
                "The derivative of an expectation is a covariance across chains, so it needs "
                "num_chains of 2 or more. One chain serves for mean_log_density."
            )
        values = jax.vmap(lambda x: target.call(fn, x))(state.position)
        values = values if differentiate_fn else lax.stop_gradient(values)
        # The weights are all equal, and their derivatives give the unbiased sample covariance.
        weights = jax.nn.softmax((heights - lax.stop_gradient(heights)) * count / (count - 1))
        return jax.tree.map(lambda x: jnp.tensordot(weights, x.astype(weights.dtype), 1), values)


def _without_derivatives(fn: Callable[[], PersistentState], is_batch_last: bool) -> PersistentState:
    """`fn()`, with all that it closes over held constant."""
    if not staging.is_tracing():
        return fn()
    opened, closed_over = open_closure(fn)
    return (with_batch_last(opened) if is_batch_last else opened)(lax.stop_gradient(closed_over))
