"""Steer a step size by stochastic approximation."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp

from jaxmc.core.pytrees import AnyArray, PyTree, namespace
from jaxmc.tuning.tuner import (
    Clock,
    Memory,
    Observation,
    Tuned,
    Tuner,
    clip,
    finite_or_zero,
    mean,
    portable,
    tunable,
)

_LIMITS = (1e-18, 1e18)


def step_size_tuner(target_acceptance: float, *, field: str = "step_size") -> Tuner:
    """Scale a kernel's `field` until the mean of its `acceptance` stat is the target."""
    if not 0 < target_acceptance < 1:
        raise ValueError(f"target_acceptance must be between 0 and 1, not {target_acceptance}.")

    def surplus(seen: Observation) -> AnyArray:
        if "acceptance" not in seen.stats:
            raise ValueError(
                f"step_size_tuner steers by the stat 'acceptance', but move reports only "
                f"{list(seen.stats)}. Return Info({{'acceptance': ...}})."
            )
        return seen.stats["acceptance"] - target_acceptance

    return steering(field, surplus)


def steering(
    field: str, surplus: Callable[[Observation], AnyArray], limits: PyTree = _LIMITS
) -> Tuner:
    """Grow a field while the chains' mean `surplus` is positive, and shrink it otherwise."""

    def init(kernel: Tuned, states: PyTree) -> tuple[Tuned, Memory]:
        size = tunable(kernel, field)
        return replace(kernel, **{field: jnp.asarray(1 if size is None else size, float)}), None

    @portable
    def update(kernel: Tuned, memory: Memory, seen: Observation) -> tuple[Tuned, Memory]:
        found = surplus(seen)
        size = steer(getattr(kernel, field), mean(found), seen.clock, found.shape[-1])
        return replace(kernel, **{field: clip(size, *limits)}), memory

    return Tuner(init, update)


def steer(size: AnyArray, surplus: AnyArray, clock: Clock, num_chains: int) -> AnyArray:
    """Grow `size` when `surplus`, such as acceptance above its goal, is positive.

    The gain is high while chains search, so that any scale is reached quickly. It then falls as
    one over the steps since, which averages out the noise without a separate averaging pass.
    """
    xp = namespace((size, surplus, clock))
    gain = min(1.5, 0.4 * num_chains**0.5) / (1 + clock.steps_since_search / 6)
    return clip(size * xp.exp(gain * finite_or_zero(surplus)), *_LIMITS).astype(size.dtype)
