"""The constraints on matrices."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import pytree
from jaxmc.model.constraints import TOLERANCE, Constraint


def _fill_triangle(entries: Array, offset: int) -> Array:
    """A lower triangular matrix from its entries on and below diagonal `offset`, row by row."""
    size = (math.isqrt(8 * entries.shape[-1] + 1) - 1) // 2 - offset
    rows, columns = np.tril_indices(size, offset)
    matrix = jnp.zeros((*entries.shape[:-1], size, size), entries.dtype)
    return matrix.at[..., rows, columns].set(entries)


def _triangle(matrix: Array, offset: int) -> Array:
    return matrix[(..., *np.tril_indices(matrix.shape[-1], offset))]


def _diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


@pytree(stored_as="CorrelationCholesky")
class CorrelationCholesky(Constraint):
    """The density is taken over the entries below the diagonal, as the LKJ density is."""

    rank = 2

    def constrain(self, free: Array) -> tuple[Array, Array]:
        # Row i is the unit vector along (sinh of its i free numbers, 1). Without the sinh, the
        # free numbers would have polynomial tails.
        rows = _fill_triangle(jnp.sinh(free), -1)
        size = rows.shape[-1]
        squared_norms = 1 + (rows**2).sum(-1)
        value = (rows + jnp.eye(size, dtype=free.dtype)) / jnp.sqrt(squared_norms)[..., None]
        powers = (jnp.arange(size, dtype=free.dtype) + 2) / 2
        return value, jnp.log(jnp.cosh(free)).sum() - (powers * jnp.log(squared_norms)).sum()

    def unconstrain(self, value: Array) -> Array:
        return jnp.arcsinh(_triangle(value / _diagonal(value)[..., None], -1))

    def contains(self, value: Array) -> Any:
        unit_rows = (abs((value**2).sum(-1) - 1) < TOLERANCE).all()
        return unit_rows & (_diagonal(value) > 0).all() & (jnp.triu(value, 1) == 0).all()

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)


@pytree(stored_as="PositiveDefinite")
class PositiveDefinite(Constraint):
    """The density is taken over the lower triangle, as the Wishart density is."""

    rank = 2

    def constrain(self, free: Array) -> tuple[Array, Array]:
        # Each row of the Cholesky factor is relative to its diagonal, so units do not matter.
        entries = _fill_triangle(free, 0)
        size, log_diagonal = entries.shape[-1], _diagonal(entries)
        unit = jnp.tril(entries, -1) + jnp.eye(size, dtype=free.dtype)
        factor = jnp.exp(log_diagonal)[..., None] * unit
        return factor @ factor.mT, (math.log(2) + (size + 1) * log_diagonal).sum()

    def unconstrain(self, value: Array) -> Array:
        factor = jnp.linalg.cholesky(value)
        diagonal = _diagonal(factor)[..., None]
        on_diagonal = np.eye(value.shape[-1], dtype=bool)
        return _triangle(jnp.where(on_diagonal, jnp.log(diagonal), factor / diagonal), 0)

    def contains(self, value: Array) -> Any:
        scale = jnp.sqrt(_diagonal(value))
        slack = TOLERANCE * scale[..., None] * scale[..., None, :]
        is_symmetric = (abs(value - value.mT) <= slack).all()
        return is_symmetric & (_diagonal(jnp.linalg.cholesky(value)) > 0).all()

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)


correlation_cholesky = CorrelationCholesky()
positive_definite = PositiveDefinite()
