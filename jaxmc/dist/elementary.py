"""Distributions that are one uniform number, transformed."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import stats

from jaxmc.dist.base import Distribution, floats, nan_unless, on_support, strictly_positive
from jaxmc.dist.parameters import FINITE, POSITIVE, parameter, require
from jaxmc.noise import Noise, Shape


class Uniform(Distribution):
    """The uniform distribution between `low` and `high`."""

    def __init__(self, low: Any = 0.0, high: Any = 1.0) -> None:
        self.low = parameter(self, "low", low, FINITE)
        self.high = parameter(self, "high", high, FINITE)
        self._check_shapes()
        require(self, np.less, (self.low, self.high), "low below high")

    @property
    def mean(self) -> Array:
        return jnp.add(*floats(self.low, self.high)) / 2

    def log_prob(self, value: Any) -> Array:
        # `stats.uniform` rebuilds `high` from the width, and rounding can leave a draw outside.
        value, low, high = floats(value, self.low, self.high)
        log_density = on_support((value >= low) & (value <= high), value, -jnp.log(high - low))
        return nan_unless(POSITIVE.holds(high - low), log_density)

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        low, high = floats(self.low, self.high)
        draw = low + (high - low) * noise.uniform(shape)
        return nan_unless(POSITIVE.holds(high - low), jnp.where(draw > high, high, draw))


class Exponential(Distribution):
    """The exponential distribution with mean `1 / rate`."""

    def __init__(self, rate: Any = 1.0) -> None:
        self.rate = parameter(self, "rate", rate, POSITIVE)

    @property
    def mean(self) -> Array:
        return 1 / jnp.asarray(self.rate, float)

    def log_prob(self, value: Any) -> Array:
        value, rate = floats(value, self.rate)
        return nan_unless(POSITIVE.holds(rate), stats.expon.logpdf(value, scale=1 / rate))

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        (rate,) = floats(self.rate)
        return nan_unless(POSITIVE.holds(rate), strictly_positive(noise.exponential(shape) / rate))
