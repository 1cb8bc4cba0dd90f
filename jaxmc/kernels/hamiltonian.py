"""Leapfrog trajectories with a Metropolis correction, shared by HMC and MALA."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.pytrees import pytree, select
from jaxmc.kernels.metropolis import Point, acceptance_probability
from jaxmc.model.coordinates import Chart
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.metric import Metric
from jaxmc.tuning.trajectory import Flight

_DIVERGENT_ENERGY = 1000.0
# One step in this many is shrunk by a random factor, which frees a chain from a sharp corner
# where the shared step size always fails.
_SHRINK_ONE_IN = 16


@pytree
class GradientPoint(Point):
    """`pace` scales this chain's steps while it searches for the posterior."""

    gradient: Array
    pace: Array


def evaluate(chart: Chart, coordinates: Array, pace: Array) -> GradientPoint:
    try:
        (_, parts), gradient = jax.value_and_grad(chart.evaluate, has_aux=True)(coordinates)
    except (ValueError, NotImplementedError, TypeError) as error:
        jax.eval_shape(chart.evaluate, coordinates)  # A fault of the density itself is its own.
        raise ValueError(
            f"JAX cannot differentiate log_density with respect to {chart.target.label}. Use a "
            "gradient-free kernel: kernel=jaxmc.random_walk(), jaxmc.slice_sampler() or "
            f"jaxmc.ensemble(). JAX said: {error}"
        ) from error
    # Any function of position makes a valid force. Zero lets a chain coast through a NaN region.
    force, (position, log_density, log_jacobian) = (
        jnp.where(jnp.isnan(gradient), 0, gradient),
        parts,
    )
    return GradientPoint(position, log_density, log_jacobian, coordinates, force, pace)


def fly(
    noise: Noise,
    target: Target,
    state: GradientPoint,
    metric: Metric,
    step_size: Array,
    num_steps: Any,
    searching: Any,
) -> tuple[GradientPoint, dict[str, Array], Flight]:
    """Follow one trajectory from fresh momentum, then accept or reject its end.

    Far from the posterior, exact dynamics turn the height lost into speed, and overshoot by as
    much. So while `searching` each chain scales its own steps, and on a steep slope its momentum
    is capped and any large climb accepted: gradient ascent far out, and ordinary HMC close in.
    """
    chart = Chart(target, state.position)
    momentum = noise.normal((chart.dimension,))
    accept_draw, shrink_draw = noise.uniform((2,))
    step_size = step_size * jnp.minimum(_SHRINK_ONE_IN * shrink_draw, 1) ** 2
    step_size = step_size * jnp.where(searching, state.pace, 1)
    top_speed = 2 * chart.dimension**0.5 + 4
    # A chain that is at rest in one mode must not be drawn into a higher one.
    slope = jnp.linalg.norm(metric.pull(state.gradient))
    is_far = (state.pace > 1) | ~((slope > 0) & (slope < top_speed))

    def capped(momentum: Array) -> Array:
        largest = jnp.maximum(abs(momentum).max(), 1)  # Dividing first avoids overflow.
        speed = jnp.linalg.norm(momentum / largest)
        return (
            momentum / largest * jnp.minimum(jnp.where(is_far, top_speed / speed, jnp.inf), largest)
        )

    def leapfrog(index: Any, carry: tuple[GradientPoint, Array]) -> tuple[GradientPoint, Array]:
        point, momentum = carry
        # The closing half kick of one step and the opening one of the next are a single kick.
        kick = jnp.where(index == 0, 0.5, 1) * step_size
        momentum = momentum + kick * metric.pull(point.gradient)
        if searching is not False:
            momentum = lax.cond(searching, capped, lambda momentum: momentum, momentum)
        coordinates = point.coordinates + step_size * metric.color(momentum)
        return evaluate(chart, coordinates, point.pace), momentum

    end, end_momentum = lax.fori_loop(0, num_steps, leapfrog, (state, momentum))
    end_momentum = end_momentum + 0.5 * step_size * metric.pull(end.gradient)
    kinetic, end_kinetic = (0.5 * (p**2).sum() for p in (momentum, end_momentum))
    gain = end.log_ratio(state)
    log_ratio, pace = gain - (end_kinetic - kinetic), state.pace
    if searching is not False:
        searched = _search(state, is_far & (gain > top_speed**2 / 4), log_ratio)
        log_ratio, pace = select(searching, searched, (log_ratio, jnp.ones_like(pace)))

    accepted, acceptance = jnp.log(accept_draw) < log_ratio, acceptance_probability(log_ratio)
    # Leaving the support at an ordinary speed is no failure of the integrator.
    hit_wall = ~(end.log_density > -jnp.inf) & (end_kinetic - kinetic < _DIVERGENT_ENERGY)
    moved = replace(select(accepted, end, state), pace=pace)
    potential = -moved.log_density - moved.log_jacobian
    stats = {
        "acceptance": acceptance,
        "nan_proposal": hit_wall & jnp.isnan(end.log_density),
        "diverging": ~(log_ratio > -_DIVERGENT_ENERGY) & ~hit_wall,
        "energy": jnp.where(accepted, end_kinetic, kinetic) + potential,
        "num_gradients": jnp.int32(num_steps),
    }
    ends = (state.coordinates, end.coordinates, end_momentum)
    return moved, stats, Flight(*ends, step_size * num_steps, acceptance, hit_wall)


def _search(state: GradientPoint, climbed: Array, log_ratio: Array) -> tuple[Array, Array]:
    """The log ratio to accept by while searching, and the chain's next pace."""
    # Far out, rounding alone would reject moves, and shrink the pace until nothing changes.
    rounding = 4 * jnp.finfo(log_ratio.dtype).eps * abs(state.log_density)
    log_ratio = jnp.where(climbed, 0, log_ratio + rounding)
    pace = jnp.where(log_ratio > -2, jnp.minimum(2 * state.pace, 1), state.pace / 4)
    return log_ratio, jnp.clip(jnp.where(climbed, 2.5 * state.pace, pace), 1e-15, 1e15)
