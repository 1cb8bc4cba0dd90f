"""Test a claimed full conditional against the joint density.

A conditional that has a density is tested exactly, by `ratio_check`: it and the joint must change
by the same amount between any two values. One that only draws is tested statistically, by
`balance_check`: Metropolis moves from exact draws have no drift. Both also step beyond the draws,
to find a conditional that stops where the joint goes on.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxmc.core.chain_map import CHAIN_AXIS
from jaxmc.core.jaxprs import used_leaves
from jaxmc.core.pytrees import PyTree, default_float, is_float, leaf_names, take
from jaxmc.kernels import blockwise
from jaxmc.model.constraints import Integers
from jaxmc.model.findings import Check
from jaxmc.model.target import Target
from jaxmc.noise import Noise

Draw = Callable[[Noise, Target, PyTree], PyTree]

# Moves over all chains, before sampling and at most after it. An sd that is 30% off shows in the
# first, and one that is 10% off in the second.
_FIRST_MOVES, _MOST_MOVES = 8192, 65_536
#: Each move takes three draws and two densities.
BALANCE_EVALUATIONS = 5 * (2 * _FIRST_MOVES + _MOST_MOVES)
# Chains this many places back lend their values. They are beyond those that start together.
_LENDERS = (5, 11)
# Each chain looks this many times for mass beyond the draws.
_NUM_EXCURSIONS = 8
# This many steps further on, a density that means something is lower by at least this much.
_FAR, _LEAST_FALL = 16, 3.0
# A right draw exceeds this with probability below 2 exp(-z^2 / 2), about 3e-8.
_MOST_Z = 6.0
# A value whose log density is this much lower may round to a probability of zero.
_NEGLIGIBLE = 12.0
_ADVICE = (
    "Look for a variance given as a standard deviation, a scale given as a rate, a term that "
    "is in one and not the other, a limit that constraints= does not declare, or labels that start "
    "at 1. If other variables are integrated out, pass collapsed=True."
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
    form = jax.eval_shape(lambda: blockwise.draw(distribution, Noise.placeholder()))
    current, count = blockwise.in_form_of(form, target, position), lax.axis_size(CHAIN_AXIS)
    if count > max(_LENDERS) and all(map(is_float, jax.tree.leaves(form))):
        # Any values will do, and those of other chains spare compiling the sampler again.
        lenders = lax.axis_index(CHAIN_AXIS) - jnp.array(_LENDERS)
        drawn = take(lax.all_gather(current, CHAIN_AXIS), lenders)
    else:
        drawn = jax.vmap(lambda i: blockwise.draw(distribution, noise.at(i)))(jnp.arange(2))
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
    # A draw that underflows to where the density is infinite says nothing about either.
    agreed_infinite = (joint == jnp.inf) | (jnp.isinf(joint) & (joint == claimed))
    comparable = inside & ~agreed_infinite
    mismatch = jnp.where(comparable[:2] & comparable[1:], mismatch, 0)
    mismatch = jnp.where(jnp.isnan(mismatch), jnp.inf, mismatch)
    blocks = jax.vmap(lambda value: blockwise.new_position(value, target, position))(values)
    others = [(x, target(x) > joint[2] - _NEGLIGIBLE) for x in _neighbours(target, position)]
    if all(map(is_float, jax.tree.leaves(position))) and blockwise.is_elementwise(distribution):
        # Between two of its draws, a distribution over separate values has no density.
        # The weights are uneven so that the point is not a whole number.
        between = jax.tree.map(lambda leaf: 0.382 * leaf[0] + 0.618 * leaf[1], drawn)
        differ = ravel_pytree(jax.tree.map(lambda leaf: leaf[0] != leaf[1], drawn))[0].any()
        is_continuous = differ & (blockwise.log_prob(distribution, between) > -jnp.inf)
        other, is_accepted, _ = _excursion(noise, target, blocks)
        others.append((other, is_accepted & is_continuous))
    for other, is_likely in others:
        value = blockwise.in_form_of(take(drawn, 0), target, other)
        is_excluded = blockwise.log_prob(distribution, value) == -jnp.inf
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


def _excursion(noise: Noise, target: Target, draws: PyTree) -> tuple[PyTree, Array, Array]:
    """A Metropolis move of one number of the first draw, by the difference of the other two.

    It returns the proposal, whether it is accepted, and the edges 0 and 1 that it crosses upwards.
    A model that is only ever drawn from need not declare its support. Outside it the density may
    be finite but meaningless, as -x is below 0, so a move counts only where the density falls off.
    """
    start, unravel = ravel_pytree(take(draws, 0))
    one, other = (ravel_pytree(take(draws, i))[0] for i in (1, 2))
    chosen = jnp.arange(start.size) == noise.integers(start.size)
    is_real = (chosen & (one != jnp.round(one)) & (one != other)).any()
    moved = jnp.where(chosen, start + (one - other), start)
    far = (jnp.where(chosen, one + sign * _FAR * (one - other), start) for sign in (-1, 1))
    before, after, *ends = jax.vmap(lambda x: target(unravel(x)))(jnp.stack([start, moved, *far]))
    falls = ~(jnp.stack(ends) > jnp.maximum(before, after) - _LEAST_FALL).any()
    accepted = is_real & falls & jnp.isfinite(before) & (-noise.exponential() < after - before)
    crossings = [(jnp.sign(moved - edge) - jnp.sign(start - edge)).sum() for edge in (0, 1)]
    return unravel(moved), accepted, jnp.stack(crossings)


def balance_check(
    draw: Draw, noise: Noise, target: Target, position: PyTree, num_draws: Array
) -> Check:
    """A Metropolis move from an exact draw is as likely to go one way as the opposite way.

    A draw that reads its own block is a Markov move. It is exact only from a chain that has
    converged, so it is judged after sampling, with each chain as one observation.
    """
    is_markov = any(used_leaves(lambda block: draw(noise, target, block), position))
    size = sum(leaf.size for leaf in jax.tree.leaves(position))
    num_chains, neighbour = lax.axis_size(CHAIN_AXIS), lax.axis_index(CHAIN_AXIS) - 1

    def next_draws(noise: Noise, block: PyTree) -> PyTree:
        """A draw, and two more that say how far to move from it."""
        draws = jax.vmap(lambda i: draw(noise.at(i), target, block))(jnp.arange(3))
        if not is_markov:
            return draws
        others = take(lax.all_gather(draws, CHAIN_AXIS), neighbour)
        return jax.tree.map(lambda own, other: other.at[0].set(own[0]), draws, others)

    def move(noise: Noise, draws: PyTree) -> Array:
        start, moved = take(draws, 0), jax.tree.map(lambda leaf: _displace(leaf, size), draws)
        before, after = jax.vmap(target)(jax.tree.map(lambda *x: jnp.stack(x), start, moved))
        old, new, one, other = (
            ravel_pytree(x)[0].astype(float) for x in (start, moved, take(draws, 1), take(draws, 2))
        )
        outwards = abs(2 * new - one - other) - abs(2 * old - one - other)
        signs = jnp.sign(jnp.concatenate([new - old, outwards, (new - old).sum(keepdims=True)]))
        accepted = (-noise.exponential() < after - before) & target.contains(start)
        return jnp.where(accepted, jnp.append(signs, jnp.clip(after - before, -2, 2)), 0)

    def cross(noise: Noise, draws: PyTree) -> Array:
        _, accepted, crossings = _excursion(noise, target, draws)
        return jnp.where(accepted, crossings, 0)

    def drift(change: Callable[[Noise, PyTree], Array], count: Array | int) -> Array:
        def add(index: Array, carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
            draws = next_draws(noise.at(index), carry[0])
            found = jnp.nan_to_num(change(noise.at(index), draws))
            return take(draws, 0), carry[1] + jnp.stack([found, found**2])

        zeros = jnp.zeros((2, 2 if change is cross else 2 * size + 2))
        sums = lax.fori_loop(0, count, add, (position, zeros))[1]
        total, squares = lax.all_gather(sums, CHAIN_AXIS, axis=1)
        squares = total**2 if is_markov else squares
        return (abs(total.sum(0)) / jnp.sqrt(jnp.maximum(squares.sum(0), 1))).max()

    count = jnp.clip(num_draws, math.ceil(_FIRST_MOVES / num_chains), _MOST_MOVES // num_chains + 1)
    is_judged = (num_draws > 0) | (not is_markov)
    z = drift(move, count * is_judged)
    if all(map(is_float, jax.tree.leaves(position))):
        z = jnp.maximum(z, drift(cross, _NUM_EXCURSIONS * is_judged))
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
