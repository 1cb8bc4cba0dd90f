"""Draws that are too large to bring into memory unasked."""

import math
from typing import Any

import numpy as np


def native(values: Any) -> Any:
    """Zarr's types spell out their byte order, which would spread through JAX's caches."""
    return np.asarray(values).astype(values.dtype.name, copy=False).view(values.dtype.name)[()]


class DiskArray:
    """Draws that stay on disk. Index it to read a part, or pass it to `numpy.asarray`."""

    def __init__(self, array: Any, count: int) -> None:
        import zarr

        self.shape = (array.shape[0], count, *array.shape[2:])
        self.dtype = np.dtype(array.dtype.name)
        self.ndim, self.size = array.ndim, math.prod(self.shape)
        # A view of this length, whatever a crash left beyond it or a later run adds.
        metadata = array.metadata.update_shape(self.shape)
        self._array = zarr.Array(zarr.AsyncArray(metadata, array.store_path))

    def __getitem__(self, index: Any) -> Any:
        return native(self._array[index])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DiskArray(shape={self.shape}, dtype={self.dtype})"
