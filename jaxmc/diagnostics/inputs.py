"""Turn what a user passes into a checked tree of arrays led by `(chain, draw)`."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.pytrees import PyTree, element_name, leaf_names


def draws_of(x: Any) -> PyTree:
    """The draws in `x`. Arrays that live on disk stay there."""
    if hasattr(x, "draws"):
        if x.draws is None:
            raise ValueError(
                'This result holds no draws, because it was run with keep="moments". Use '
                'result.summary(), result.mean and result.std, or sample again without "moments".'
            )
        x = getattr(x, "unwrapped_draws", x.draws)
    leaves, structure = jax.tree.flatten(x, is_leaf=_is_nested_numbers)
    if not leaves:
        raise ValueError(f"Found no draws in {x!r}. Pass an array shaped (chain, draw, ...).")
    names = leaf_names(jax.tree.unflatten(structure, range(len(leaves))))
    return jax.tree.unflatten(structure, map(_checked, names, leaves))


def scalar_names(draws: PyTree) -> list[str]:
    """One name for each number of a position, such as `beta[0]`, in the order of the leaves."""
    return [
        element_name(name, leaf.shape[2:], index)
        for name, leaf in zip(leaf_names(draws), jax.tree.leaves(draws), strict=True)
        for index in range(math.prod(leaf.shape[2:]))
    ]


def _is_nested_numbers(node: Any) -> bool:
    if type(node) not in (list, tuple) or not node:
        return False
    return all(
        isinstance(item, numbers.Number | np.bool_) or _is_chain(item) or _is_nested_numbers(item)
        for item in node
    )


def _is_chain(node: Any) -> bool:
    """A vector in a list is one of several chains, just as a list of numbers would be."""
    return len(getattr(node, "shape", ())) == 1 and not isinstance(node, jax.core.Tracer)


def _checked(name: str, leaf: Any) -> Any:
    if isinstance(leaf, list | tuple | numbers.Number):
        try:
            leaf = np.asarray(leaf)
        except ValueError:
            raise ValueError(
                f"The lists in {name} differ in length. Give every chain the same number of draws."
            ) from None
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise TypeError(
            f"{name} is a {type(leaf).__name__}. Pass an array shaped (chain, draw, ...), "
            "a pytree of such arrays, or a Result."
        )
    if not any(jnp.issubdtype(leaf.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"{name} has dtype {leaf.dtype}. Pass real, integer or boolean draws.")
    if len(leaf.shape) == 0 or 0 in leaf.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(leaf.shape)}. Pass an array shaped (chain, draw, ...) "
            "with at least one chain and one draw."
        )
    if np.ma.is_masked(leaf):
        leaf = leaf.astype(float).filled(np.nan)
    # Indexing a JAX array compiles, and a single variable has to be read whole in any case.
    if not isinstance(leaf, jax.core.Tracer) and (
        isinstance(leaf, jax.Array) or len(leaf.shape) <= 2
    ):
        leaf = np.asarray(leaf)
    return leaf[None] if len(leaf.shape) == 1 else leaf
