"""Apply a kernel several times in a row."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.arguments import require_count
from jaxmc.core.pytrees import PyTree, pytree, static, take
from jaxmc.kernels.base import EVALUATIONS, ChainState, Info, Kernel, Nested, Spec
from jaxmc.kernels.custom import as_kernel, spec_of
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Tuner, nested


def repeat(kernel: Any, times: int) -> Kernel:
    """Take `times` steps of a kernel as one, such as for a cheap block that mixes slowly.

    Its stats are means over those steps, except that evaluations add up.
    """
    return Repeat(as_kernel(kernel, "repeat's first argument"), require_count("times", times, 1))


@pytree(stored_as="repeat")
class Repeat(Nested):
    kernel: Kernel
    times: int = static()

    def move(self, noise: Noise, target: Target, state: ChainState) -> tuple[ChainState, Info]:
        summed = (EVALUATIONS, *self.kernel.spec(target, state.position, None).summed)

        def once(state: ChainState, index: Array) -> tuple[ChainState, Info]:
            return self.kernel.move(noise.at(index), target, state)

        def reduce(path: tuple[Any, ...], values: Array) -> Array:
            return values.sum(0) if path[-1].key in summed else values.mean(0, dtype=float)

        state, infos = lax.scan(once, state, jnp.arange(self.times))
        return state, Info(jax.tree.map_with_path(reduce, infos.stats), take(infos, -1))

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return spec_of(self.kernel, target, position, num_chains)

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        # The feedback is the whole `Info` of the last step.
        return nested(self.kernel.tuner(target, position), lambda x: replace(x, **vars(x.feedback)))
