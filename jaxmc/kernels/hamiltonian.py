"""Leapfrog trajectories with a Metropolis correction, shared by HMC and MALA."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.chart import Chart
from jaxmc.kernels.metropolis import Point, acceptance_probability
from jaxmc.noise import Noise
from jaxmc.pytrees import PyTree, pytree, select
from jaxmc.target import Target
from jaxmc.tuning.metric import Metric
from jaxmc.tuning.trajectory import Flight

_DIVERGENT_ENERGY = 1000.0
# One step in this many is shrunk by a random factor, which frees a chain from a sharp corner
# where the shared step size always fails.
_SHRINK_ONE_IN = 16


@pytree
class GradientPoint(Point):
    """`caution` scales this chain's steps while it searches for the posterior, and is then 1."""

    gradient: Array
    caution: Array


def _evaluate(chart: Chart, coordinates: Array, caution: Array) -> GradientPoint:
    (_, parts), gradient = jax.value_and_grad(chart.evaluate, has_aux=True)(coordinates)
    # Any function of position makes a valid force. Zero lets a chain coast through a NaN region.
    return GradientPoint(*parts, coordinates, jnp.where(jnp.isnan(gradient), 0, gradient), caution)


def gradient_point(target: Target, position: PyTree, previous: Any) -> GradientPoint:
    chart = Chart(target, position)
    coordinates = chart.coordinates(position)
    caution = jnp.ones(()) if previous is None else previous.caution
    try:
        return replace(_evaluate(chart, coordinates, caution), position=position)
    except (ValueError, NotImplementedError, TypeError) as error:
        jax.eval_shape(chart.evaluate, coordinates)  # A fault of the density itself is its own.
        raise ValueError(
            f"JAX cannot differentiate log_density with respect to {target.label}. Use a "
            "gradient-free kernel: kernel=jaxmc.random_walk(), jaxmc.slice_sampler() or "
            f"jaxmc.ensemble(). JAX said: {error}"
        ) from error


def fly(
    noise: Noise,
    target: Target,
    state: GradientPoint,
    metric: Metric,
    step_size: Array,
    num_steps: Any,
    searching: Any,
) -> tuple[GradientPoint, dict[str, Array], Flight]:
    """Follow one trajectory from fresh momentum, then accept or reject its end."""
    chart = Chart(target, state.position)
    momentum = noise.normal((chart.dimension,))
    accept_draw, shrink_draw = noise.uniform((2,))
    step_size = step_size * jnp.minimum(_SHRINK_ONE_IN * shrink_draw, 1) ** 2
    step_size = step_size * jnp.where(searching, state.caution, 1)

    def leapfrog(index: Any, carry: tuple[GradientPoint, Array]) -> tuple[GradientPoint, Array]:
        point, momentum = carry
        # The closing half kick of one step and the opening one of the next are a single kick.
        momentum = momentum + jnp.where(index == 0, 0.5, 1) * step_size * metric.pull(
            point.gradient
        )
        coordinates = point.coordinates + step_size * metric.color(momentum)
        return _evaluate(chart, coordinates, point.caution), momentum

    end, end_momentum = lax.fori_loop(0, num_steps, leapfrog, (state, momentum))
    end_momentum = end_momentum + 0.5 * step_size * metric.pull(end.gradient)
    kinetic, end_kinetic = (0.5 * (p**2).sum() for p in (momentum, end_momentum))
    log_ratio = end.log_ratio(state) - (end_kinetic - kinetic)

    accepted, acceptance = jnp.log(accept_draw) < log_ratio, acceptance_probability(log_ratio)
    # Leaving the support at an ordinary speed is no failure of the integrator.
    hit_wall = ~(end.log_density > -jnp.inf) & (end_kinetic - kinetic < _DIVERGENT_ENERGY)
    caution = jnp.minimum(state.caution * jnp.where(acceptance > 0.1, 2, 0.3), 1)
    caution = jnp.where(searching, jnp.maximum(caution, 1e-15), 1)
    moved = replace(select(accepted, end, state), caution=caution)
    stats = {
        "acceptance": acceptance,
        "nan_proposal": hit_wall & jnp.isnan(end.log_density),
        "diverging": ~(log_ratio > -_DIVERGENT_ENERGY) & ~hit_wall,
        "energy": jnp.where(accepted, end_kinetic, kinetic)
        - moved.log_density
        - moved.log_jacobian,
        "num_gradients": jnp.int32(num_steps),
    }
    duration = step_size * num_steps
    flight = Flight(
        state.coordinates, end.coordinates, end_momentum, duration, acceptance, hit_wall
    )
    return moved, stats, flight
