"""Log densities that are not written in JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.pytrees import PyTree, default_float, take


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

    def evaluate(positions: PyTree, data: tuple[PyTree, ...], count: int) -> np.ndarray:
        if vectorized:
            values = np.asarray(fn(positions, *data))
        else:
            values = np.array([fn(take(positions, row), *data) for row in range(count)])
        if values.size != count:
            raise ValueError(
                f"{fn} must give one number for each of {count} positions, but gave shape "
                f"{values.shape}. Sum the terms of each position."
            )
        return values

    def log_density(position: PyTree, *data: PyTree) -> Array:
        dtype = default_float()
        variables, position_structure = jax.tree.flatten(position)
        variables = [jnp.asarray(variable) for variable in variables]
        leaves, data_structure = jax.tree.flatten(data)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Array)}
        constants = [None if i in arrays else leaf for i, leaf in enumerate(leaves)]
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (variables, arrays))

        def on_host(*packed: PyTree) -> np.ndarray:
            variables, arrays = jax.tree.map(_unpack, packed, types)
            batch, rows = _as_rows(variables, [like.shape for like in types[0]])
            shared = {i: arrays[i].reshape(like.shape) for i, like in types[1].items()}
            entries = [shared.get(i, constant) for i, constant in enumerate(constants)]
            data = jax.tree.unflatten(data_structure, entries)
            values = evaluate(jax.tree.unflatten(position_structure, rows), data, math.prod(batch))
            return np.ascontiguousarray(values, dtype).view(np.uint32).reshape(*batch, -1)

        words = jax.ShapeDtypeStruct((dtype.itemsize // 4,), np.uint32)
        packed = jax.tree.map(_pack, (variables, arrays))
        value = jax.pure_callback(on_host, words, *packed, vmap_method="expand_dims")
        return lax.bitcast_convert_type(_joined(value), dtype)

    return log_density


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
