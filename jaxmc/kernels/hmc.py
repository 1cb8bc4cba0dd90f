"""Hamiltonian Monte Carlo and MALA, tuned across chains."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.arguments import require_count, require_positive
from jaxmc.core.pytrees import AnyArray, PyTree, leaf_names, pytree, select, static
from jaxmc.kernels.base import Info, Kernel, Spec
from jaxmc.kernels.integrator import leapfrog, refreshing
from jaxmc.kernels.metropolis import acceptance_probability, dimension_of
from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning import metric as metrics
from jaxmc.tuning import metric_tuner
from jaxmc.tuning.search import NoSearch, Search
from jaxmc.tuning.trajectory import (
    QUARTER_PERIOD,
    Trajectory,
    leapfrog_step_tuner,
    trajectory_length_tuner,
)
from jaxmc.tuning.tuner import Tuner, chain

# The energy error beyond which a trajectory has diverged, as in Stan.
_DIVERGENT_ENERGY = 1000.0
# Where steps fit the posterior, runs of poor trajectories are at most four or five long. At the
# mouth of a funnel whose neck is missed they are ten to seventy, even with no divergence.
_POOR_ACCEPTANCE, _STUCK_AFTER = 0.25, 10
# They count only where the density is above its average over this many steps. A neck is dense and
# may hide much mass; a curved tail also holds chains up, but has little.
_USUAL_STEPS = 64
# One learned step in this many is shrunk by a random factor, which frees a chain from a sharp
# corner where the shared step size always fails.
_SHRINK_ONE_IN = 16
# A few trajectories take finer steps for as long, which carries chains into and out of tails that
# are too sharply curved for the tuned step. There they would be stuck for hundreds of draws.
_REFINED_SHARE, _REFINEMENT = 1 / 16, 2
# Above this a metric needs more points to learn from.
_LOW_DIMENSION = 50


def hmc(
    step_size: float | None = None,
    trajectory_length: float | None = None,
    inverse_mass_matrix: Any = None,
    *,
    metric: str | None = None,
    target_acceptance: float = 0.8,
    max_steps: int = 1000,
) -> Kernel:
    """Hamiltonian Monte Carlo in which all chains take the same, jittered, number of steps.

    Whatever is left as None is learned during warm-up and then frozen.

    Args:
        step_size: The longest leapfrog step, in the units of the metric. A learned one is
            shortened for about one trajectory in 8, which reaches sharply curved tails.
        trajectory_length: The mean duration of a trajectory, in the same units. Each one lasts
            between half and one and a half times as long.
        inverse_mass_matrix: Fixes the metric: variances, or a covariance matrix, of the
            unconstrained coordinates.
        metric: Which kind of metric to learn: "diagonal", "dense" or "low_rank". By default it is
            dense up to 160 dimensions, and diagonal plus low rank above that.
        target_acceptance: The acceptance rate to tune for. Divergences raise it by themselves.
        max_steps: The most leapfrog steps in a trajectory.
    """
    require_positive("step_size", step_size)
    require_positive("trajectory_length", trajectory_length)
    if metric not in (None, *metrics.KINDS):
        raise ValueError(
            f"metric must be one of {metrics.KINDS}, not {metric!r}. To fix it, pass "
            "inverse_mass_matrix= instead."
        )
    if not 0 < target_acceptance < 1:
        raise ValueError(f"target_acceptance must be between 0 and 1, not {target_acceptance}.")
    fixed = None if inverse_mass_matrix is None else metrics.from_covariance(inverse_mass_matrix)
    settings = {"step_size": step_size, "trajectory_length": trajectory_length, "metric": fixed}
    return Hmc(
        step_size,
        trajectory_length,
        fixed,
        learns=tuple(name for name, value in settings.items() if value is None),
        metric_kind=metric,
        target_acceptance=float(target_acceptance),
        max_steps=require_count("max_steps", max_steps, 1),
    )


def mala(
    step_size: float | None = None, inverse_mass_matrix: Any = None, *, metric: str | None = None
) -> Kernel:
    """The Metropolis-adjusted Langevin algorithm: HMC with a single leapfrog step.

    It proposes `x + step_size**2 / 2 * gradient + step_size * noise` in the units of the metric.
    The arguments are those of `hmc`.
    """
    return hmc(
        step_size, 1.0, inverse_mass_matrix, metric=metric, target_acceptance=0.6, max_steps=1
    )


@pytree
class HmcState(Point):
    """`pace` scales this chain's steps while it searches for the posterior. `misses` counts the
    poor trajectories that it has just had in a row, and `usual` is its mean potential before."""

    pace: Array
    misses: Array
    usual: Array


@pytree(stored_as="hmc")
class Hmc(Kernel):
    """`learns` names the fields that the user left to be tuned."""

    step_size: Any
    trajectory_length: Any
    metric: metrics.Metric | None
    learns: tuple[str, ...] = static(default=())
    metric_kind: str | None = static(default=None)
    target_acceptance: float = static(default=0.8)
    max_steps: int = static(default=1000)

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: HmcState | None = None,
        log_density: Array | None = None,
    ) -> HmcState:
        # The search needs no exact first step, and a gradient here would be compiled just for it.
        skips = previous is None and target.progress is not None and bool(self.learns)
        space = Coordinates(target, position)
        point = space.enter(position, previous, log_density, with_gradient=not skips)
        point = replace(point, gradient=jnp.zeros_like(point.coordinates)) if skips else point
        if previous is None:
            usual = jnp.asarray(-point.log_density - point.log_jacobian, float)
            return HmcState(**vars(point), pace=jnp.ones(()), misses=jnp.zeros(()), usual=usual)
        return replace(previous, **vars(point))

    def _move_stale(
        self, noise: Noise, target: Target, state: HmcState, is_stale: AnyArray
    ) -> tuple[HmcState, Info]:
        def enter() -> HmcState:
            coordinates = Coordinates(target, state.position).unconstrain(state.position, state)
            return replace(state, coordinates=coordinates)

        return self.move(noise, target, lax.cond(is_stale, enter, lambda: state), is_stale)

    def move(
        self, noise: Noise, target: Target, state: HmcState, is_stale: AnyArray | None = None
    ) -> tuple[HmcState, Info]:
        space = Coordinates(target, state.position)
        self = self._filled(space)
        assert self.metric is not None
        search = NoSearch(state.pace)
        if self.learns and target.progress is not None:
            search = Search(state.pace, state, self.metric, self.step_size, target.progress)
        accept_draw, shrink_draw = noise.uniform((2,))
        step_size, num_steps = self._steps(noise.shared(), shrink_draw, search)

        momentum = noise.normal((space.dimension,))
        integrate = partial(leapfrog, space, self.metric, momentum=momentum, adjust=search.capped)
        start, end, end_momentum = refreshing(integrate, state, step_size, num_steps, is_stale)
        state = replace(state, **vars(start))
        kinetic, end_kinetic = (0.5 * (p**2).sum() for p in (momentum, end_momentum))
        gain = end.log_ratio(state)
        log_ratio, pace = search.judge(gain, gain - (end_kinetic - kinetic))
        accepted = jnp.log(accept_draw) < log_ratio
        moved = select(accepted, replace(state, **vars(end)), state)

        # Leaving the support at an ordinary speed is no failure of the integrator.
        hit_wall = ~(end.log_density > -jnp.inf) & (end_kinetic - kinetic < _DIVERGENT_ENERGY)
        acceptance = acceptance_probability(log_ratio)
        misses = jnp.where(acceptance < _POOR_ACCEPTANCE, state.misses + ~hit_wall, 0)
        potential = -moved.log_density - moved.log_jacobian
        memory = jnp.where(search.is_frozen, _USUAL_STEPS, _USUAL_STEPS // 16)
        usual = state.usual + (misses == 0) * (potential - state.usual) / memory
        usual = jnp.where(jnp.isfinite(usual), usual, potential)
        stats = {
            "acceptance": acceptance,
            "nan_proposal": hit_wall & jnp.isnan(end.log_density),
            "diverging": ~(log_ratio > -_DIVERGENT_ENERGY) & ~hit_wall,
            "stuck": (misses >= _STUCK_AFTER) & (potential < usual) & (self.max_steps > 1),
            "energy": jnp.where(accepted, end_kinetic, kinetic) + potential,
            "num_gradients": jnp.int32(num_steps),
        }
        ends = (state.coordinates, end.coordinates, end_momentum)
        trajectory = Trajectory(*ends, step_size * num_steps, hit_wall, state.pace)
        return replace(moved, pace=pace, misses=misses, usual=usual), Info(stats, trajectory)

    def _steps(self, shared: Noise, shrink_draw: Array, search: NoSearch) -> tuple[Array, Any]:
        """This chain's step size, and the number of steps that all chains take."""
        step_size, is_learned = self.step_size, "step_size" in self.learns
        num_steps: Array | int = 1
        if self.max_steps > 1:
            jitter, refine_draw = shared.uniform((2,))
            duration = self.trajectory_length * (0.5 + jitter)
            if is_learned:
                is_refined = search.is_frozen & (refine_draw < _REFINED_SHARE)
                step_size = step_size / jnp.where(is_refined, _REFINEMENT, 1)
            count = jnp.clip(jnp.ceil(duration / step_size), 1, search.most_steps(self.max_steps))
            step_size, num_steps = jnp.minimum(duration / count, step_size), count.astype(np.int32)
        if is_learned:
            step_size = step_size * jnp.minimum(_SHRINK_ONE_IN * shrink_draw, 1) ** 2
        return search.scaled(step_size), num_steps

    def _filled(self, space: Coordinates) -> Self:
        metric = self.metric or metrics.identity(space.dimension, self.metric_kind)
        metrics.require_dimension(metric, space.dimension, space.target.label)
        size = space.dimension**-0.25 if self.step_size is None else self.step_size
        length = QUARTER_PERIOD if self.trajectory_length is None else self.trajectory_length
        size, length, metric = jax.tree.map(lambda x: jnp.asarray(x, float), (size, length, metric))
        return replace(self, step_size=size, trajectory_length=length, metric=metric)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        dimension = dimension_of(target, position)
        lengths = (150 if dimension <= _LOW_DIMENSION else 200), 500
        if self.max_steps == 1:
            lengths = int(200 * dimension**0.3) + 100, int(700 * dimension**0.3)
        names = tuple(leaf_names(position)) * ({"step_size", "metric"} <= set(self.learns))
        least = 8 if dimension <= _LOW_DIMENSION else 16
        return Spec(*lengths, scale_free=names, summed=("num_gradients",), least_chains=least)

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        tuners = [Tuner(lambda kernel, _: (kernel._filled(Coordinates(target, position)), None))]
        if "trajectory_length" in self.learns:
            tuners.append(trajectory_length_tuner("metric" in self.learns))
        elif "metric" in self.learns:
            tuners.append(metric_tuner())
        if "step_size" in self.learns:
            tuners.append(leapfrog_step_tuner(self.target_acceptance, self.learns))
        return chain(*tuners)
