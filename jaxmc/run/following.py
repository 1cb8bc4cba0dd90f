"""Chains that follow a moving target, one step at a time, in a loop of the caller's own.

Warm-up never ends here. The tuners' gains fall while the target holds still, so the chains become
exact, and stay up while it moves or the chains are behind.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.pytrees import AnyArray, PyTree, leaf_names, namespace, pytree, rows, static, take
from jaxmc.kernels.base import ChainState, Kernel
from jaxmc.run import program as programs
from jaxmc.run import steps
from jaxmc.run.program import Program
from jaxmc.tuning.tuner import EndlessClock, Memory, Observation, Phase, mean

# The running stats are means over about this many steps, and a search takes at least the second.
_MEMORY, _FEWEST_STEPS = 50, 20
# Chains are behind once their steps climb more often than they fall, or the reverse, by this share
# and by this many standard errors. They are stuck below the last figure.
_LEAST_CLIMB, _LEAST_Z, _LEAST_ACCEPTANCE = 0.15, 4.5, 0.02
# The tuning is at most this many steps old while the target moves, or the chains are behind.
_AGE_IF_MOVING, _AGE_IF_BEHIND = 60, 12
# A target moves in earnest if a step changes the log density by this much for each sd of it.
_EARNEST_CHANGE, _ROUNDING = 0.003, 1e-6
# A change in the log density of this much, and this much more for each sd of it, is far beyond what
# settled chains see. The search for the posterior then begins again.
_LEAP, _LEAP_IN_SD = 10, 4
_MOST_ROUNDING = 0.2
_REWARM = 40


@pytree
class WarmStart:
    """Chains and their tuned kernel. Its structure never changes, so it can be a loop's carry."""

    positions: PyTree
    kernel: Kernel
    num_warmup: int = static(default=_REWARM)


@pytree
class PersistentState:
    """What the `init` and `step` of `persistent` return. A pytree.

    Attributes:
        kernel: The kernel as it is now tuned.
        count: The number of steps so far.
        log_density: Each chain's, on the last target.
        stats: What the kernel reports, such as `acceptance`, as means over the chains and about
            the last 50 steps. `climb` is the share of those steps that raised the log density less
            the share that lowered it, which is near zero for chains that keep up.
    """

    chains: ChainState
    kernel: Kernel
    tuning: Memory
    log_density: AnyArray
    count: AnyArray
    clock: EndlessClock
    stats: dict[str, Any]

    @property
    def position(self) -> PyTree:
        """Each leaf is led by the chains, after any axes from `jax.vmap`."""
        axis = np.ndim(self.count)
        return jax.tree.map(lambda x: namespace(x).moveaxis(x, -1, axis), self.chains.position)

    @property
    def is_behind(self) -> AnyArray:
        """Whether the chains are stuck, or still on their way to the present target."""
        xp, climb = namespace(self), abs(self.stats["climb"])
        error = xp.sqrt(_rate(self.count) / 2 / self.log_density.shape[-1])
        is_behind = ~(climb <= xp.maximum(_LEAST_Z * error, _LEAST_CLIMB))
        for name, stat in zip(leaf_names(self.stats), jax.tree.leaves(self.stats), strict=True):
            if name.rpartition(".")[2] == "acceptance":
                is_behind |= stat < _LEAST_ACCEPTANCE
        is_new = self.clock.step < _FEWEST_STEPS
        # So far out that rounding hides every step, or where the density is not finite.
        is_lost = ~(
            abs(self.log_density) * np.finfo(self.log_density.dtype).eps < _MOST_ROUNDING
        ).all(-1)
        return is_behind | is_new | is_lost

    @property
    def warm_start(self) -> WarmStart:
        """The chains and their tuning, for `expectation` or for another `init`."""
        return WarmStart(self.position, self.kernel)


def _rate(count: AnyArray) -> AnyArray:
    """The weight of the latest step in a running mean of so many."""
    return 1 / namespace(count).clip(count, 1, _MEMORY)


def first_state(
    program: Program, kernel: Kernel, clock: EndlessClock, positions: PyTree, log_densities: Array
) -> PersistentState:
    kernel, tuning, chains = programs.enter(program, kernel, kernel, positions, log_densities)
    report = steps.report_shapes(program, kernel, chains, len(log_densities))
    stats = jax.tree.map(lambda x: jnp.zeros(x.shape), report.stats) | {"climb": jnp.zeros(())}
    state = PersistentState(chains, kernel, tuning, log_densities, np.int32(0), clock, stats)
    # A loop's carry must keep its types, which a Python number does not have.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)


def advance(program: Program, state: PersistentState, num_steps: Array | None) -> PersistentState:
    """The state after some steps on the program's target, or with None after one."""
    if num_steps is None:
        return _step(program, state)
    return lax.fori_loop(0, num_steps, lambda _, state: _step(program, state), state)


def _step(program: Program, state: PersistentState) -> PersistentState:
    clock = state.clock
    tuner = state.kernel.tuner(program.target, take(state.chains.position, (..., 0)))
    kernel = state.kernel.during(Phase(clock.fraction)) if tuner.update else state.kernel

    def height(chain: ChainState) -> Array:
        if chain.log_density is not None:
            return chain.log_density
        return program.target(chain.position) if program.target.function else jnp.zeros(())

    def move(number: Array, chain: ChainState) -> Any:
        entered = kernel.enter(program.target, chain.position, chain)
        moved, info = steps.move_chain(program, kernel, state.count, number, entered)
        return moved, info, height(entered), height(moved)

    numbers = np.arange(len(state.log_density), dtype=np.uint32)
    is_single = len(numbers) == 1 and not program.looks_across
    chains, info, before, after = (_on_one if is_single else program.map)(
        move, numbers, state.chains
    )
    tuned = state.kernel, state.tuning
    if tuner.update:
        tuned = tuner.update(*tuned, Observation(chains, info.stats, info.feedback, clock))
    count = state.count + 1
    latest = info.stats | {"climb": 1.0 * (after > before) - (after < before)}
    stats = jax.tree.map(
        lambda old, new: old + _rate(count) * (mean(new) - old), state.stats, latest
    )
    following = PersistentState(chains, *tuned, after, count, clock, stats)
    clock = _next_clock(following, before - state.log_density, after - before)
    following = replace(following, clock=clock)
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), following, state)


def _on_one(fn: Callable[..., Any], *chains: PyTree) -> Any:
    """`fn` of the only chain. Its products stay products, for a `vmap` over data to batch."""
    return jax.tree.map(lambda x: jnp.asarray(x)[..., None], fn(*take(chains, (..., 0))))


def _next_clock(state: PersistentState, changes: Array, gains: Array) -> EndlessClock:
    """`changes` are what the target's move did to each log density, and `gains` the step's."""
    spread, clock = len(rows(state.chains.position)) ** 0.5, state.clock
    change = mean(jnp.nan_to_num(abs(changes) - _ROUNDING * abs(state.log_density))) / spread
    age = clock.age * (1 - jnp.clip(change / _EARNEST_CHANGE, 0, 1) / _AGE_IF_MOVING) + 1
    age = jnp.where(state.is_behind, jnp.minimum(age, _AGE_IF_BEHIND), age)
    # Neither of these counts a change in the density's constant, which moves no chain.
    surprise = jnp.fmax(mean(abs(gains)), mean(abs(changes - mean(changes))))
    has_leapt = surprise > _LEAP + _LEAP_IN_SD * spread
    return EndlessClock.at(jnp.where(has_leapt, 0, clock.step + 1), jnp.where(has_leapt, 0, age))
