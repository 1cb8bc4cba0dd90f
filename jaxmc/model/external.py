"""Log densities that are not written in JAX.

The user's function runs on the host, through a callback from the compiled program. A gradient that
comes with it is compared with the density's own differences before it is trusted.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxmc.core.jaxprs import refusing_derivative
from jaxmc.core.pytrees import Opaque, PyTree, default_float, take

# A gradient may be approximate. One that is off by a factor of two at most positions is not.
_PAIRS, _MOST_ERROR, _LEAST_RISE = 16, 0.25, 0.02
# Each position is paired with the nearest of so many before it, which holds the chain's own last.
_RECENT, _MOST_SEEN = 128, 512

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
            can be used. Its first values are checked against the density. Without it, choose a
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
    """The gradient, compared with the density between nearby positions of its first calls.

    A wrong one would leave HMC right, but shrink its steps until the run took hours. No position is
    made up, since it might break a constraint.
    """

    fn: Callable[..., Any]
    gradient: Callable[..., Any]
    vectorized: bool
    #: Each position so far and its gradient, flat.
    seen: list[tuple[np.ndarray, np.ndarray]] = field(
        default_factory=list, compare=False, repr=False
    )
    #: For each pair of them that can tell, the rise that the gradient claims and the one found.
    rises: list[tuple[float, float]] = field(default_factory=list, compare=False, repr=False)

    def __call__(self, position: PyTree, *data: PyTree) -> PyTree:
        gradient, leaves = self.gradient(position, *data), jax.tree.leaves(position)
        count = len(leaves[0]) if self.vectorized else 1
        # Whatever is amiss with a shape, or with the density there, is for the run itself to meet.
        with contextlib.suppress(ValueError, ArithmeticError), np.errstate(all="ignore"):
            if self._wants_more:
                rows = zip(*(_side_by_side(x, count) for x in (position, gradient)), strict=True)
                for here, slope in itertools.takewhile(lambda _: self._wants_more, rows):
                    self._compare(here, slope, position, data)
        wrong = [(a, b) for a, b in self.rises if abs(a - b) > _MOST_ERROR * (abs(a) + abs(b))]
        if len(wrong) > 3 / 4 * _PAIRS:
            raise ValueError(
                "gradient= is not the gradient of the log density: between two nearby positions it "
                "gives a rise of {:.3g}, where the density's is {:.3g}. Check its sign, and that "
                "it has every term.".format(*wrong[0])
            )
        return gradient

    @property
    def _wants_more(self) -> bool:
        return len(self.rises) < _PAIRS and len(self.seen) < _MOST_SEEN

    def _compare(self, here: np.ndarray, slope: np.ndarray, like: PyTree, data: Any) -> None:
        others = [x for x in self.seen[-_RECENT:] if x[0].shape == here.shape]
        self.seen.append((here, slope))
        there, other = min(others or self.seen[-1:], key=lambda x: abs(x[0] - here).sum())
        claimed = np.array([slope, other]) @ (here - there)
        # The density must be nearly linear between the two, and rise by more than any noise.
        if abs(claimed.mean()) > max(_LEAST_RISE, 4 * np.ptp(claimed)):
            leaves, structure = jax.tree.flatten(like)
            shapes = [np.shape(x)[self.vectorized :] for x in leaves]
            ends = np.cumsum([*map(math.prod, shapes)])[:-1]
            parts = zip(np.hsplit(np.array([there, here]), ends), shapes, strict=True)
            pair = jax.tree.unflatten(structure, [x.reshape(2, *shape) for x, shape in parts])
            cases = [pair] if self.vectorized else [take(pair, 0), take(pair, 1)]
            (rise,) = np.diff(np.ravel([self.fn(case, *data) for case in cases]))
            self.rises.extend([(claimed.mean(), rise)] if np.isfinite(rise) else [])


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
