"""Learn how long a Hamiltonian trajectory should be.

The length starts at a quarter period of the widest whitened direction, which is best for a
Gaussian. Adam then lengthens it as far as the SNAPER criterion (Sountsov and Hoffman 2021)
rewards: the squared change in that direction's squared coordinate, for its cost.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxmc.core.pytrees import pytree, select
from jaxmc.tuning.clock import Clock
from jaxmc.tuning.fit import halves
from jaxmc.tuning.history import Sample
from jaxmc.tuning.metric import Metric

_QUARTER_PERIOD = 1.6
_MOST_LOG_EXTENSION = 1.5
# The share of trajectories that may end outside the support before they are shortened.
_WALL_ALLOWANCE = 0.4
_OPTIMISER = optax.adam(0.05, b1=0.0, b2=0.95)


@pytree
class Flight:
    """One trajectory. The momentum is the final one, in whitened units."""

    start: Array
    end: Array
    momentum: Array
    duration: Array
    acceptance: Array
    hit_wall: Array


@pytree
class Widest:
    """The widest direction that is left after whitening."""

    white: Array
    covector: Array
    centre: Array
    width: Array


def find_widest(metric: Metric, sample: Sample) -> Widest:
    points = jax.vmap(metric.whiten, 1, 1)(sample.positions)
    choose, measure = halves(points)
    axis = jax.nn.one_hot(jnp.argmax((choose**2).sum(1)), points.shape[0], dtype=points.dtype)

    def power_step(_: int, vector: Array) -> Array:
        vector = choose @ (vector @ choose)
        return vector / jnp.linalg.norm(vector)

    # In many dimensions the power method drifts into noise, so its start competes with it.
    candidates = jnp.stack([axis, jax.lax.fori_loop(0, 8, power_step, axis)])
    widths = jnp.nan_to_num(jnp.linalg.norm(candidates @ measure, axis=1))
    white = candidates[jnp.argmax(widths)]
    (covector,) = jax.vjp(metric.whiten, white)[1](white)
    return Widest(white, covector, sample.centre, widths.max())


@pytree
class LengthTuning:
    widest: Widest
    log_extension: Array
    log_caution: Array
    optimiser: Any

    @staticmethod
    def start(dimension: int) -> "LengthTuning":
        zero, zeros = jnp.zeros(()), jnp.zeros(dimension)
        widest = Widest(zeros, zeros, zeros, jnp.ones(()))
        return LengthTuning(widest, zero, zero, _OPTIMISER.init(zero))

    def length(self, clock: Clock) -> Array:
        # While chains search, their spread says little about the posterior's.
        width = jnp.clip(self.widest.width, 0.8, jnp.where(clock.searching, 1.5, jnp.inf))
        return _QUARTER_PERIOD * width * jnp.exp(self.log_extension + self.log_caution)

    def update(self, flights: Flight, explained: Array, clock: Clock) -> "LengthTuning":
        widest = self.widest
        centre = widest.centre[:, None] + explained
        before, after = (widest.covector @ (x - centre) for x in (flights.start, flights.end))
        change = after**2 - before**2
        # The derivative of change ** 2 / sqrt(duration) with respect to log duration.
        slopes = 4 * flights.duration * change * after * (widest.white @ flights.momentum)
        slopes = (slopes - change**2 / 2) / widest.width**4
        slopes = jnp.clip(jnp.nan_to_num(slopes), -100, 100)
        slope = (flights.acceptance * slopes).mean()
        update, optimiser = _OPTIMISER.update(-slope, self.optimiser)
        extension = self.log_extension + update * jnp.minimum(4 * (1.05 - clock.fraction), 1)
        learned = replace(
            self, log_extension=jnp.clip(extension, 0, _MOST_LOG_EXTENSION), optimiser=optimiser
        )
        gain = jnp.where(clock.searching, 1.0, 0.2)
        caution = self.log_caution + gain * (_WALL_ALLOWANCE - flights.hit_wall.mean())
        tuning = select(clock.searching, self, learned)
        return replace(tuning, log_caution=jnp.clip(caution, -30, 0).astype(extension.dtype))
