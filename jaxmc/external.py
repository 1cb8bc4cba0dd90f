"""Log densities that are not written in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.pytrees import PyTree, default_float


def external(fn: Callable[..., Any], *, vectorized: bool = False) -> Callable[..., Array]:
    """Wrap a NumPy log density, or any other Python function, for the gradient-free kernels.

    `fn` receives float64 NumPy arrays, and the data last if there is any. It is called from
    several threads at once, and must give the same value for the same position.

    Args:
        fn: The log density of one position.
        vectorized: `fn` takes many positions, each leaf led by one axis over them, and returns a
            vector. That is far faster. The data never has that axis.
    """

    def log_density(position: PyTree, *data: PyTree) -> Array:
        dtype = default_float()
        shapes = jax.tree.map(jnp.shape, position)
        data_shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(data) if isinstance(leaf, Array)]
        leaves, structure = jax.tree.flatten(data)

        def on_host(position: PyTree, arrays: list[Any]) -> np.ndarray:
            ranks = jax.tree.map(lambda x, s: x.shape[: x.ndim - len(s)], position, shapes)
            batch = np.broadcast_shapes(*jax.tree.structure(position).flatten_up_to(ranks))
            rows = jax.tree.map(
                lambda x, s: _widen(np.broadcast_to(x, batch + s).reshape(-1, *s)), position, shapes
            )
            shared = (_widen(np.reshape(x, s)) for x, s in zip(arrays, data_shapes, strict=True))
            rest = structure.unflatten(next(shared) if isinstance(x, Array) else x for x in leaves)
            count = int(np.prod(batch))
            if vectorized:
                values = np.asarray(fn(rows, *rest))
            else:
                values = np.array(
                    [fn(jax.tree.map(lambda x, i=i: x[i], rows), *rest) for i in range(count)]
                )
            if values.size != count:
                raise ValueError(
                    f"{fn} must give one number for each of {count} positions, but gave shape {values.shape}."
                )
            return values.reshape(batch).astype(dtype)

        arrays = [leaf for leaf in leaves if isinstance(leaf, Array)]
        result = jax.ShapeDtypeStruct((), dtype)
        return jax.pure_callback(on_host, result, position, arrays, vmap_method="expand_dims")

    return log_density


def _widen(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return array.astype(np.float64) if array.dtype.kind == "f" else array
