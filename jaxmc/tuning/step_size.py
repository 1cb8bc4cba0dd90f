"""Steer a step size by stochastic approximation."""

import jax.numpy as jnp
from jax import Array

from jaxmc.tuning.clock import SEARCH_ENDS, Clock

_LIMITS = (1e-18, 1e18)


def steer(size: Array, surplus: Array, clock: Clock, num_chains: int) -> Array:
    """Grow `size` when `surplus`, such as acceptance above its goal, is positive.

    The gain is high while chains search, so that any scale is reached quickly. It then falls as
    one over the steps since, which averages out the noise without a separate averaging pass.
    """
    since = jnp.maximum(clock.fraction - SEARCH_ENDS, 0) * clock.length
    gain = min(1.5, 0.4 * num_chains**0.5) / (1 + since / 6)
    return jnp.clip(size * jnp.exp(gain * jnp.nan_to_num(surplus)), *_LIMITS).astype(size.dtype)
