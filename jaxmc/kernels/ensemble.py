"""Affine-invariant moves among chains: stretch (Goodman and Weare 2010) and differential
evolution (ter Braak 2006)."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.arguments import require_count
from jaxmc.core.chain_map import CHAIN_AXIS, for_half, materialise
from jaxmc.core.pytrees import PyTree, leaf_names, pytree, select, static
from jaxmc.kernels.base import Info, Kernel, Spec, evaluations
from jaxmc.kernels.metropolis import CoordinateKernel, accept_or_reject, dimension_of
from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.model.findings import Check
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Tuner

_STRETCH_SHARE = 0.15
# A whole difference between two chains carries a third from one's mode to the other's.
_JUMP_SHARE = 0.05
_LONGEST_STRETCH = 2.0
# Half the chains move at a time, so filling the vector chains takes twice the usual number.
_LEAST_CHAINS = 256
# The checks on a run compare independent ensembles.
_LEAST_ENSEMBLES = 4


def ensemble(size: int | None = None) -> Kernel:
    """Gradient-free moves that use other chains' positions, so that no scale needs tuning.

    The chains form independent ensembles of `size`; in each, one half moves while the other
    holds still. By default `size` is the smallest even divisor of the number of chains with at
    least six chains per dimension. In your own loop, map `step` with `axis_name="chains"`.
    """
    if size is not None and require_count("size", size, 4) % 2:
        raise ValueError(f"An ensemble has two equal halves, so its size cannot be {size}.")
    return Ensemble(size and int(size))


@pytree(stored_as="ensemble")
class Ensemble(CoordinateKernel):
    size: int | None = static(default=None)

    def _size(self, dimension: int, num_chains: int | None) -> int:
        # Each half must span the space by itself.
        least, wanted = 2 * dimension + 2, max(32, 6 * dimension)
        if num_chains is None:
            num_chains = self.size or 1 << (wanted - 1).bit_length()
        sizes = [self.size] if self.size else range(least, num_chains + 1, 2)
        sizes = [size for size in sizes if size >= least and num_chains % size == 0]
        if not sizes:
            raise ValueError(
                f"ensemble needs an even number of at least {least} chains in each ensemble for "
                f"{dimension} dimensions, and whole ensembles, but there are {num_chains} chains. "
                f"Pass num_chains={max(128, 2 * least)} or leave it out."
            )
        return next((size for size in sizes if size >= wanted), sizes[-1])

    def _ensembles(self, coordinates: Array) -> Array:
        """All chains' coordinates, shaped (dimension, ensemble, member)."""
        try:
            everyone = lax.all_gather(coordinates, CHAIN_AXIS, axis=1)
        except NameError:
            raise ValueError(
                f"ensemble moves chains together. Map it with axis_name={CHAIN_AXIS!r} in jax.vmap."
            ) from None
        return everyone.reshape(coordinates.size, -1, self._size(*everyone.shape))

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        space = Coordinates(target, state.position)
        half_size = self._ensembles(state.coordinates).shape[-1] // 2
        kind, length = noise.uniform((2,))
        # All chains look the same two odd distances along their ensemble, into its other half.
        # That is a vector load, where partners of their own would be fetched one by one.
        drawn = noise.shared().integers(jnp.array([half_size, half_size - 1]), (2,))
        first, gap = lax.all_gather(drawn, CHAIN_AXIS)[0]  # In a user's loop no noise is shared.
        distances = 2 * first + 1, 2 * ((first + 1 + gap) % half_size) + 1

        def half_step(half: Array, carry: tuple[Point, Any]) -> tuple[Point, Any]:
            state, index = carry[0], lax.axis_index(CHAIN_AXIS)
            partners = _partners(self._ensembles(state.coordinates), index, distances)
            coordinates, log_volume = _propose(state.coordinates, partners, kind, length)
            position, log_jacobian = space.constrain(coordinates)
            log_density = for_half(half, lambda: target(position))
            proposal = Point(position, log_density, log_jacobian, coordinates, None)
            log_ratio = proposal.log_ratio(state) + log_volume
            return select(
                index % 2 == half, accept_or_reject(noise, state, proposal, log_ratio), carry
            )

        blank = {"acceptance": jnp.bool_(False), "nan_proposal": jnp.bool_(False)}
        state, stats = lax.fori_loop(0, 2, half_step, (state, blank))
        return state, Info(stats | evaluations(1))

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        dimension = dimension_of(target, position)
        size = self._size(dimension, num_chains)
        return Spec(
            num_warmup=min(200 + 60 * dimension, 10_000),
            num_draws=min(600 + 300 * dimension, 20_000),
            num_chains=max(_LEAST_CHAINS, _LEAST_ENSEMBLES * size),
            group_size=size,
            scale_free=tuple(leaf_names(position)),
            checks=(partial(self._check, target, position),),
        )

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        # The size is settled once, since a thread later sees only some of the chains.
        return Tuner(lambda k, states: (replace(k, size=k._size(*states.coordinates.shape)), None))

    def _check(self, target: Target, position: PyTree, noise: Noise, _: Array) -> Check:
        ensembles = jnp.moveaxis(
            self._ensembles(Coordinates(target, position).unconstrain(position)), 0, -1
        )
        offsets = ensembles - ensembles[:, :1]
        offsets = jnp.nan_to_num(offsets / jnp.linalg.norm(offsets, axis=1, keepdims=True))
        rank = (jnp.linalg.svd(offsets, compute_uv=False) > 1e-5).sum(-1).min()
        dimension = ensembles.shape[-1]
        message = (
            f"The starts of an ensemble span only {{size:.0f}} of the {dimension} dimensions of "
            f"{target.label}, and its moves could never leave them. Start the chains at "
            "distinct, scattered points, or give one position for them to be scattered around."
        )
        return Check(2.0 * (rank < dimension), rank.astype(float), message)


def _partners(ensembles: Array, index: Array, distances: tuple[Array, ...]) -> list[Array]:
    """The coordinates of the chains these many places after this one, around its ensemble."""
    dimension, _, size = ensembles.shape
    twice = materialise(jnp.concatenate([ensembles, ensembles], -1))

    def partner(distance: Array) -> Array:
        columns = lax.dynamic_slice_in_dim(twice, distance, size, -1).reshape(dimension, -1)
        return lax.dynamic_index_in_dim(columns, index, 1, False, allow_negative_indices=False)

    return [partner(distance) for distance in distances]


def _propose(x: Array, partners: list[Array], kind: Array, length: Array) -> tuple[Array, Array]:
    """New coordinates, and the log of the volume factor that the move needs."""
    stretch = (1 + (_LONGEST_STRETCH - 1) * length) ** 2 / _LONGEST_STRETCH
    gamma = jnp.where(kind > 1 - _JUMP_SHARE, 1, 2.38 / (2 * x.size) ** 0.5 * (0.6 + 0.8 * length))
    stretches = kind < _STRETCH_SHARE
    step = jnp.where(
        stretches, (stretch - 1) * (x - partners[0]), gamma * (partners[0] - partners[1])
    )
    return x + step, jnp.where(stretches, (x.size - 1) * jnp.log(stretch), 0)
