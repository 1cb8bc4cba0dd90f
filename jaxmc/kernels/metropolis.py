"""The Metropolis rule, and what the gradient-free kernels in coordinates share."""

from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import PyTree, default_float, pytree, select
from jaxmc.kernels.base import Kernel, Stats
from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning import Metric, Tuner, chain, metric_tuner
from jaxmc.tuning.metric import identity, require_dimension
from jaxmc.tuning.step_size import steering

S = TypeVar("S")


def accept_or_reject(noise: Noise, state: S, proposal: S, log_ratio: Array) -> tuple[S, Stats]:
    """The proposal with probability `exp(log_ratio)` and otherwise the state, and the stats.

    A NaN ratio is rejected, and counted.
    """
    accepted = -noise.exponential() < log_ratio
    stats = {"acceptance": accepted, "nan_proposal": jnp.isnan(log_ratio)}
    return select(accepted, proposal, state), stats


def acceptance_probability(log_ratio: Array) -> Array:
    return jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))


def dimension_of(target: Target, position: PyTree) -> int:
    """The number of coordinates, also of a start that is still typed as whole numbers."""
    reals = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), default_float()), position)
    return Coordinates(target, reals).dimension


class CoordinateKernel(Kernel):
    """A gradient-free kernel whose state is a `Point`."""

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: Point | None = None,
        log_density: Array | None = None,
    ) -> Point:
        return Coordinates(target, position).enter(position, previous, log_density)


@pytree
class LearnedSteps(CoordinateKernel):
    """Steps of `step_size` in the units of `metric`, which grow while the feedback is positive."""

    step_size: Array | None = None
    metric: Metric | None = None

    def first_step_size(self, dimension: int) -> float:
        raise NotImplementedError

    def steps(self, space: Coordinates) -> tuple[Array, Metric]:
        size = self.first_step_size(space.dimension) if self.step_size is None else self.step_size
        metric = self.metric or identity(space.dimension)
        require_dimension(metric, space.dimension, space.target.label)
        return jnp.asarray(size, float), metric

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        def fill(kernel: LearnedSteps, states: Point) -> tuple[LearnedSteps, None]:
            step_size, metric = kernel.steps(Coordinates(target, position))
            return replace(kernel, step_size=step_size, metric=metric), None

        return chain(Tuner(fill), metric_tuner(), steering("step_size", lambda seen: seen.feedback))
