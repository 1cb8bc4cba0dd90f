"""HMC for one chain or a few, on a target that keeps moving.

Each of thousands of data points may have a chain of its own, so a step must be cheap and take the
same time for all: three leapfrog steps, and a diagonal metric with no history behind it. The metric
follows the secant rule that a move and the change in its gradient be equally long in whitened
units. That is the Fisher metric's fixed point, and holds however the posterior's mean drifts.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import PyTree, pytree
from jaxmc.kernels.base import Info, Kernel
from jaxmc.kernels.hamiltonian.adaptive import AdaptiveHmc, hmc
from jaxmc.kernels.hamiltonian.hmc import Hmc, HmcState
from jaxmc.model.coordinates import Coordinates
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.metric import Diagonal
from jaxmc.tuning.step_size import steer
from jaxmc.tuning.tuner import Memory, Observation, Tuner, finite_or_zero, mean

_NUM_STEPS = 3
# With steps of 0.4 to 1 times this, a trajectory averages a third of a whitened Gaussian's period.
_LONGEST_STEP, _LEAST_JITTER = 1.0, 0.4
# The log of a scale moves by at most this much in the first step, and less as the tuning ages.
_FIRST_RATE, _RATE_MEMORY = 0.5, 6
# After this many poor trajectories in a row, the step is halved until one is accepted.
_STUCK_AFTER = 8
# An acceptance above this says that steps could be several times as long.
_FAR_TOO_SHORT = 0.99


@pytree(stored_as="following_hmc")
class FollowingHmc(Hmc):
    def move(self, noise: Noise, target: Target, state: HmcState) -> tuple[HmcState, Info]:
        moved, info = super().move(noise, target, state)
        assert moved.gradient is not None and state.gradient is not None
        secant = moved.coordinates - state.coordinates, moved.gradient - state.gradient
        return moved, Info(info.stats, secant)

    def _steps(self, noise: Noise, shrink_draw: Array) -> tuple[Array, Any]:
        jitter = _LEAST_JITTER + (1 - _LEAST_JITTER) * noise.jitter()[0]
        return self._shrunk(self.step_size * jitter, shrink_draw), _NUM_STEPS

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        def update(self: FollowingHmc, memory: Memory, seen: Observation) -> tuple[Any, Memory]:
            assert isinstance(self.metric, Diagonal)
            scale, acceptance = self.metric.scale, seen.stats["acceptance"]
            moves = mean(self.metric.whiten(seen.feedback[0]) ** 2)
            bends = mean(self.metric.pull(seen.feedback[1]) ** 2)
            # A rejection says nothing of the scale, and nor does a slope that never changes.
            imbalance = finite_or_zero((moves - bends) / (moves + bends)) * (bends > 0)
            rate = _FIRST_RATE / (1 + seen.clock.steps_since_search / _RATE_MEMORY)
            surplus = mean(acceptance) - self.target_acceptance
            size = steer(self.step_size, surplus, seen.clock, acceptance.size)
            size = jnp.where(seen.states.misses.min() >= _STUCK_AFTER, size / 2, size)
            # The metric changes only the shape of a step, unless that is far too short.
            common = jnp.where(mean(acceptance) > _FAR_TOO_SHORT, 0, imbalance.mean())
            size = jnp.minimum(size * jnp.exp(-rate * common), _LONGEST_STEP)
            metric = Diagonal(scale * jnp.exp(rate * imbalance))
            return replace(self, step_size=size, metric=metric), memory

        return Tuner(lambda self, _: (self.filled(Coordinates(target, position)), None), update)


def with_following_hmc(kernel: Kernel) -> Kernel:
    """The kernel with this one in place of each `hmc()` whose settings are all the defaults."""
    following = FollowingHmc(None, None, None, ("step_size", "metric"), "diagonal")
    default: object = jax.tree.structure(hmc())

    def swapped(node: Any) -> Any:
        return following if default == jax.tree.structure(node) else node

    return jax.tree.map(swapped, kernel, is_leaf=lambda node: isinstance(node, AdaptiveHmc))
