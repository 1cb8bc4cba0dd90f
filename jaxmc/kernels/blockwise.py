"""Read a block's value from whatever form the user's function or distribution gives it in."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmc.core.pytrees import PyTree, default_float, is_float, leaf_names, same_structure
from jaxmc.core.variables import quoted
from jaxmc.dist import Distribution
from jaxmc.model.data import as_arrays
from jaxmc.model.target import Target
from jaxmc.noise import Noise


def _is_distribution(node: Any) -> bool:
    return hasattr(node, "sample")


def draw(distribution: Any, noise: Noise) -> PyTree:
    """One draw from a distribution, or from each of a dict or tuple of independent ones."""
    members, structure = jax.tree.flatten(distribution, is_leaf=_is_distribution)
    if not members or not all(map(_is_distribution, members)):
        raise TypeError(
            "Expected a distribution, such as jaxmc.dist.Normal(loc, scale), with sample(key) and "
            f"log_prob(value), but got {distribution!r}. A function that draws the value itself "
            "belongs in jaxmc.conditional_draw."
        )
    values = [
        member.sample(noise.fork(i) if isinstance(member, Distribution) else noise.fork(i).key())
        for i, member in enumerate(members)
    ]
    return jax.tree.unflatten(structure, values)


def log_prob(distribution: Any, value: PyTree) -> Array:
    """The summed log probability of a value in the form that `draw` gives."""
    terms = jax.tree.map(lambda d, v: d.log_prob(v), distribution, value, is_leaf=_is_distribution)
    total = sum(jnp.sum(term) for term in jax.tree.leaves(terms))
    return jnp.asarray(total, default_float())


def mean(distribution: Any, value: PyTree) -> PyTree:
    """The mean, shaped like a draw."""

    def of_member(member: Any, like: Array) -> Array:
        return jnp.broadcast_to(member.mean if hasattr(member, "mean") else member.loc, like.shape)

    return jax.tree.map(of_member, distribution, value, is_leaf=_is_distribution)


def has_density(distribution: Any) -> bool:
    members = jax.tree.leaves(distribution, is_leaf=_is_distribution)
    return all(hasattr(member, "log_prob") for member in members)


def is_elementwise(distribution: Any) -> bool:
    members = jax.tree.leaves(distribution, is_leaf=_is_distribution)
    return all(getattr(member, "event_shape", ()) == () for member in members)


def _names(target: Target, position: PyTree) -> tuple[str, ...]:
    """The block's variables in order. Outside a sweep only a lone variable has an order."""
    is_lone = isinstance(position, dict) and len(position) == 1
    return tuple(position) if is_lone else target.names


def as_block(value: Any, target: Target, position: PyTree) -> PyTree:
    """`value` with the structure and shapes of the block's position, in its own types.

    Several variables may come as a dict, as a tuple in the block's order, or as one vector.
    """
    names = _names(target, position)
    if len(names) == 1 and not (isinstance(value, Mapping) and set(value) == set(names)):
        value = {names[0]: value}
    elif names and isinstance(value, tuple | list) and len(value) == len(names):
        value = dict(zip(names, value, strict=True))
    elif names and getattr(value, "shape", None) == (_size(position),):
        parts = ravel_pytree([position[name] for name in names])[1](value.astype(default_float()))
        value = dict(zip(names, parts, strict=True))
    value = jax.tree.map(jnp.asarray, as_arrays(value, "value"))
    if not same_structure(value, position):
        raise ValueError(
            f"The new value for {target.label} holds {quoted(leaf_names(value))}, but the block "
            f"is {quoted(leaf_names(position))}. Return exactly the block's variables."
        )
    leaves = zip(leaf_names(position), *map(jax.tree.leaves, (value, position)), strict=True)
    for name, new, old in leaves:
        if new.shape != jnp.shape(old):
            raise ValueError(
                f"The new value of {name!r} has shape {new.shape}, but its start has shape "
                f"{jnp.shape(old)}. Give the distribution's parameters the variable's shape, so "
                "that each element gets a draw of its own, or correct the start."
            )
    return value


def new_position(value: Any, target: Target, position: PyTree) -> PyTree:
    """`value` as the block's next position."""
    block = as_block(value, target, position)
    return jax.tree.map(lambda new, old: new.astype(old.dtype), block, position)


def in_form_of(value: Any, target: Target, position: PyTree) -> Any:
    """The block's position in the form of `value`: the inverse of `as_block`."""
    names = _names(target, position)
    by_name = isinstance(value, Mapping) and set(value) == set(names)
    ordered = position if by_name or not names else [position[name] for name in names]
    leaves = jax.tree.leaves(ordered)
    if len(jax.tree.leaves(value)) < len(leaves):
        leaves = [ravel_pytree(leaves)[0]]
    pairs = zip(leaves, jax.tree.leaves(value), strict=True)
    typed = [leaf.astype(jnp.result_type(like)) for leaf, like in pairs]
    return jax.tree.unflatten(jax.tree.structure(value), typed)


def drawn_types(
    propose: Callable[[PyTree], Any], target: Target, position: PyTree
) -> dict[str, type]:
    """By name, the type of each leaf that `propose` gives whole numbers or flags."""
    leaves = jax.tree.leaves(position)
    if all(map(is_float, leaves)):
        return {}
    proposed = jax.eval_shape(lambda p: as_block(propose(p), target, p), position)
    kinds = [np.dtype(leaf.dtype).kind for leaf in jax.tree.leaves(proposed)]
    triples = zip(leaf_names(position), kinds, leaves, strict=True)
    return {
        name: bool if leaf.dtype == bool else int
        for name, kind, leaf in triples
        if not (kind == "f" or is_float(leaf))
    }


def _size(position: PyTree) -> int:
    return sum(math.prod(jnp.shape(leaf)) for leaf in jax.tree.leaves(position))


def require_function(name: str, value: Any, example: str) -> None:
    if not callable(value) or _is_distribution(value):
        raise TypeError(f"{name} takes a function, such as `{example}`, but got {value!r}.")
