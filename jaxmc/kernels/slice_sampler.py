"""Slice sampling (Neal 2003) along each whitened axis in turn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.pytrees import PyTree, leaf_names, pytree, select
from jaxmc.kernels.base import Info, Kernel, Spec, evaluations
from jaxmc.kernels.metropolis import LearnedSteps
from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.model.target import Target
from jaxmc.noise import Noise

_MOST_WIDTHS = 8
_MOST_SHRINKS = 40
_LEFT, _RIGHT, _SHRINKING, _DONE = range(4)
# Chains wait for the slowest, and stepping out has the longer tail, so the bracket errs wide.
_SHRINKS_PER_STEP_OUT = 4.0


def slice_sampler() -> Kernel:
    """Gradient-free slice sampling. Its directions and bracket width are learned.

    A step costs at most 47 evaluations of the density per dimension, and about five on average.
    """
    return SliceSampler()


class _Search(NamedTuple):
    point: Point
    phase: Array
    ends: tuple[Array, Array]
    budgets: tuple[Array, Array]
    steps_out: Array
    shrinks: Array
    moved: Array
    saw_nan: Array


@pytree(stored_as="slice_sampler")
class SliceSampler(LearnedSteps):
    def first_step_size(self, dimension: int) -> float:
        return 4.0

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        space = Coordinates(target, state.position)
        width, metric = self.steps(space)

        def along_axis(point: Point, axis: Array) -> tuple[Point, tuple[Array, ...]]:
            direction = width * metric.color(jax.nn.one_hot(axis, space.dimension, dtype=float))
            trials, found = _slice(noise.at(axis), space, point, direction)
            return found.point, (trials, found.steps_out, found.shrinks, found.moved, found.saw_nan)

        state, counts = lax.scan(along_axis, state, jnp.arange(space.dimension))
        trials, steps_out, shrinks, moved, saw_nan = counts
        surplus = jnp.tanh((_SHRINKS_PER_STEP_OUT * steps_out - shrinks).mean(dtype=float) / 8)
        stats = {"acceptance": moved.any(), "nan_proposal": saw_nan.all() & ~moved.any()}
        return state, Info(stats | evaluations(trials.sum()), surplus)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return Spec(num_warmup=200, num_draws=500, scale_free=tuple(leaf_names(position)))


def _slice(
    noise: Noise, space: Coordinates, start: Point, direction: Array
) -> tuple[Array, _Search]:
    """Step out, then shrink, and count the trials. One loop does both, so that each chain goes at
    its own pace."""
    depth = noise.exponential()
    offset, split = noise.uniform((2,))
    left_budget = jnp.floor(_MOST_WIDTHS * split).astype(jnp.int32)

    def probe(carry: tuple[Array, _Search]) -> tuple[Array, _Search]:
        index, search = carry
        (low, high), (left, right) = search.ends, search.budgets
        phase = search.phase + ((search.phase == _LEFT) & (left == 0))
        phase = phase + ((phase == _RIGHT) & (right == 0))
        on_left, on_right, shrinking = (phase == stage for stage in (_LEFT, _RIGHT, _SHRINKING))
        between = low + (high - low) * noise.at(index).uniform()
        where = jnp.where(on_left, low, jnp.where(on_right, high, between))
        trial = space.point(start.coordinates + where * direction)
        inside = trial.log_ratio(start) > -depth

        grows_left, grows_right = on_left & inside, on_right & inside
        found, missed = shrinking & inside, shrinking & ~inside
        low = jnp.where(missed & (where < 0), where, low - grows_left)
        high = jnp.where(missed & (where >= 0), where, high + grows_right)
        # Giving up keeps the start, which is as valid as any rejection.
        ends_phase = jnp.where(shrinking, inside | (search.shrinks + 1 >= _MOST_SHRINKS), ~inside)
        return index + 1, _Search(
            point=select(found, trial, search.point),
            phase=phase + ends_phase,
            ends=(low, high),
            budgets=(left - grows_left, right - grows_right),
            steps_out=search.steps_out + (grows_left | grows_right),
            shrinks=search.shrinks + missed,
            moved=search.moved | found,
            saw_nan=search.saw_nan | jnp.isnan(trial.log_density),
        )

    zero, false = jnp.int32(0), jnp.bool_(False)
    budgets = (left_budget, _MOST_WIDTHS - 1 - left_budget)
    search = _Search(start, zero, (-offset, 1 - offset), budgets, zero, zero, false, false)
    return lax.while_loop(lambda carry: carry[1].phase < _DONE, probe, (zero, search))
