"""The Wishart distribution."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import multigammaln

from jaxmc.dist.base import Distribution, floats, nan_unless, on_support, strictly_positive
from jaxmc.dist.gamma_variates import split_gamma
from jaxmc.dist.parameters import POSITIVE, parameter, require, require_one
from jaxmc.dist.spread import Spread, gram, is_symmetric
from jaxmc.noise import Noise, Shape


class Wishart(Distribution):
    """The Wishart distribution of a matrix, with mean `concentration * scale_matrix`.

    `concentration` is the degrees of freedom, and must exceed the matrix size minus 1. Within
    about 1 of that limit, some draws are singular to working precision. Give exactly one of
    `scale_matrix`, its inverse `rate_matrix`, and its lower Cholesky factor `scale_tril`.
    """

    def __init__(
        self,
        concentration: Any,
        scale_matrix: Any = None,
        rate_matrix: Any = None,
        scale_tril: Any = None,
    ) -> None:
        require_one(self, scale_matrix=scale_matrix, rate_matrix=rate_matrix, scale_tril=scale_tril)
        self.concentration = parameter(self, "concentration", concentration, POSITIVE)
        self._spread = Spread.of(
            self, ("scale_matrix", scale_matrix), ("rate_matrix", rate_matrix), scale_tril
        )
        self._check_shapes()
        limit = self._spread.size - 1
        need = f"a concentration above {limit}, the matrix size minus 1"
        require(self, lambda degrees: degrees > limit, (self.concentration,), need)

    @property
    def batch_shape(self) -> Shape:
        return np.broadcast_shapes(np.shape(self.concentration), self._spread.batch_shape)

    @property
    def event_shape(self) -> Shape:
        return (self._spread.size, self._spread.size)

    @property
    def mean(self) -> Array:
        return jnp.asarray(self.concentration, float)[..., None, None] * self._spread.matrix()

    def log_prob(self, value: Any) -> Array:
        value, degrees = floats(value, self.concentration)
        self._check_event(value)
        size, factor = self._spread.size, jnp.linalg.cholesky(value)
        log_determinant = Spread(factor, False).log_determinant()
        trace = (self._spread.for_rows().whiten(factor.mT) ** 2).sum((-2, -1))
        log_scale = self._spread.log_determinant() + size * math.log(2)
        log_density = ((degrees - size - 1) * log_determinant - trace - degrees * log_scale) / 2
        log_density = nan_unless(degrees > size - 1, log_density - multigammaln(degrees / 2, size))
        inside = jnp.isfinite(log_determinant) & is_symmetric(value)
        return on_support(inside, value.sum((-2, -1)), log_density)

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        # Bartlett's decomposition: chi variates on the diagonal and normals above it.
        size = self._spread.size
        degrees = jnp.asarray(self.concentration, float)[..., None] - jnp.arange(size, dtype=float)
        body, exponent = split_gamma(noise.fork("diagonal"), (*shape, size), degrees / 2)
        diagonal = jnp.sqrt(strictly_positive(2 * body * jnp.exp(exponent)))
        above = jnp.triu(noise.normal((*shape, size, size)), 1)
        rows = above + diagonal[..., None] * jnp.eye(size)
        return gram(self._spread.for_rows().color(rows))
