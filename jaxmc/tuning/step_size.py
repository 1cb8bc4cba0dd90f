"""Steer a step size by stochastic approximation."""

import jax.numpy as jnp
from jax import Array

from jaxmc.tuning.clock import SEARCH_ENDS, Clock

_LIMITS = (1e-18, 1e18)
_MOST_STRICTNESS = 2.0


def steer(size: Array, surplus: Array, clock: Clock, num_chains: int) -> Array:
    """Grow `size` when `surplus`, such as acceptance above its goal, is positive.

    The gain is high while chains search, so that any scale is reached quickly. It then falls as
    one over the steps since, which averages out the noise without a separate averaging pass.
    """
    since = jnp.maximum(clock.fraction - SEARCH_ENDS, 0) * clock.length
    gain = min(1.5, 0.4 * num_chains**0.5) / (1 + since / 6)
    return jnp.clip(size * jnp.exp(gain * jnp.nan_to_num(surplus)), *_LIMITS).astype(size.dtype)


def rejection_surplus(rejections: Array, weights: Array, goal: Array) -> Array:
    """The surplus for an integrator, whose rejection rate grows as the square of its step."""
    rate = (weights * rejections).sum() / weights.sum()
    # A rate far below the goal says how much larger the step could be, so go most of the way.
    leap = jnp.clip(0.5 * jnp.log(goal / (10 * rate)), 0, 1)
    return 0.2 * jnp.maximum(1 - rate / goal, -3) + leap


def tighten(strictness: Array, failed: Array, clock: Clock) -> Array:
    """Lower the rejection goal, by a factor exp(-strictness), until failures are rare."""
    change = jnp.minimum(25 * failed.mean(), 0.4) - 0.03
    return jnp.clip((strictness + change) * (clock.fraction > 0.5), 0, _MOST_STRICTNESS).astype(
        strictness.dtype
    )
