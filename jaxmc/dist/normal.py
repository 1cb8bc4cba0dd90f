"""The normal distribution and its closest relatives."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import stats

from jaxmc.dist.base import Distribution, floats, nan_unless, on_support, strictly_positive
from jaxmc.dist.parameters import FINITE, POSITIVE, parameter, require_one
from jaxmc.dist.spread import Spread
from jaxmc.noise import Noise, Shape


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    def __init__(self, loc: Any = 0.0, scale: Any = 1.0) -> None:
        self.loc = parameter(self, "loc", loc, FINITE)
        self.scale = parameter(self, "scale", scale, POSITIVE)
        self._check_shapes()

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(jnp.asarray(self.loc, float), self.batch_shape)

    def log_prob(self, value: Any) -> Array:
        value, loc, scale = floats(value, self.loc, self.scale)
        return nan_unless(POSITIVE.holds(scale), stats.norm.logpdf(value, loc, scale))

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        loc, scale = floats(self.loc, self.scale)
        return loc + nan_unless(POSITIVE.holds(scale), scale) * noise.normal(shape)


class LogNormal(Distribution):
    """The distribution of `exp(x)` for `x` from `Normal(loc, scale)`."""

    def __init__(self, loc: Any = 0.0, scale: Any = 1.0) -> None:
        self.loc = parameter(self, "loc", loc, FINITE)
        self.scale = parameter(self, "scale", scale, POSITIVE)
        self._check_shapes()

    @property
    def mean(self) -> Array:
        loc, scale = floats(self.loc, self.scale)
        return jnp.exp(loc + scale**2 / 2)

    def log_prob(self, value: Any) -> Array:
        (value,) = floats(value)
        log_value = jnp.log(jnp.where(value > 0, value, 1))
        log_density = Normal(self.loc, self.scale).log_prob(log_value) - log_value
        return on_support(value > 0, value, log_density)

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        return strictly_positive(jnp.exp(Normal(self.loc, self.scale)._draw(noise, shape)))


class MultivariateNormal(Distribution):
    """The normal distribution of a vector.

    Give exactly one of `covariance_matrix`, `precision_matrix` and `scale_tril`, the lower
    Cholesky factor of the covariance. The mean `loc` defaults to zero.

    A conjugate update yields the precision and `information_vector = precision @ mean`. Pass
    those two in place of `loc`, and a draw takes a single Cholesky factorisation:

        MultivariateNormal(precision_matrix=X.T @ X + prior_precision, information_vector=X.T @ y)
    """

    def __init__(
        self,
        loc: Any = None,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        *,
        information_vector: Any = None,
    ) -> None:
        require_one(
            self,
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        if information_vector is not None and (loc is not None or precision_matrix is None):
            raise ValueError(
                "MultivariateNormal takes information_vector together with precision_matrix, "
                "and in place of loc. Pass those two alone."
            )
        self._spread = Spread.of(
            self,
            ("covariance_matrix", covariance_matrix),
            ("precision_matrix", precision_matrix),
            scale_tril,
        )
        if information_vector is None:
            self.loc = self._vector("loc", 0.0 if loc is None else loc)
            self._check_shapes()
        else:
            (information,) = floats(self._vector("information_vector", information_vector))
            self.loc = self._spread.color(self._spread.color_transposed(information))

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(np.shape(self.loc)[:-1], self._spread.batch_shape)

    @property
    def event_shape(self) -> Shape:
        return (self._spread.size,)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(jnp.asarray(self.loc, float), self.batch_shape + self.event_shape)

    @property
    def covariance_matrix(self) -> Array:
        return self._spread.matrix()

    def log_prob(self, value: Any) -> Array:
        value, loc = floats(value, self.loc)
        self._check_event(value)
        squared = (self._spread.whiten(value - loc) ** 2).sum(-1)
        constant = self._spread.size * math.log(2 * math.pi)
        return -(squared + self._spread.log_determinant() + constant) / 2

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        (loc,) = floats(self.loc)
        # Drawn flat, because a short last axis does not vectorise.
        white = noise.normal((math.prod(shape) * self._spread.size,))
        return loc + self._spread.color(white.reshape(shape + self.event_shape))

    def _vector(self, name: str, value: Any) -> Any:
        vector, size = parameter(self, name, value, FINITE), self._spread.size
        if vector.shape[-1:] not in ((), (1,), (size,)):
            raise ValueError(
                f"MultivariateNormal got {name} of shape {vector.shape} with a {size} by {size} "
                f"matrix. Pass {name} whose last axis has length {size}."
            )
        return vector * np.ones(size, vector.dtype)
