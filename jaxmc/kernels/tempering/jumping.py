"""Weigh separated modes by jumping between them, with no ladder."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jaxmc.core.pytrees import PyTree, leaf_names, pytree
from jaxmc.kernels.base import ChainState, Info, Kernel, Spec, Wrapper
from jaxmc.kernels.custom import spec_of
from jaxmc.kernels.tempering.mode_jumps import ModeJumps
from jaxmc.kernels.tempering.modes import MOST_MODES
from jaxmc.kernels.tempering.tempered import Tempered
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Memory, Observation, Tuner, chain, nested


@pytree(stored_as="jumping")
class Jumping(Wrapper):
    """Each step is a jump and then a step of `kernel`. Warm-up learns the modes from the chains."""

    kernel: Kernel
    jumps: Any = None

    def move(self, noise: Noise, target: Target, state: ChainState) -> tuple[ChainState, Info]:
        position, known = self.jumps.move(
            noise.fork("jump"), target, state.position, state.log_density
        )
        moved, info = self.kernel.move(noise, target, self.enter(target, position, state, known))
        visit, _ = self.jumps.visit(noise.fork("visit"), target, moved.position, moved.log_density)
        return moved, Info(info.stats, (info.feedback, visit))

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return replace(spec_of(self.kernel, target, position, num_chains), crosses_modes=True)

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        def init(self: Jumping, states: ChainState) -> tuple[Jumping, Memory]:
            jumps = self.jumps or ModeJumps.build(self.kernel, target, position)
            return replace(self, jumps=jumps), None

        def update(self: Jumping, memory: Memory, seen: Observation) -> tuple[Jumping, Memory]:
            return replace(self, jumps=self.jumps.tune(seen.feedback[1], seen.clock)), memory

        def within_modes(seen: Observation) -> Observation:
            # The steps should fit one mode, not the distance between them.
            feedback, visits = seen.feedback
            modes = jnp.equal(jnp.arange(MOST_MODES)[:, None], visits.mode).astype(float)
            return replace(seen, feedback=feedback, context=modes)

        return chain(Tuner(init, update), nested(self.kernel.tuner(target, position), within_modes))


def can_jump(kernel: Kernel, spec: Spec, target: Target, position: PyTree) -> bool:
    """Whether every variable is continuous, and moved by steps that the kernel learns."""
    if isinstance(kernel, Tempered):
        spec = kernel.target_level().spec(target, position, None)
    is_plain = all(each.is_bijective for each in target.constraints_of(position))
    return is_plain and spec.group_size == 1 and set(spec.scale_free) == set(leaf_names(position))
