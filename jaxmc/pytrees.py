"""Frozen dataclasses that are pytrees, and the few tree operations that all layers share."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
T = TypeVar("T")


def static(**options: Any) -> Any:
    """A field that belongs to the structure: changing it compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, static))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields are leaves unless marked `static()`."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def select(condition: Any, chosen: T, otherwise: T) -> T:
    """`jnp.where` over whole trees, with a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def take(tree: T, index: Any) -> T:
    """Index the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf stands for a value that is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def default_float() -> np.dtype:
    """The float type that JAX computes in right now."""
    return jax.dtypes.canonicalize_dtype(np.float64)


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
