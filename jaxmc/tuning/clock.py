"""The one schedule that every block of a sweep tunes by."""

import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import pytree

# Fractions of a round of warm-up.
SEARCH_ENDS = 0.4
METRIC_ENDS = 0.8


@pytree
class Clock:
    """Step `step` of a round of warm-up that is `length` steps long."""

    step: Array
    length: Array

    @property
    def fraction(self) -> Array:
        """How much of the round is done once this step is."""
        return (self.step + 1) / self.length

    @property
    def searching(self) -> Array:
        """Whether chains may still be far from the posterior."""
        return self.fraction < SEARCH_ENDS

    def stride(self, times: int) -> Array:
        """The gap between events that happen about `times` times in a round."""
        return jnp.maximum(self.length // times, 1)

    def every(self, times: int) -> Array:
        return self.step % self.stride(times) == 0
