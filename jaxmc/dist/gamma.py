"""The gamma distribution, its inverse, and the two made of its proportions."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import stats
from jax.scipy.special import gammaln, xlogy

from jaxmc.dist.base import Distribution, floats, nan_unless, on_support, strictly_positive
from jaxmc.dist.gamma_variates import split_gamma
from jaxmc.dist.parameters import NONNEGATIVE, POSITIVE, PROBABILITY, parameter, require_vector
from jaxmc.noise import Noise, Shape

# Wide enough for proportions that were rounded to float32 and then promoted.
_SIMPLEX_TOLERANCE = 1e-5


class Gamma(Distribution):
    """The gamma distribution with shape `concentration` and mean `concentration / rate`.

    A draw too small to represent becomes the smallest normal float, never 0.
    """

    def __init__(self, concentration: Any, rate: Any = 1.0) -> None:
        self.concentration = parameter(self, "concentration", concentration, POSITIVE)
        self.rate = parameter(self, "rate", rate, POSITIVE)
        self._check_shapes()

    @property
    def mean(self) -> Array:
        return jnp.divide(*floats(self.concentration, self.rate))

    def log_prob(self, value: Any) -> Array:
        value, shape, rate = floats(value, self.concentration, self.rate)
        inside = NONNEGATIVE.holds(value)
        safe = jnp.where(inside, value, 1)
        # `stats.gamma` takes the log of rate * value, which underflows at the smallest draws.
        log_density = xlogy(shape - 1, safe) - rate * safe + _log_normaliser(shape, rate)
        return on_support(inside, value, log_density)

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        concentration, rate = floats(self.concentration, self.rate)
        body, exponent = split_gamma(noise, shape, concentration)
        # In two halves, so that a small rate can rescue what would underflow without it.
        half = jnp.exp(exponent / 2)
        return nan_unless(POSITIVE.holds(rate), strictly_positive((body * half) * (half / rate)))


class InverseGamma(Distribution):
    """The distribution of `1 / x` for `x` from `Gamma(concentration, rate)`.

    A draw too large to represent becomes the largest finite float.
    """

    def __init__(self, concentration: Any, rate: Any = 1.0) -> None:
        self.concentration = parameter(self, "concentration", concentration, POSITIVE)
        self.rate = parameter(self, "rate", rate, POSITIVE)
        self._check_shapes()

    @property
    def mean(self) -> Array:
        concentration, rate = floats(self.concentration, self.rate)
        return jnp.where(concentration <= 1, jnp.inf, rate / (concentration - 1))

    def log_prob(self, value: Any) -> Array:
        value, shape, rate = floats(value, self.concentration, self.rate)
        safe = jnp.where(value > 0, value, 1)
        log_density = -(shape + 1) * jnp.log(safe) - rate / safe + _log_normaliser(shape, rate)
        return on_support(value > 0, value, log_density)

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        concentration, rate = floats(self.concentration, self.rate)
        body, exponent = split_gamma(noise, shape, concentration)
        half = jnp.exp(-exponent / 2)
        return nan_unless(POSITIVE.holds(rate), strictly_positive((rate * half) * (half / body)))


class Beta(Distribution):
    """The beta distribution with mean `concentration1 / (concentration1 + concentration0)`.

    Draws lie strictly between 0 and 1, however small the concentrations.
    """

    def __init__(self, concentration1: Any, concentration0: Any) -> None:
        self.concentration1 = parameter(self, "concentration1", concentration1, POSITIVE)
        self.concentration0 = parameter(self, "concentration0", concentration0, POSITIVE)
        self._check_shapes()

    @property
    def mean(self) -> Array:
        ones, zeros = floats(self.concentration1, self.concentration0)
        return ones / (ones + zeros)

    def log_prob(self, value: Any) -> Array:
        value, ones, zeros = floats(value, self.concentration1, self.concentration0)
        inside = PROBABILITY.holds(value)
        log_density = stats.beta.logpdf(jnp.where(inside, value, 0.5), ones, zeros)
        valid = POSITIVE.holds(ones) & POSITIVE.holds(zeros)
        return on_support(inside, value, nan_unless(valid, log_density))

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        pair = floats(self.concentration1, self.concentration0)
        stacked = jnp.stack([jnp.broadcast_to(concentration, shape) for concentration in pair])
        body, exponent = split_gamma(noise, (2, *shape), stacked)
        gap = exponent[0] - exponent[1]
        shrink = jnp.exp(jnp.where(gap < 0, gap, -gap))
        one = body[0] * jnp.where(gap < 0, shrink, 1)
        zero = body[1] * jnp.where(gap < 0, 1, shrink)
        # Dividing the smaller share reaches every float near 1; the larger skips half of them.
        smaller = jnp.minimum(one, zero) / (one + zero)
        return _strictly_fractional(jnp.where(one < zero, smaller, 1 - smaller))


class Dirichlet(Distribution):
    """The Dirichlet distribution of proportions along the last axis of `concentration`.

    Every proportion drawn is strictly positive, however small the concentrations.
    """

    def __init__(self, concentration: Any) -> None:
        self.concentration = parameter(self, "concentration", concentration, POSITIVE)
        require_vector(self, "concentration", self.concentration)

    @property
    def batch_shape(self) -> Shape:
        return np.shape(self.concentration)[:-1]

    @property
    def event_shape(self) -> Shape:
        return np.shape(self.concentration)[-1:]

    @property
    def mean(self) -> Array:
        (concentration,) = floats(self.concentration)
        return concentration / concentration.sum(-1, keepdims=True)

    def log_prob(self, value: Any) -> Array:
        # `stats.dirichlet` takes no batch of concentrations.
        value, concentration = floats(value, self.concentration)
        self._check_event(value)
        total = value.sum(-1)
        inside = (value >= 0).all(-1) & (abs(total - 1) < _SIMPLEX_TOLERANCE)
        terms = xlogy(concentration - 1, jnp.where(value >= 0, value, 1)) - gammaln(concentration)
        log_density = terms.sum(-1) + gammaln(concentration.sum(-1))
        valid = POSITIVE.holds(concentration).all(-1)
        return on_support(inside, total, nan_unless(valid, log_density))

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        # With the classes first, the reductions over them vectorise across the batch.
        (given,) = floats(self.concentration)
        concentration = jnp.moveaxis(jnp.broadcast_to(given, shape + self.event_shape), -1, 0)
        body, exponent = split_gamma(noise, concentration.shape, concentration)
        weights = body * jnp.exp(exponent - lax.stop_gradient(exponent.max(0)))
        return jnp.moveaxis(_strictly_fractional(weights / weights.sum(0)), 0, -1)


def _log_normaliser(shape: Array, rate: Array) -> Array:
    valid = POSITIVE.holds(shape) & POSITIVE.holds(rate)
    return nan_unless(valid, shape * jnp.log(rate) - gammaln(shape))


def _strictly_fractional(draw: Array) -> Array:
    limits = jnp.finfo(draw.dtype)
    return jnp.clip(draw, limits.tiny, 1 - limits.epsneg)
