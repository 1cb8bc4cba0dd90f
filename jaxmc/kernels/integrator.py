"""The leapfrog integrator."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.tuning.metric import Metric


def leapfrog(
    space: Coordinates,
    metric: Metric,
    start: Point,
    momentum: Array,
    step_size: Array,
    num_steps: Array | int,
    adjust: Callable[[Array], Array] = lambda momentum: momentum,
) -> tuple[Point, Array]:
    """The point and momentum after `num_steps` of Hamiltonian dynamics.

    `start` needs a gradient. The momentum is in the metric's whitened units, so its kinetic
    energy is half its squared length. `adjust` may change it before each drift.
    """

    def kick(momentum: Array, gradient: Array, duration: Array) -> Array:
        # Any function of position makes a valid force. Zero lets a chain coast through NaN.
        return momentum + duration * metric.pull(jnp.where(jnp.isnan(gradient), 0, gradient))

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        coordinates, momentum, gradient = carry
        # The closing half kick of one step and the opening one of the next are a single kick.
        momentum = adjust(kick(momentum, gradient, jnp.where(index == 0, 0.5, 1) * step_size))
        coordinates = coordinates + step_size * metric.color(momentum)
        return coordinates, momentum, space.gradient(coordinates)

    carry = (start.coordinates, momentum, start.gradient)
    coordinates, momentum, gradient = lax.fori_loop(0, num_steps, step, carry)
    end = replace(space.point(coordinates), gradient=gradient)
    return end, kick(momentum, gradient, step_size / 2)
