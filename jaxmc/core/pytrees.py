"""Frozen dataclasses that are pytrees, and the few tree operations that all layers share."""

import dataclasses
import functools
import math
import operator
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
T = TypeVar("T")

#: Every class made by `pytree`, by name, so that a stored run can be rebuilt without pickle.
NODE_TYPES: dict[str, type] = {}


def static(**options: Any) -> Any:
    """A field that belongs to the structure: changing it compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are leaves unless marked `static()`."""
    NODE_TYPES.setdefault(cls.__name__, cls)
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


class Opaque:
    """Holds any object in a static field. One that cannot be hashed is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._key = (hash(value), type(value), value)
        except TypeError:
            self._key = (id(value), type(value), None)

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self.value)


def select(condition: Any, chosen: T, otherwise: T) -> T:
    """`jnp.where` over whole trees, with a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def all_finite(tree: PyTree) -> Any:
    return functools.reduce(operator.and_, (jnp.isfinite(x).all() for x in jax.tree.leaves(tree)))


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf stands for a value that is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def on_host(tree: T) -> T:
    """The tree with NumPy leaves. Keys, which NumPy cannot hold, stay as they are."""
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), tree)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def rows(tree: PyTree) -> Any:
    """All numbers of a tree whose leaves end in the chain axis, as one (number, chain) matrix."""
    xp = namespace(tree)
    leaves = [xp.asarray(leaf, default_float()) for leaf in jax.tree.leaves(tree)]
    return xp.concatenate(
        [leaf.reshape(math.prod(leaf.shape[:-1]), leaf.shape[-1]) for leaf in leaves]
    )


def namespace(tree: PyTree) -> Any:
    """NumPy for known values, which it handles with no compiling, and `jax.numpy` otherwise."""
    return jnp if is_traced(tree) else np


def default_float() -> np.dtype:
    """The float type that JAX computes in right now."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def full_precision() -> Any:
    """A context for tracing in which float32 products use every bit.

    GPUs keep 10 bits by default, too few for an acceptance ratio. A CPU always keeps all, and
    asking it to would only select slower routines.
    """
    return jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest")


def is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(jnp.result_type(value), jnp.floating))


def leaf_names(tree: PyTree) -> list[str]:
    """A readable name for each leaf, such as `mu` or `layer.w`; a bare array is called `x`."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    return [jax.tree_util.keystr(path, simple=True, separator=".") or "x" for path in paths]


def element_name(leaf_name: str, shape: tuple[int, ...], flat_index: int) -> str:
    """The name of one number of a leaf, such as `beta[2, 0]`."""
    if not shape:
        return leaf_name
    return f"{leaf_name}[{', '.join(map(str, np.unravel_index(flat_index, shape)))}]"
