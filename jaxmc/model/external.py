"""Log densities that are not written in JAX."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxmc.core.jaxprs import refusing_derivative
from jaxmc.core.pytrees import Opaque, PyTree, default_float, take

# A gradient may be approximate. One that is off by a factor of two at most positions is not.
_CHECKED_POSITIONS, _MOST_ERROR = 8, 0.25
_STEPS = (1e-5, 1e-4)

_refuse_data = refusing_derivative(
    "An external density has no derivative with respect to its data."
)


def external(
    fn: Callable[..., Any], *, vectorized: bool = False, gradient: Callable[..., Any] | None = None
) -> Callable[..., Array]:
    """Wrap a NumPy log density, or any other Python function.

    `fn` receives float64 NumPy arrays, and the data last if there is any. It is called from
    several threads at once, and must give the same value for the same position.

    Args:
        fn: The log density of one position.
        vectorized: `fn` takes many positions, each leaf led by one axis over them, and returns a
            vector. That is far faster. The data never has that axis.
        gradient: Called as `fn` is, it returns the gradient shaped like the position, so that HMC
            can be used. It is checked against finite differences at first. Without it, choose a
            gradient-free kernel.
    """
    for given in (fn, gradient or fn):
        if not callable(given):
            raise TypeError(f"external takes a function of the position, but got {given!r}.")

    checked = gradient and _Checked(fn, gradient, vectorized)

    def on_host(fn: Callable[..., Any], size: int, position: PyTree, data: PyTree) -> Array:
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
            size,
        )
        words = jax.ShapeDtypeStruct((call.dtype.itemsize // 4, size), np.uint32)
        value = jax.pure_callback(call, words, *map(_pack, arrays), vmap_method="expand_dims")
        return lax.bitcast_convert_type(_joined(value), call.dtype)

    def log_density(position: PyTree, *data: PyTree) -> Array:
        if checked is None:
            return on_host(fn, 1, position, data)[0]
        flat, unravel = ravel_pytree(position)
        leaves, structure = jax.tree.flatten(data)

        def whole(arrays: list[Array]) -> PyTree:
            given = iter(arrays)
            return jax.tree.unflatten(
                structure, [next(given) if isinstance(x, Array) else x for x in leaves]
            )

        @jax.custom_jvp
        def value(flat: Array, arrays: list[Array]) -> Array:
            return on_host(fn, 1, unravel(flat), whole(arrays))[0]

        @value.defjvp
        def change(primals: Any, tangents: Any) -> tuple[Array, Array]:
            slope = on_host(checked, flat.size, unravel(primals[0]), whole(primals[1]))
            return value(*primals), (slope * tangents[0]).sum()

        return value(flat, _refuse_data([x for x in leaves if isinstance(x, Array)]))

    return log_density


@dataclass(frozen=True)
class _Checked:
    """The gradient, compared with the density at its first calls. A wrong one would leave HMC
    right, but shrink its steps until the run took hours."""

    fn: Callable[..., Any]
    gradient: Callable[..., Any]
    vectorized: bool
    #: For each position so far that could tell, the slope that is claimed and the one found.
    slopes: list[tuple[float, float]] = field(default_factory=list, compare=False)
    calls: Iterator[int] = field(default_factory=itertools.count, compare=False)

    def __call__(self, position: PyTree, *data: PyTree) -> PyTree:
        gradient = self.gradient(position, *data)
        if len(self.slopes) < _CHECKED_POSITIONS and next(self.calls) < 4 * _CHECKED_POSITIONS:
            with np.errstate(all="ignore"):
                self.slopes.extend(self._slopes(position, gradient, data))
        wrong = [(a, b) for a, b in self.slopes if abs(a - b) > _MOST_ERROR * (abs(a) + abs(b))]
        if len(wrong) > max(len(self.slopes), _CHECKED_POSITIONS) / 2:
            raise ValueError(
                "gradient= is not the gradient of the log density: along one direction it gives "
                "the slope {:.3g}, where finite differences give {:.3g}. Check its sign, and that "
                "it has every term.".format(*wrong[0])
            )
        return gradient

    def _slopes(self, position: PyTree, gradient: PyTree, data: Any) -> list[tuple[float, float]]:
        count = len(jax.tree.leaves(position)[0]) if self.vectorized else 1
        normal = np.random.default_rng(len(self.slopes)).normal
        # In proportion to each number, so that no step crosses zero.
        direction = jax.tree.map(lambda x: x * normal(size=np.shape(x)), position)

        def difference(step: float) -> np.ndarray:
            ends = (jax.tree.map(partial(_moved, s), position, direction) for s in (step, -step))
            higher, lower = (np.ravel(self.fn(end, *data)) for end in ends)
            return (higher - lower) / (2 * step)

        along = _side_by_side(direction, count)
        if sum(map(np.size, jax.tree.leaves(gradient))) != along.size:
            return []  # The caller says so.
        claimed, (fine, coarse) = _side_by_side(gradient, count) * along, map(difference, _STEPS)
        # Noise, as from a solver's tolerance, makes the two differ.
        is_sure = abs(fine - coarse) < 0.02 * abs(fine)
        return list(zip(claimed.sum(1)[is_sure], fine[is_sure], strict=True))[:_CHECKED_POSITIONS]


def _moved(step: float, value: Any, direction: Any) -> Any:
    return value + step * direction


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
    width: int

    def __call__(self, *packed: Array) -> np.ndarray:
        arrays, count = [*map(_unpack, packed, self.types)], self.structures[0].num_leaves
        batch, rows = _as_rows(arrays[:count], [like.shape for like in self.types[:count]])
        shared = map(lambda x, like: x.reshape(like.shape), arrays[count:], self.types[count:])
        entries = [next(shared) if entry is None else entry.value for entry in self.constants]
        positions, data = map(jax.tree.unflatten, self.structures, (rows, entries))
        fn, size = self.fn.value, math.prod(batch)
        if self.vectorized:
            found = [fn(positions, *data)]
        else:
            found = [fn(take(positions, row), *data) for row in range(size)]
        if sum(map(np.size, jax.tree.leaves(found))) != size * self.width:
            what = "one number" if self.width == 1 else f"{self.width} numbers"
            raise ValueError(
                f"{fn} must give {what} for each of {size} positions, but gave shape "
                f"{jax.tree.map(np.shape, found[0])}. Sum the terms of each position."
            )
        count = size // len(found)
        values = np.vstack(
            [_side_by_side(each, count) for each in found]
            if self.width > 1
            else [np.reshape(jax.tree.leaves(found), (size, 1))]
        )
        words = np.ascontiguousarray(values, self.dtype).view(np.uint32)
        return words.reshape(*batch, self.width, -1).swapaxes(-1, -2)


def _side_by_side(tree: PyTree, count: int) -> np.ndarray:
    return np.hstack([np.reshape(leaf, (count, -1)) for leaf in jax.tree.leaves(tree)])


def _pack(array: Array) -> Array:
    """64-bit numbers as pairs of words. The callback's thread may have 64-bit types turned off."""
    return lax.bitcast_convert_type(array, np.uint32) if array.dtype.itemsize == 8 else array


def _joined(words: Array) -> Array:
    # By arithmetic, because a widening bitcast fails when the mapped axis is last.
    return words[0] if len(words) == 1 else words[1].astype(np.uint64) << 32 | words[0]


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
