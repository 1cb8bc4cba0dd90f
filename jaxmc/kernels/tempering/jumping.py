"""Weigh separated modes by jumping between them, with no ladder."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import PyTree, leaf_names, pytree, rows, select
from jaxmc.kernels.base import ChainState, Info, Kernel, Spec, Wrapper, with_more_evaluations
from jaxmc.kernels.custom import spec_of
from jaxmc.kernels.tempering.mode_jumps import VISIT_EVALUATIONS, ModeJumps
from jaxmc.kernels.tempering.modes import MOST_MODES
from jaxmc.kernels.tempering.tempered import Tempered
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Memory, Observation, Tuner, nested

# The share of warm-up by which the coordinates, and so the shapes of the modes, have settled.
_HELD_UNTIL = 0.65


@pytree(stored_as="jumping")
class Jumping(Wrapper):
    """Each step is a jump and then a step of `kernel`. Warm-up learns the modes from the chains.

    Chains that begin on the summits stay in their own modes at first. Jumping by a map that is
    still wrong would empty a mode before its shape was known.
    """

    kernel: Kernel
    jumps: Any = None

    def move(self, noise: Noise, target: Target, state: ChainState) -> tuple[ChainState, Info]:
        position, known = self.jumps.move(
            noise.fork("jump"), target, state.position, state.log_density
        )
        moved, info = self.kernel.move(noise, target, self.enter(target, position, state, known))
        visit, _ = self.jumps.visit(noise.fork("visit"), target, moved.position, moved.log_density)
        info = with_more_evaluations(info, self.jumps.num_evaluations + VISIT_EVALUATIONS)
        return moved, Info(info.stats, (info.feedback, visit))

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return replace(spec_of(self.kernel, target, position, num_chains), crosses_modes=True)

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        inner = nested(self.kernel.tuner(target, position))

        def init(self: Jumping, states: ChainState) -> tuple[Jumping, Memory]:
            jumps = self.jumps or ModeJumps.build(self.kernel, target, position)
            self, memory = inner.init(replace(self, jumps=jumps), states)
            return self, (_seeded_modes(rows(states.position)), memory)

        def update(self: Jumping, memory: Memory, seen: Observation) -> tuple[Jumping, Memory]:
            (seeded, memory), (feedback, visits) = memory, seen.feedback
            is_held, is_released = seeded[0] >= 0, seen.clock.fraction >= _HELD_UNTIL
            jumps = self.jumps.tune(visits, seen.clock)
            held = self.jumps.modes.fitted_to(visits, seeded, is_released)
            self = replace(self, jumps=replace(jumps, modes=select(is_held, held, jumps.modes)))
            if inner.update:
                # The steps should fit one mode, not the distance between them.
                modes = jnp.where(is_held, seeded, visits.mode)
                context = jnp.equal(jnp.arange(MOST_MODES)[:, None], modes).astype(float)
                seen = replace(seen, feedback=feedback, context=context)
                self, memory = inner.update(self, memory, seen)
            return self, (jnp.where(is_released, -1, seeded), memory)

        return Tuner(init, update)


def _seeded_modes(starts: Array) -> Array:
    """Each chain's mode, if all begin at one of a few points, and otherwise -1 for all."""
    is_same = (starts[:, :MOST_MODES, None] == starts[:, None]).all(0)
    is_seeded = is_same.any(0).all() & (is_same.sum(0) < len(is_same)).all()
    return jnp.where(is_seeded, is_same.argmax(0), -1).astype(jnp.int32)


def can_jump(kernel: Kernel, spec: Spec, target: Target, position: PyTree) -> bool:
    """Whether there are continuous variables, all moved by steps that the kernel learns."""
    if isinstance(kernel, Tempered):
        spec = kernel.target_level().spec(target, position, None)
    continuous = set(leaf_names(position)) - set(spec.discrete)
    return spec.group_size == 1 and bool(continuous) and set(spec.scale_free) == continuous
