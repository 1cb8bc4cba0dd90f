"""A value inside a mapped program: the same for all chains, or one per chain."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

CHAIN_AXIS = "chains"


class Value(NamedTuple):
    array: Any
    mapped: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that one chain sees."""
        shape = np.shape(self.array)
        return shape[:-1] if self.mapped else shape

    def spread(self, size: int, shape: tuple[int, ...] | None = None) -> Array:
        """The array with a last axis of `size` chains, broadcast to `shape` for each."""
        shape = self.shape if shape is None else shape
        if self.mapped and shape == self.shape:
            return self.array
        axes = (*range(len(self.shape)), *([len(shape)] if self.mapped else []))
        return lax.broadcast_in_dim(self.array, (*shape, size), axes)
