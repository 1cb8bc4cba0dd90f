"""Independence proposals (Tierney 1994) between the steps of HMC, for a few dimensions.

A small posterior often has a sharp peak on a broad plateau, as a weak signal in noise has. No one
step size suits both. So half of the proposals come from a distribution that warm-up fits to the
chains, and half from a wide one around the start, which is a defensive mixture (Hesterberg 1995).
Both are Student-t with two degrees of freedom, which needs only a square root to draw or evaluate.
"""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.pytrees import PyTree, pytree, select
from jaxmc.kernels.base import Info, Kernel, Spec, Wrapper, with_more_evaluations
from jaxmc.kernels.hamiltonian.hmc import HmcState
from jaxmc.model.coordinates import Coordinates
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Memory, Observation, Tuner, chain, finite_or_zero, nested

#: In more dimensions than this, a wide proposal almost never lands where there is mass.
MOST_DIMENSIONS = 8
_NUM_LEAPS = 4
# A proposal redraws this many coordinates on average, and keeps the others.
_COORDINATES_PER_LEAP = 2.5
# This scale covers an interval about evenly, and a positive number within a factor of ten.
_LEAST_WIDE_SCALE = 1.2
# The share of the way that the fitted part moves towards the chains at each step of warm-up.
_LEARNING_RATE = 0.1


@pytree(stored_as="leaping")
class Leaping(Wrapper):
    """`centres` and `scales` have a row for the fitted part of the mixture and one for the wide."""

    kernel: Kernel
    centres: Any = None
    scales: Any = None

    def move(self, noise: Noise, target: Target, state: HmcState) -> tuple[HmcState, Info]:
        space = Coordinates(target, state.position)

        def leap(index: Array, here: tuple[Array, Array]) -> tuple[Array, Array]:
            uniforms = noise.at(index).uniform((space.dimension + 2,))
            proposal, hastings = self._propose(noise.at(index), here[0], uniforms)
            there = proposal, space.point(proposal).potential
            return select(jnp.log(uniforms[-1]) < here[1] - there[1] + hastings, there, here)

        landed, _ = lax.fori_loop(0, _NUM_LEAPS, leap, (state.coordinates, state.potential))
        state = replace(state, **vars(space.point(landed, with_gradient=True)))
        state, info = self.kernel.move(noise, target, state)
        return state, with_more_evaluations(info, _NUM_LEAPS + 1)

    def _propose(self, noise: Noise, old: Array, uniforms: Array) -> tuple[Array, Array]:
        """New coordinates, and the log of the mixture's density at the old over that at the new."""
        is_redrawn: Any = True
        if old.size > _COORDINATES_PER_LEAP:
            is_redrawn = noise.shared().uniform(old.shape) < _COORDINATES_PER_LEAP / old.size

        def log_mixture(coordinates: Array) -> Array:
            squares = 2 + ((coordinates - self.centres) / self.scales) ** 2
            ratios = self.scales[0] / self.scales * lax.rsqrt(squares) / squares
            return jnp.log(jnp.where(is_redrawn, ratios, 1).prod(1).sum())

        quantiles, is_wide = uniforms[:-2], uniforms[-2] < 1 / 2
        centre, scale = (jnp.where(is_wide, x[1], x[0]) for x in (self.centres, self.scales))
        fresh = centre + scale * (2 * quantiles - 1) * lax.rsqrt(2 * quantiles * (1 - quantiles))
        new = jnp.where(is_redrawn, fresh, old)
        return new, log_mixture(old) - log_mixture(new)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return self.kernel.spec(target, position, num_chains)

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        def init(self: Leaping, states: HmcState) -> tuple[Leaping, Memory]:
            if self.centres is not None:
                return self, None
            starts = finite_or_zero(states.coordinates)
            wide = starts.mean(1), jnp.maximum(starts.std(1), _LEAST_WIDE_SCALE)
            centres, scales = (jnp.stack([x, x]) for x in wide)
            return replace(self, centres=centres, scales=scales), None

        def update(self: Leaping, memory: Memory, seen: Observation) -> tuple[Leaping, Memory]:
            # One step of EM for the Student-t, whose weights ignore chains on the plateau.
            centre, scale = self.centres[0], self.scales[0]
            offsets = finite_or_zero((seen.states.coordinates - centre[:, None]) / scale[:, None])
            weights = 3 / (2 + offsets**2)
            shift = (weights * offsets).sum(1) / weights.sum(1)
            stretch = jnp.sqrt((weights * (offsets - shift[:, None]) ** 2).sum(1) / weights.sum(1))
            rate = jnp.where(seen.clock.searching, 1, _LEARNING_RATE)
            centres = self.centres.at[0].add(rate * shift * scale)
            scales = self.scales.at[0].multiply(jnp.clip(stretch, 0.1, 10) ** rate)
            return replace(self, centres=centres, scales=scales), memory

        return chain(nested(self.kernel.tuner(target, position)), Tuner(init, update))
