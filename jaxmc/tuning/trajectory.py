"""Learn how long a Hamiltonian trajectory should be, and how long its steps.

The length starts at a quarter period of the widest whitened direction, which is best for a
Gaussian. RMSprop then lengthens it as far as the SNAPER criterion (Sountsov and Hoffman 2021)
rewards: the squared change in that direction's squared coordinate, for its cost.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import PyTree, pytree, select
from jaxmc.tuning.fit import Sample, halves
from jaxmc.tuning.history import History, learn_metric
from jaxmc.tuning.metric import Metric
from jaxmc.tuning.step_size import steer
from jaxmc.tuning.tuner import Clock, Memory, Observation, Tuned, Tuner, mean

QUARTER_PERIOD = 1.6
_MOST_LOG_EXTENSION = 1.5
_LEARNING_RATE, _DECAY = 0.05, 0.95
# The share of trajectories that may end outside the support before they are shortened.
_WALL_ALLOWANCE = 0.4
# An acceptance this low is nearly a divergence, and common enough for a short warm-up to see.
_NEAR_MISS = 1e-5
# Near misses divide the rejection goal by up to exp(this).
_MOST_STRICTNESS = 2.0
# While chains set their own pace, a learned metric says that the step size is at least this.
_LEAST_SEARCH_STEP = 0.02


@pytree
class Trajectory:
    """What one trajectory tells the tuners. The momentum is the final one, in whitened units."""

    start: Array
    end: Array
    momentum: Array
    duration: Array
    hit_wall: Array
    pace: Array


def trajectory_length_tuner(learns_metric: bool) -> Tuner:
    """Learn `trajectory_length`, and `metric` if asked, from one history of the chains."""

    def init(kernel: Tuned, states: PyTree) -> tuple[Tuned, Memory]:
        return kernel, (History.empty(kernel.metric, states), Length.start(len(states.coordinates)))

    def update(kernel: Tuned, memory: Memory, seen: Observation) -> tuple[Tuned, Memory]:
        history, length = memory[0], memory[1].update(seen)
        metric, history, widest = learn_metric(
            kernel.metric, history, seen, not learns_metric, length.widest, find_widest
        )
        length = replace(length, widest=widest)
        kernel = replace(kernel, metric=metric, trajectory_length=length.value(seen.clock))
        return kernel, (history, length)

    return Tuner(init, update)


def leapfrog_step_tuner(target_acceptance: float, learns: tuple[str, ...]) -> Tuner:
    """Learn `step_size`, aiming for a higher acceptance while trajectories nearly diverge."""

    def update(kernel: Tuned, strictness: Array, seen: Observation) -> tuple[Tuned, Memory]:
        trajectories, acceptance, clock = seen.feedback, seen.stats["acceptance"], seen.clock
        # A wall is avoided by a shorter trajectory where that is learned, not by a smaller step.
        counted = ~trajectories.hit_wall | ("trajectory_length" not in learns)
        rejections = 1 - acceptance * jnp.minimum(trajectories.pace, 1) ** 0.1
        is_near_miss = (acceptance < _NEAR_MISS) & ~trajectories.hit_wall
        near_misses, rejected, share = mean(
            jnp.stack([is_near_miss, counted * rejections, counted])
        )
        strictness = strictness + jnp.minimum(25 * near_misses, 0.4) - 0.03
        strictness = jnp.clip(strictness * (clock.fraction > 0.5), 0, _MOST_STRICTNESS)
        goal = (1 - target_acceptance) * jnp.where(clock.searching, 1.5, jnp.exp(-strictness))
        surplus = _rejection_surplus(rejected / share, goal)
        size = steer(kernel.step_size, surplus, clock, acceptance.size)
        size = jnp.maximum(size, _LEAST_SEARCH_STEP * (clock.searching & ("metric" in learns)))
        if kernel.max_steps > 1:
            # Beyond the longest trajectory the step size has no effect, so nothing would stop it.
            size = jnp.minimum(size, 1.5 * kernel.trajectory_length)
        return replace(kernel, step_size=size), strictness.astype(size.dtype)

    return Tuner(lambda kernel, states: (kernel, jnp.zeros(())), update)


def _rejection_surplus(rate: Array, goal: Array) -> Array:
    # An integrator's rejection rate grows as the square of its step. So a rate far below the goal
    # says how much larger the step could be, and most of that way is taken at once.
    leap = jnp.clip(0.5 * jnp.log(goal / (10 * rate)), 0, 1)
    return 0.2 * jnp.maximum(1 - rate / goal, -3) + leap


@pytree
class Widest:
    """The widest direction that is left after whitening."""

    white: Array
    covector: Array
    centre: Array
    width: Array


def find_widest(metric: Metric, sample: Sample) -> Widest:
    choose, measure = halves(jax.vmap(metric.whiten, 1, 1)(sample.positions))
    variances = mean(choose**2)
    axis = (variances == variances.max()).astype(choose.dtype)

    def power_step(_: int, vector: Array) -> Array:
        vector = choose @ (vector @ choose)
        return vector / jnp.linalg.norm(vector)

    # In many dimensions the power method drifts into noise, so its start competes with it.
    candidates = jnp.stack([axis / axis.sum() ** 0.5, jax.lax.fori_loop(0, 8, power_step, axis)])
    widths = jnp.nan_to_num(jnp.sqrt(mean((candidates @ measure) ** 2) * measure.shape[1]))
    white = jnp.where(widths[0] >= widths[1], candidates[0], candidates[1])
    (covector,) = jax.vjp(metric.whiten, white)[1](white)
    return Widest(white, covector, sample.centre, widths.max())


@pytree
class Length:
    """The widest direction, the learned factors on its quarter period, and RMSprop's sums."""

    widest: Widest
    log_extension: Array
    log_caution: Array
    squares: Array
    weight: Array

    @staticmethod
    def start(dimension: int) -> "Length":
        zero, zeros = jnp.zeros(()), jnp.zeros(dimension)
        return Length(Widest(zeros, zeros, zeros, jnp.ones(())), zero, zero, zero, zero)

    def value(self, clock: Clock) -> Array:
        # While chains search, their spread says little about the posterior's.
        width = jnp.clip(self.widest.width, 0.8, jnp.where(clock.searching, 1.5, jnp.inf))
        return QUARTER_PERIOD * width * jnp.exp(self.log_extension + self.log_caution)

    def update(self, seen: Observation) -> "Length":
        widest, paths, clock = self.widest, seen.feedback, seen.clock
        centre = widest.centre[:, None] + seen.explained
        before, after = (_along(widest.covector, x - centre) for x in (paths.start, paths.end))
        change = after**2 - before**2
        # The derivative of change ** 2 / sqrt(duration) with respect to log duration.
        slopes = 4 * paths.duration * change * after * _along(widest.white, paths.momentum)
        slopes = (slopes - change**2 / 2) / widest.width**4
        slopes = seen.stats["acceptance"] * jnp.clip(jnp.nan_to_num(slopes), -100, 100)
        slope, hit_walls = mean(jnp.stack([slopes, paths.hit_wall]))
        squares, weight = _DECAY * self.squares + slope**2, _DECAY * self.weight + 1
        rate = _LEARNING_RATE * jnp.minimum(4 * (1.05 - clock.fraction), 1)
        extension = self.log_extension + rate * slope / (jnp.sqrt(squares / weight) + 1e-8)
        extension = jnp.clip(extension, 0, _MOST_LOG_EXTENSION).astype(slope.dtype)
        learned = (extension, squares, weight)
        kept = select(clock.searching, (self.log_extension, self.squares, self.weight), learned)
        gain = jnp.where(clock.searching, 1.0, 0.2)
        caution = self.log_caution + gain * (_WALL_ALLOWANCE - hit_walls)
        return Length(widest, kept[0], jnp.clip(caution, -30, 0).astype(slope.dtype), *kept[1:])


def _along(vector: Array, columns: Array) -> Array:
    # Unlike a matrix product, this fuses with what comes before and after it.
    return (vector[:, None] * columns).sum(0)
