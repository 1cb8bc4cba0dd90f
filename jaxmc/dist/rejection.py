"""Rejection sampling for whole arrays in lock step.

NaN marks an element that has no draw yet. One array is then all that a loop carries, and a round
compiles to a single pass. With a separate mask, XLA would compute the proposal twice.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.chain_map import materialise
from jaxmc.noise import Noise, Shape

Proposal = Callable[..., tuple[Array, Array]]

# Every proposal here succeeds more often than not, so only a numerical fault gets this far.
_MAX_ROUNDS = 200
# From this size on, sharing retries saves more than compiling the proposal twice costs.
_LARGE = 512
# This many elements share one retry per round.
_GROUP = 8
# Whole rounds stop once fewer than one element in this many is waiting.
_SPARSE = 12


def until_accepted(
    noise: Noise, shape: Shape, wanted: Any, propose: Proposal, *parameters: Array
) -> Array:
    """The first accepted proposal for each element of `shape`.

    `propose(noise, shape, *parameters)` works elementwise, and returns whether each proposal is
    accepted and its float value. Elements that are not `wanted` take no rounds, and are NaN.
    """
    size = math.prod(shape)
    if size < _LARGE:
        return _whole_rounds(noise, shape, wanted, propose, parameters, jnp.any)
    grid = (_GROUP, -(-size // _GROUP))

    def on_grid(array: Any) -> Array:
        flat = jnp.broadcast_to(array, shape).ravel()
        return jnp.pad(flat, (0, math.prod(grid) - size)).reshape(grid)

    def many(waiting: Array) -> Array:
        return waiting.sum(dtype=jnp.int32) > size // _SPARSE

    wanted = on_grid(wanted)
    parameters = tuple(on_grid(array) if jnp.ndim(array) else array for array in parameters)
    draws = _whole_rounds(noise, grid, wanted, propose, parameters, many)
    draws = _shared_rounds(noise.fork("stragglers"), wanted, propose, parameters, draws)
    return draws.ravel()[:size].reshape(shape)


def _whole_rounds(
    noise: Noise,
    shape: Shape,
    wanted: Any,
    propose: Proposal,
    parameters: Sequence[Array],
    worth_a_round: Callable[[Array], Array],
) -> Array:
    def attempt(index: Array, draws: Array) -> Array:
        accepted, proposal = propose(noise.at(index), shape, *parameters)
        return jnp.where(wanted & jnp.isnan(draws) & accepted, proposal, draws)

    start = jnp.full(shape, jnp.nan, float)
    return _repeat(lambda draws: worth_a_round(wanted & jnp.isnan(draws)), attempt, start)


def _shared_rounds(
    noise: Noise, wanted: Array, propose: Proposal, parameters: Sequence[Array], start: Array
) -> Array:
    """Give each column one proposal per round, for its first waiting row.

    This compacts the failures with selects alone, which vectorise where gathers do not.
    """

    def attempt(index: Array, draws: Array) -> Array:
        turn = jnp.full(wanted.shape[1:], _GROUP, jnp.int32)
        for row in reversed(range(_GROUP)):
            turn = jnp.where(wanted[row] & jnp.isnan(draws[row]), row, turn)
        picked = [_pick(array, turn) if jnp.ndim(array) else array for array in parameters]
        accepted, proposal = propose(noise.at(index), turn.shape, *picked)
        turn, proposal = materialise((turn, jnp.where(accepted, proposal, jnp.nan)))
        return jnp.where(lax.broadcasted_iota(jnp.int32, draws.shape, 0) == turn, proposal, draws)

    return _repeat(lambda draws: (wanted & jnp.isnan(draws)).any(), attempt, start)


def _pick(array: Array, turn: Array) -> Array:
    picked = array[0]
    for row in range(1, _GROUP):
        picked = jnp.where(turn == row, array[row], picked)
    return picked


def _repeat(
    needed: Callable[[Array], Array], attempt: Callable[[Array, Array], Array], start: Array
) -> Array:
    return lax.while_loop(
        lambda carry: needed(carry[1]) & (carry[0] < _MAX_ROUNDS),
        lambda carry: (carry[0] + 1, attempt(*carry)),
        (jnp.int32(0), start),
    )[1]
