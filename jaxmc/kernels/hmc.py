"""Hamiltonian Monte Carlo and MALA, tuned across chains."""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import PyTree, pytree, static
from jaxmc.kernels.base import Info, Kernel, Plan, require_count, require_positive
from jaxmc.kernels.hamiltonian import GradientPoint, evaluate, fly
from jaxmc.model.coordinates import Chart
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning import metric as metrics
from jaxmc.tuning.clock import SEARCH_ENDS, Clock
from jaxmc.tuning.history import History, explained_by
from jaxmc.tuning.shape import Cloud, learn_shape
from jaxmc.tuning.step_size import rejection_surplus, steer, tighten
from jaxmc.tuning.trajectory import Flight, LengthTuning, find_widest

# The limit on a trajectory's steps starts here, and doubles this often in a round of warm-up.
_FIRST_STEP_LIMIT, _DOUBLINGS = 4, 14
_NEAR_MISS = 1e-5
# A few trajectories take finer steps for as long, which carries chains into and out of tails that
# are too sharply curved for the tuned step. There they would be stuck for hundreds of draws.
_REFINED_SHARE, _REFINEMENT = 1 / 16, 2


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
        step_size: The longest leapfrog step, in the units of the metric. A learned one is halved
            for one trajectory in 16, which reaches sharply curved tails.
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
class Hmc(Kernel):
    """`progress` is the share of its round of warm-up that is done, and None outside warm-up."""

    uses_coordinates = True

    step_size: Any
    trajectory_length: Any
    metric: metrics.Metric | None
    progress: Any = None
    learns: tuple[str, ...] = static(default=())
    metric_kind: str | None = static(default=None)
    target_acceptance: float = static(default=0.8)
    max_steps: int = static(default=1000)

    def _filled(self, chart: Chart) -> Self:
        metric = self.metric or metrics.identity(chart.dimension, self.metric_kind)
        metrics.require_dimension(metric, chart.dimension, chart.target.label)
        size = chart.dimension**-0.25 if self.step_size is None else self.step_size
        length = 1.6 if self.trajectory_length is None else self.trajectory_length
        size, length, metric = jax.tree.map(lambda x: jnp.asarray(x, float), (size, length, metric))
        return replace(self, step_size=size, trajectory_length=length, metric=metric)

    def enter(
        self, target: Target, position: PyTree, previous: Any = None, log_density: Any = None
    ) -> GradientPoint:
        chart = Chart(target, position)
        coordinates = chart.coordinates(position)
        pace = jnp.ones(()) if previous is None else previous.pace
        if previous is None and self.progress is not None and log_density is not None:
            # Searching needs no exact first step, and a gradient here would be compiled for it.
            log_jacobian, force = chart.position(coordinates)[1], jnp.zeros_like(coordinates)
            return GradientPoint(position, log_density, log_jacobian, coordinates, force, pace)
        return replace(evaluate(chart, coordinates, pace), position=position)

    def move(self, noise: Noise, target: Target, state: GradientPoint) -> tuple[Any, Info]:
        kernel = self._filled(Chart(target, state.position))
        assert kernel.metric is not None
        searching = self.progress is not None and self.progress < SEARCH_ENDS
        schedule = kernel._schedule(noise.shared())
        moved, stats, flight = fly(noise, target, state, kernel.metric, *schedule, searching)
        feedback = (moved.cloud(target, moved.gradient), flight, state.pace)
        return moved, Info(stats, feedback)

    def _schedule(self, noise: Noise) -> tuple[Array, Any]:
        """This iteration's step size and number of steps."""
        if self.max_steps == 1:
            return self.step_size, 1
        jitter, refine_draw = noise.uniform((2,))
        duration, step_size = self.trajectory_length * (0.5 + jitter), self.step_size
        most: Any = self.max_steps
        if self.progress is not None:
            # Early trajectories stay short, since each will soon be tuned differently.
            doublings = _DOUBLINGS * jnp.maximum(self.progress - SEARCH_ENDS / 2, 0)
            most = jnp.minimum(jnp.floor(_FIRST_STEP_LIMIT * 2**doublings), most)
        elif "step_size" in self.learns:
            step_size = jnp.where(refine_draw < _REFINED_SHARE, step_size / _REFINEMENT, step_size)
        num_steps = jnp.clip(jnp.ceil(duration / step_size), 1, most)
        return jnp.minimum(duration / num_steps, step_size), num_steps.astype(jnp.int32)

    def prepare(self, target: Target, position: PyTree, num_chains: int) -> tuple[Self, Any]:
        chart = Chart(target, position)
        kernel = self._filled(chart)
        assert kernel.metric is not None
        history = History.empty(kernel.metric, chart.dimension, num_chains, gradients=True)
        tuning = (history, LengthTuning.start(chart.dimension), jnp.zeros(()))
        return kernel, tuning if self.learns else None

    def warming(self, clock: Clock) -> Self:
        progress = jnp.broadcast_to(clock.fraction, jnp.shape(self.step_size))
        return replace(self, progress=progress) if self.learns else self

    def tune(
        self,
        tuning: tuple[History, LengthTuning, Array],
        feedback: tuple[Cloud, Flight, Array],
        clock: Clock,
    ) -> tuple[Self, Any]:
        assert self.metric is not None
        (history, lengths, strictness), (cloud, flights, pace) = tuning, feedback
        explained = explained_by(cloud.context, cloud.coordinates)
        lengths = lengths.update(flights, explained, clock)
        is_fixed = "metric" not in self.learns
        metric, history, widest = learn_shape(
            self.metric, history, cloud, explained, clock, is_fixed, lengths.widest, find_widest
        )
        lengths = replace(lengths, widest=widest)
        learns_length = "trajectory_length" in self.learns
        length = lengths.length(clock) if learns_length else self.trajectory_length

        # Near misses are commoner than divergences, so a short warm-up sees enough of them.
        failed = (flights.acceptance < _NEAR_MISS) & ~flights.hit_wall
        strictness = tighten(strictness, failed, clock)
        # A wall is avoided by a shorter trajectory where that is learned, not by a smaller step.
        weights = ~flights.hit_wall | (not learns_length)
        acceptance = flights.acceptance * jnp.minimum(pace, 1) ** 0.1
        goal = (1 - self.target_acceptance) * jnp.where(clock.searching, 1.5, jnp.exp(-strictness))
        surplus = rejection_surplus(1 - acceptance, weights, goal)
        step_size = steer(self.step_size, surplus, clock, pace.size)
        # While chains set their own pace, a learned metric says roughly what the size must be.
        step_size = jnp.maximum(step_size, 0.02 * (clock.searching & (not is_fixed)))
        # Beyond the longest trajectory the step size has no effect, so nothing would stop it.
        step_size = jnp.minimum(step_size, 1.5 * length if self.max_steps > 1 else jnp.inf)

        learned: dict[str, Any] = {
            "step_size": step_size,
            "trajectory_length": length,
            "metric": metric,
        }
        kernel = replace(self, **{name: learned[name] for name in self.learns})
        return kernel, (history, lengths, strictness)

    def plan(self, target: Target, position: PyTree, num_chains: int | None) -> Plan:
        dimension = Chart(target, position).dimension
        if self.max_steps == 1:
            return Plan(int(200 * dimension**0.3) + 100, int(700 * dimension**0.3))
        return Plan(num_warmup=150 if dimension <= 50 else 200, num_draws=500)
