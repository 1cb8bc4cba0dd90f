"""Log densities that are not written in JAX."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.pytrees import Opaque, PyTree, default_float, take


def external(fn: Callable[..., Any], *, vectorized: bool = False) -> Callable[..., Array]:
    """Wrap a NumPy log density, or any other Python function, for the gradient-free kernels.

    `fn` receives float64 NumPy arrays, and the data last if there is any. It is called from
    several threads at once, and must give the same value for the same position.

    Args:
        fn: The log density of one position.
        vectorized: `fn` takes many positions, each leaf led by one axis over them, and returns a
            vector. That is far faster. The data never has that axis.
    """
    if not callable(fn):
        raise TypeError(f"external takes a function of the position, but got {fn!r}.")

    def log_density(position: PyTree, *data: PyTree) -> Array:
        variables, position_structure = jax.tree.flatten(position)
        leaves, data_structure = jax.tree.flatten(data)
        arrays = [*map(jnp.asarray, variables), *(x for x in leaves if isinstance(x, Array))]
        call = _HostCall(
            Opaque(fn),
            vectorized,
            (position_structure, data_structure),
            tuple(None if isinstance(leaf, Array) else Opaque(leaf) for leaf in leaves),
            tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays),
            default_float(),
        )
        words = jax.ShapeDtypeStruct((call.dtype.itemsize // 4,), np.uint32)
        value = jax.pure_callback(call, words, *map(_pack, arrays), vmap_method="expand_dims")
        return lax.bitcast_convert_type(_joined(value), call.dtype)

    return log_density


@dataclass(frozen=True)
class _HostCall:
    """The callback. Equal ones call the same function, so they can share a compiled program.

    `constants` has an entry for each leaf of the data: its value, or None if it is an argument.
    """

    fn: Opaque
    vectorized: bool
    structures: tuple[Any, Any]
    constants: tuple[Opaque | None, ...]
    types: tuple[jax.ShapeDtypeStruct, ...]
    dtype: np.dtype

    def __call__(self, *packed: Array) -> np.ndarray:
        arrays, count = [*map(_unpack, packed, self.types)], self.structures[0].num_leaves
        batch, rows = _as_rows(arrays[:count], [like.shape for like in self.types[:count]])
        shared = map(lambda x, like: x.reshape(like.shape), arrays[count:], self.types[count:])
        entries = [next(shared) if entry is None else entry.value for entry in self.constants]
        positions, data = map(jax.tree.unflatten, self.structures, (rows, entries))
        fn, size = self.fn.value, math.prod(batch)
        if self.vectorized:
            values = np.asarray(fn(positions, *data))
        else:
            values = np.array([fn(take(positions, row), *data) for row in range(size)])
        if values.size != size:
            raise ValueError(
                f"{fn} must give one number for each of {size} positions, but gave shape "
                f"{values.shape}. Sum the terms of each position."
            )
        return np.ascontiguousarray(values, self.dtype).view(np.uint32).reshape(*batch, -1)


def _pack(array: Array) -> Array:
    """64-bit numbers as pairs of words. The callback's thread may have 64-bit types turned off."""
    return lax.bitcast_convert_type(array, np.uint32) if array.dtype.itemsize == 8 else array


def _joined(words: Array) -> Array:
    # By arithmetic, because a widening bitcast fails when the mapped axis is last.
    return words[0] if words.size == 1 else words[1].astype(np.uint64) << 32 | words[0]


def _unpack(packed: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
    array = np.asarray(packed)
    if like.dtype.itemsize == 8:
        array = np.ascontiguousarray(array).view(like.dtype)[..., 0]
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def _as_rows(
    variables: list[np.ndarray], shapes: list[tuple[int, ...]]
) -> tuple[tuple[int, ...], list[np.ndarray]]:
    """The mapped axes that lead the variables, and each variable with those axes made one."""
    pairs = list(zip(variables, shapes, strict=True))
    batch = np.broadcast_shapes(*(x.shape[: x.ndim - len(shape)] for x, shape in pairs))
    return batch, [np.broadcast_to(x, batch + shape).reshape(-1, *shape) for x, shape in pairs]
