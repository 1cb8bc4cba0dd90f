"""Apply a kernel several times in a row."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.pytrees import PyTree, pytree, static, take
from jaxmc.kernels.base import Composite, Info, Kernel, Part, require_count
from jaxmc.kernels.custom import as_kernel
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.clock import Clock


def repeat(kernel: Any, times: int) -> Kernel:
    """Take `times` steps of a kernel as one, such as for a cheap block that mixes slowly.

    Its stats are means over those steps, except that gradient evaluations add up.
    """
    return Repeat(as_kernel(kernel, "repeat's first argument"), require_count("times", times, 1))


@pytree
class Repeat(Composite):
    kernel: Kernel
    times: int = static()

    def _members(self, target: Target, position: PyTree) -> list[Part]:
        return [Part(self.kernel, target, position)]

    def enter(
        self, target: Target, position: PyTree, previous: Any = None, log_density: Any = None
    ) -> Any:
        return self.kernel.enter(target, position, previous, log_density)

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        def once(state: Any, index: Array) -> tuple[Any, Info]:
            return self.kernel.move(noise.at(index), target, state)

        def combine(path: tuple[Any, ...], values: Array) -> Array:
            return values.sum(0) if path[-1].key == "num_gradients" else values.mean(0, dtype=float)

        state, infos = lax.scan(once, state, jnp.arange(self.times))
        return state, Info(jax.tree.map_with_path(combine, infos.stats), take(infos.feedback, -1))

    def prepare(self, target: Target, position: PyTree, num_chains: int) -> tuple[Self, Any]:
        kernel, tuning = self.kernel.prepare(target, position, num_chains)
        return replace(self, kernel=kernel), tuning

    def tune(self, tuning: Any, feedback: Any, clock: Clock) -> tuple[Self, Any]:
        kernel, tuning = self.kernel.tune(tuning, feedback, clock)
        return replace(self, kernel=kernel), tuning

    def evidence(self, averages: dict[str, Any]) -> tuple[Any, Any] | None:
        return self.kernel.evidence(averages)
