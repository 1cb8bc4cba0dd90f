"""Draws that are read from disk as they are indexed: those that were opened, or an error."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmc.storage.buffers import require_memory
from jaxmc.storage.files import as_buffer, find

if TYPE_CHECKING:
    import zarr
    from zarr.core.buffer import Buffer

# Each chunk ends in a CRC-32C of its contents, which Zarr verifies.
_CHECKSUM_BYTES = 4


def chunk_key(array: "zarr.Array", index: int) -> str:
    return f"{array.path}/c/0/{index}" + "/0" * (array.ndim - 2)


def _is_plain(entry: object) -> bool:
    """Whether Zarr indexes with this as NumPy does, unlike with lists, masks and negative steps."""
    if isinstance(entry, slice):
        return (entry.step or 1) > 0
    return entry is ... or type(entry) is int or isinstance(entry, np.integer)


class _Chunks(dict[str, "Buffer"]):
    """An array's first `count` draws. Zarr alone reads whatever is there, and zeros for nothing."""

    def __init__(self, folder: Path, array: "zarr.Array", count: int) -> None:
        self.folder, self.checksums = folder, {}
        size = math.prod(array.chunks) * array.dtype.itemsize
        for start in range(0, count if all(array.shape[2:]) else 0, array.chunks[1]):
            key = chunk_key(array, start // array.chunks[1])
            with find(folder, key).open("rb") as file:
                if os.fstat(file.fileno()).st_size != size + _CHECKSUM_BYTES:
                    raise ValueError(f"{key} is cut short")
                if start + array.chunks[1] > count:
                    # A run that goes on rewrites its unfilled chunk, so that one is held here.
                    self[key] = as_buffer(file.read())
                file.seek(size)
                self.checksums[key] = file.read()

    def __missing__(self, key: str) -> "Buffer":
        content = find(self.folder, key).read_bytes()
        if content[-_CHECKSUM_BYTES:] != self.checksums[key]:
            raise ValueError(f"{key} has changed")
        return as_buffer(content)


class DiskArray:
    """Draws that stay on disk. Index it to read a part, or pass it to `numpy.asarray`."""

    def __init__(self, folder: Path, array: "zarr.Array", count: int) -> None:
        import zarr

        if array.shape[1] < count:
            raise ValueError(f"{array.path} has lost draws")
        self.shape = (array.shape[0], count, *array.shape[2:])
        # Zarr's types spell out their byte order, which would spread through JAX's caches.
        self.dtype = np.dtype(array.dtype.name)
        self.ndim, self.size = array.ndim, math.prod(self.shape)
        store = zarr.storage.MemoryStore(_Chunks(folder, array, count), read_only=True)
        metadata: Any = array.metadata.update_shape(self.shape)
        self._array = zarr.Array(
            zarr.AsyncArray(metadata, zarr.storage.StorePath(store, array.path))
        )
        self._folder = folder

    def __getitem__(self, index: Any) -> Any:
        # This also raises what NumPy raises for a bad index.
        if 0 in (shape := np.broadcast_to(False, self.shape)[index].shape):
            return np.empty(shape, self.dtype)
        if not all(map(_is_plain, index if isinstance(index, tuple) else (index,))):
            mend = "Index them with integers and forward slices first."
            require_memory(self.size * self.dtype.itemsize, "Draws indexed in this way", mend)
            return self[...][index]
        try:
            block = np.asarray(self._array[index])
        except (OSError, ValueError) as error:
            raise ValueError(
                f"These draws are read from {self._folder}, which has been moved, replaced or "
                f"damaged ({error}). Open the run with jaxmc.load where it is now, or from a copy."
            ) from error
        return block.astype(self.dtype, copy=False).view(self.dtype)[()]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DiskArray(shape={self.shape}, dtype={self.dtype})"
