"""Host memory for the draws."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree
from jaxmc.state.moments import Shapes

# JAX adopts a host buffer without copying it only if it starts on such a boundary.
_ALIGNMENT = 64
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_bytes() -> float:
    """The memory of the machine or container, or infinity on systems that do not tell."""
    if not hasattr(os, "sysconf"):
        return math.inf
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):
        return physical


def require_fits(shapes: Shapes, num_chains: int, num_draws: int) -> None:
    needed = shapes.bytes() * num_chains * num_draws
    if needed > 0.8 * memory_bytes():
        raise MemoryError(
            f"{num_chains:,} chains of {num_draws:,} draws need {needed / 1e9:,.1f} GB, but this "
            f"machine has {memory_bytes() / 1e9:,.1f} GB. Take fewer draws with a larger thin=, "
            'store less with keep=fn or keep="moments", or stream to disk with checkpoint=path.'
        )


def allocate(shapes: Shapes, num_chains: int, num_draws: int) -> PyTree:
    def empty(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        size = num_chains * num_draws * leaf.size * leaf.dtype.itemsize
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return (
            raw[start : start + size].view(leaf.dtype).reshape(num_chains, num_draws, *leaf.shape)
        )

    return jax.tree.map(empty, shapes.tree)


def as_returned(stored: PyTree) -> PyTree:
    """JAX arrays in host memory, except where JAX's current settings would round them."""

    def adopt(leaf: Any) -> Any:
        if (
            not isinstance(leaf, np.ndarray)
            or jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype
        ):
            return leaf
        return jax.device_put(leaf, may_alias=True) if jax.default_backend() == "cpu" else leaf

    return jax.tree.map(adopt, stored)


class MemorySink:
    """Collects draws in one array per leaf, which the chains' threads write straight into."""

    def __init__(self, shapes: Shapes, num_chains: int, earlier: PyTree = None) -> None:
        self.shapes, self.num_chains = shapes, num_chains
        self._arrays = earlier or allocate(shapes, num_chains, 0)

    def reserve(self, filled: int, wanted: int) -> None:
        """Make room for exactly `wanted` draws, keeping the first `filled`."""
        require_fits(self.shapes, self.num_chains, wanted)
        larger = allocate(self.shapes, self.num_chains, wanted)
        for new, old in zip(*map(jax.tree.leaves, (larger, self._arrays)), strict=True):
            new[:, :filled] = np.asarray(old)[:, :filled]
        self._arrays = larger

    def fitting(self, start: int, wanted: int) -> int:
        """How many of the `wanted` draws a window from `start` should hold."""
        return wanted

    def window(self, start: int, stop: int) -> PyTree:
        return jax.tree.map(lambda array: array[:, start:stop], self._arrays)

    def accept(self, start: int, window: PyTree) -> None:
        """Take a window that has been filled."""

    def contents(self, count: int) -> PyTree:
        return self.window(0, count)
