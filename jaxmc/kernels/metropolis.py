"""The Metropolis rule, and the state of kernels that move in unconstrained coordinates."""

from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import PyTree, pytree, select
from jaxmc.kernels.base import Kernel
from jaxmc.model.coordinates import Chart
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.shape import Cloud

S = TypeVar("S")


def accept_or_reject(
    noise: Noise, state: S, proposal: S, log_ratio: Array
) -> tuple[S, dict[str, Array]]:
    """The next state and its stats. A NaN ratio compares false, so it is rejected."""
    accepted = -noise.exponential() < log_ratio
    stats = {"acceptance": accepted, "nan_proposal": jnp.isnan(log_ratio)}
    return select(accepted, proposal, state), stats


def acceptance_probability(log_ratio: Array) -> Array:
    return jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))


@pytree
class Point:
    """A position with its unconstrained coordinates."""

    position: PyTree
    log_density: Array
    log_jacobian: Array
    coordinates: Array

    @staticmethod
    def at(chart: Chart, coordinates: Array) -> "Point":
        return Point(*chart.evaluate(coordinates)[1], coordinates)

    @staticmethod
    def of(chart: Chart, position: PyTree, log_density: Array) -> "Point":
        coordinates = chart.coordinates(position)
        return Point(position, log_density, chart.position(coordinates)[1], coordinates)

    def log_ratio(self, earlier: "Point") -> Array:
        # Subtracting first keeps a small Jacobian from being lost in a large log density.
        return (self.log_density - earlier.log_density) + (self.log_jacobian - earlier.log_jacobian)

    def cloud(self, target: Target, gradient: Array | None = None) -> Cloud:
        return Cloud(self.coordinates, gradient, self.log_density, target.context())


class CoordinateKernel(Kernel):
    """A gradient-free kernel whose state is a `Point`."""

    uses_coordinates = True

    def enter(
        self, target: Target, position: PyTree, previous: Any = None, log_density: Any = None
    ) -> Point:
        chart = Chart(target, position)
        return Point.of(chart, position, target(position) if log_density is None else log_density)
