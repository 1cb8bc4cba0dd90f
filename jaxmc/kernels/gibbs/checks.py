"""Test a claimed full conditional against the joint density."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.chain_map import CHAIN_AXIS
from jaxmc.core.jaxprs import used_leaves
from jaxmc.core.pytrees import PyTree, default_float, is_float, leaf_names, take
from jaxmc.kernels import blockwise
from jaxmc.kernels.base import Check
from jaxmc.model.constraints import Integers
from jaxmc.model.target import Target
from jaxmc.noise import Noise

Draw = Callable[[Noise, Target, PyTree], PyTree]

# Over all chains. An sd that is 30% too small then drifts by about 10 standard errors.
_NUM_MOVES = 8192
# A right draw exceeds this with probability below 2 exp(-z^2 / 2), about 3e-8.
_MOST_Z = 6.0
# A value whose log density is this much lower may round to a probability of zero.
_NEGLIGIBLE = 12.0
_ADVICE = (
    "Look for a variance given as a standard deviation, a scale given as a rate, a term that "
    "is in one and not the other, or labels that start at 1. If other variables are integrated "
    "out, pass collapsed=True."
)


def involves_auxiliary(draw: Draw, noise: Noise, target: Target, position: PyTree) -> bool:
    """Whether the block is, or reads, a variable that the log density leaves out."""
    whole = target.whole(position)
    in_joint = used_leaves(target.replace(given=None).unchecked, whole)
    if all(in_joint):
        return False
    read = used_leaves(lambda p: draw(noise, *_split(target, p)), whole)
    own = leaf_names(position)
    triples = zip(leaf_names(whole), in_joint, read, strict=True)
    return any(
        not is_in_joint and (is_read or name in own) for name, is_in_joint, is_read in triples
    )


def _split(target: Target, whole: PyTree) -> tuple[Target, PyTree]:
    if not target.names:
        return target, whole
    return target.replace(given=None).block(target.names, whole)


def ratio_check(distribution: Any, noise: Noise, target: Target, position: PyTree) -> Check:
    """As a Metropolis-Hastings proposal, a full conditional has a ratio of exactly 1."""
    drawn = jax.vmap(lambda i: blockwise.draw(distribution, noise.at(i)))(jnp.arange(2))
    current = blockwise.in_form_of(jax.tree.map(lambda leaf: leaf[0], drawn), target, position)
    values = jax.tree.map(lambda new, old: jnp.concatenate([new, old[None]]), drawn, current)

    def both_densities(value: Any) -> tuple[Array, Array, Array]:
        block = blockwise.new_position(value, target, position)
        inside = jnp.asarray(target.contains(block))
        return target.unchecked(block), blockwise.log_prob(distribution, value), inside

    joint, claimed, inside = jax.vmap(both_densities)(values)
    mismatch = jnp.abs((joint[:2] - joint[1:]) - (claimed[:2] - claimed[1:]))
    sizes = jnp.nan_to_num(jnp.abs(joint) + jnp.abs(claimed), posinf=0)
    # Constants that a model closes over may be float32 even when this check is not.
    slack, relative = (2e-3, 5e-7) if default_float() == jnp.float64 else (5e-2, 1e-4)
    tolerance = slack + relative * (sizes[:2] + sizes[1:])
    # A draw that underflows where both densities are infinite says nothing about either.
    agreed_infinite = jnp.isinf(joint) & (joint == claimed)
    comparable = inside & ~agreed_infinite
    mismatch = jnp.where(comparable[:2] & comparable[1:], mismatch, 0)
    mismatch = jnp.where(jnp.isnan(mismatch), jnp.inf, mismatch)
    for neighbour in _neighbours(target, position):
        value = blockwise.in_form_of(take(drawn, 0), target, neighbour)
        is_excluded = blockwise.log_prob(distribution, value) == -jnp.inf
        is_likely = target(neighbour) > joint[2] - _NEGLIGIBLE
        mismatch = jnp.where(is_excluded & is_likely, jnp.inf, mismatch)
    message = (
        f"The conditional for {target.label} does not match log_density: between two values of "
        f"the block their log densities change by amounts that differ by {{size:.3g}}. {_ADVICE}"
    )
    return Check((mismatch / tolerance).max(), mismatch.max(), message)


def _neighbours(target: Target, position: PyTree) -> Iterator[PyTree]:
    """One step either way in a declared range of integers, where its own draws may never look."""
    leaves, structure = jax.tree.flatten(position)
    for index, constraint in enumerate(target.constraints_of(position)):
        leaf = leaves[index]
        if isinstance(constraint, Integers) and leaf.size and leaf.dtype != bool:
            for step in (-1, 1):
                moved = jnp.ravel(leaf).at[0].add(step).reshape(leaf.shape)
                yield jax.tree.unflatten(structure, [*leaves[:index], moved, *leaves[index + 1 :]])


def balance_check(draw: Draw, noise: Noise, target: Target, position: PyTree) -> Check | None:
    """A Metropolis move from an exact draw is as likely to go one way as the opposite way.

    A model that is only ever drawn from need not declare its support, and its density may be finite
    but meaningless outside, as at a label of -1. So the moves keep to where the draws fall.
    """
    if any(used_leaves(lambda block: draw(noise, target, block), position)):
        return None  # It reads its own value, so it is a Markov move rather than a fresh draw.
    size = sum(leaf.size for leaf in jax.tree.leaves(position))

    def change(noise: Noise) -> Array:
        draws = jax.vmap(lambda i: draw(noise.at(i), target, position))(jnp.arange(3))
        start, moved = take(draws, 0), jax.tree.map(lambda leaf: _displace(leaf, size), draws)
        before, after = jax.vmap(target)(jax.tree.map(lambda *x: jnp.stack(x), start, moved))
        pairs = zip(jax.tree.leaves(moved), jax.tree.leaves(start), strict=True)
        shift = sum((new.astype(float) - old).sum() for new, old in pairs)
        accepted = (-noise.exponential() < after - before) & target.contains(start)
        return jnp.where(accepted, jnp.sign(jnp.stack([after - before, shift])), 0)

    replicates = jnp.arange(math.ceil(_NUM_MOVES / lax.axis_size(CHAIN_AXIS)))
    signs = lax.all_gather(lax.map(lambda i: change(noise.at(i)), replicates), CHAIN_AXIS)
    z = (jnp.abs(signs.sum((0, 1))) / jnp.sqrt(jnp.maximum((signs**2).sum((0, 1)), 1))).max()
    message = (
        f"The draws for {target.label} do not follow log_density: Metropolis moves from them "
        f"drift by {{size:.1f}} standard errors. {_ADVICE}"
    )
    return Check(z / _MOST_Z, z, message)


def _displace(draws: Array, size: int) -> Array:
    """A symmetric proposal from the first draws, built out of the second and third."""
    start, one, other = draws
    exchanged = jnp.where(start == one, other, jnp.where(start == other, one, start))
    if not is_float(draws):
        return exchanged
    moved = start + (one - other) / size**0.5
    # Undeclared edges are nearly always at 0 or 1. Refusing to cross them is symmetric too.
    ends, others = jnp.stack([start, moved]), draws[1:]
    crosses = ((ends.min() <= 0) | ((others.max() < 1) & (ends.max() >= 1))) & (others.min() > 0)
    is_whole = (others == jnp.round(others)).all()
    return jnp.where(is_whole, exchanged, jnp.where(crosses, start, moved))
