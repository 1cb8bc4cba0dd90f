"""Metropolis moves that carry a point from one known mode to the same place in another.

Heating alone cannot weigh modes of unequal width in many dimensions: a narrow one holds almost
none of a hot level's mass, so states hardly enter or leave it. A map that shifts and stretches one
mode onto another is accepted as often as their masses allow, at any temperature.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.pytrees import PyTree, leaf_names, pytree, static
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.metropolis import accept_or_reject
from jaxmc.kernels.tempering.modes import Modes, Visit
from jaxmc.model.coordinates import Coordinates, free_leaves
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Clock

# A fall in log density of this much, on the way to a mode's centre, marks another mode.
_VALLEY_DEPTH = 4.0
_CLEARLY_HIGHER = 1.0
#: A visit evaluates the density at a mode's centre, and on the way there.
VISIT_EVALUATIONS = 2


@pytree(stored_as="mode_jumps")
class ModeJumps:
    """Leaves flagged in `held` never jump: their kernel may keep them to a support of its own.

    `highest` is the greatest log density, in coordinates, of the last round of warm-up.
    """

    modes: Modes
    highest: Array
    held: tuple[bool, ...] = static()

    @staticmethod
    def build(kernel: Kernel, target: Target, position: PyTree) -> "ModeJumps":
        free = free_leaves(jax.eval_shape(lambda: kernel.enter(target, position)))
        pairs = zip(leaf_names(position), target.constraints_of(position), strict=True)
        held = tuple(not (name in free and each.is_bijective) for name, each in pairs)
        modes = Modes.empty(Coordinates(target, position, held).dimension)
        return ModeJumps(modes, jnp.zeros(()) + jnp.inf, held)

    @property
    def num_evaluations(self) -> Array:
        """How often a move evaluates the density."""
        return jnp.int32(self.modes.known.sum() > 1)

    def move(
        self, noise: Noise, target: Target, position: PyTree, log_density: Array
    ) -> tuple[PyTree, Array]:
        """The position and its log density after one attempt. With one mode it costs nothing."""
        modes, space = self.modes, Coordinates(target, position, self.held)
        if space.dimension == 0:
            return position, log_density

        def jump() -> tuple[PyTree, Array]:
            point = space.enter(position, None, log_density)
            # Its own mode is among the choices, or two equal modes would be taken in strict turn.
            choice = noise.integers(modes.known.sum())
            there = (jnp.cumsum(modes.known) <= choice).sum()
            (start, width), (end, new_width) = map(
                modes.shape_of, (modes.nearest(point.coordinates), there)
            )
            stretch = new_width / width
            proposal = space.point(end + stretch * (point.coordinates - start))
            log_ratio = proposal.log_ratio(point) + jnp.log(stretch).sum()
            # The way back exists only if the new point counts as part of the new mode.
            log_ratio = jnp.where(modes.nearest(proposal.coordinates) == there, log_ratio, -jnp.inf)
            point, _ = accept_or_reject(noise, point, proposal, log_ratio)
            return point.position, point.log_density

        return lax.cond(modes.known.sum() > 1, jump, lambda: (position, log_density))

    def visit(
        self, noise: Noise, target: Target, position: PyTree, log_density: Array
    ) -> tuple[Visit, Array]:
        """What a chain at the target's level tells the tuner, and whether it has found a mode
        that is higher than any seen in warm-up."""
        space = Coordinates(target, position, self.held)
        point = space.enter(position, None, log_density)
        mode = self.modes.nearest(point.coordinates)
        centre = self.modes.shape_of(mode)[0]
        # The share is random, since halfway there may be the top of a third mode.
        step = (0.25 + noise.uniform() / 2) * (centre - point.coordinates)
        between = space.point(point.coordinates + step)
        is_apart = ~(between.log_ratio(point) > -_VALLEY_DEPTH)
        height = point.log_density + point.log_jacobian
        # The neck of a funnel is high too, but no valley parts it from the centre.
        is_parted = is_apart & (between.log_ratio(space.point(centre)) < -_VALLEY_DEPTH)
        is_unknown = is_parted & (height > self.highest + _CLEARLY_HIGHER)
        return Visit(point.coordinates, height, mode, is_apart), is_unknown

    def tune(self, visits: Visit, clock: Clock) -> "ModeJumps":
        earlier = jnp.where(clock.step > 0, self.highest, -jnp.inf)
        highest = jnp.fmax(earlier, jnp.nanmax(visits.height))
        return replace(self, modes=self.modes.update(visits), highest=highest)
