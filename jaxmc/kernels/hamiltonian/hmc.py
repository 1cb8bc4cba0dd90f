"""One transition of Hamiltonian Monte Carlo (Neal 2011, section 3.2).

All chains take the same number of leapfrog steps, so that they stay in lock step, and that number
is jittered from one trajectory to the next, as in ChEES-HMC (Hoffman, Radul and Sountsov 2021).
The momentum is kept in the metric's whitened units, where it is a standard normal vector.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.packing import select_packed, together
from jaxmc.core.pytrees import PyTree, instances, leaf_names, optional, pytree, select, static
from jaxmc.kernels.base import Info, Kernel, Spec, evaluations
from jaxmc.kernels.hamiltonian import local_steps as local
from jaxmc.kernels.hamiltonian import sticking
from jaxmc.kernels.hamiltonian.integrator import force_at, harmonic_sizes, leapfrog
from jaxmc.kernels.metropolis import acceptance_probability, dimension_of
from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.model.data import cast
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning import metric as metrics
from jaxmc.tuning.trajectory import QUARTER_PERIOD, Trajectory

#: The energy error beyond which a trajectory has diverged, as in Stan.
DIVERGENT_ENERGY = 1000.0
# A learned step is shrunk by a random factor when a normal number is this small, which is one time
# in 16. That frees a chain from a sharp corner where the shared step size always fails.
_SHRUNK_BELOW = 0.0784
# A few trajectories take finer steps for as long, which carries chains into and out of tails that
# are too sharply curved for the tuned step. There they would be stuck for hundreds of draws.
_REFINED_SHARE, _REFINEMENT = 1 / 16, 2
# Above this a metric needs more points to learn from.
_LOW_DIMENSION = 50


@pytree
class HmcState(Point):
    """`pace` belongs to the search for the posterior, and `misses` and `usual` to `sticking`."""

    pace: Array
    misses: Array
    usual: Array

    @staticmethod
    def at(point: Point) -> "HmcState":
        usual = jnp.asarray(point.potential, float)
        return HmcState(**vars(point), pace=jnp.ones(()), misses=jnp.zeros(()), usual=usual)

    @property
    def point(self) -> Point:
        return Point(
            self.position, self.log_density, self.log_jacobian, self.coordinates, self.gradient
        )


@pytree
class Hmc(Kernel):
    """`learns` names the fields that the user left to be tuned. With `local_steps`, each chain
    shrinks its step where its own gradient is large."""

    step_size: Any
    trajectory_length: Any
    metric: metrics.Metric | None
    learns: tuple[str, ...] = static(default=())
    metric_kind: str | None = static(default=None)
    target_acceptance: float = static(default=0.8)
    max_steps: int = static(default=1000)
    local_steps: bool = optional(default=False, is_static=True)

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: HmcState | None = None,
        log_density: Array | None = None,
    ) -> HmcState:
        space = Coordinates(target, position)
        point = space.enter(position, previous, log_density, with_gradient=True)
        return HmcState.at(point) if previous is None else replace(previous, **vars(point))

    def move(self, noise: Noise, target: Target, state: HmcState) -> tuple[HmcState, Info]:
        space = Coordinates(target, state.position)
        self = self.filled(space)
        assert self.metric is not None
        momentum, log_uniform, shrink_draw = _draw(noise, space.dimension)
        step_size, num_steps = self._steps(noise, shrink_draw)
        step_size, correction = self._suited(noise, state, step_size)

        drift, kick = self._drift_and_kick(step_size)
        end, end_momentum = leapfrog(
            space,
            self.metric,
            state,
            momentum,
            drift,
            num_steps,
            self._adjusted,
            self._limited,
            kick,
        )
        kinetic, end_kinetic = kinetic_energy(momentum), kinetic_energy(end_momentum)
        log_ratio = self._log_acceptance(state, end, end_kinetic - kinetic)
        acceptance = acceptance_probability(log_ratio)
        kinetic, end_kinetic, log_ratio, acceptance = together(
            kinetic, end_kinetic, log_ratio, acceptance
        )
        is_accepted = log_uniform < log_ratio + correction(end)
        moved = replace(state, **vars(_chosen(is_accepted, end, state)))

        # Leaving the support at an ordinary speed is no failure of the integrator.
        hit_wall = ~(end.log_density > -jnp.inf) & (end_kinetic - kinetic < DIVERGENT_ENERGY)
        watch = sticking.Watch(state.misses, state.usual)
        watch = watch.after(acceptance, hit_wall, moved.potential, self._is_frozen)
        stats = {
            "acceptance": acceptance,
            "nan_proposal": hit_wall & jnp.isnan(end.log_density),
            "diverging": ~(log_ratio > -DIVERGENT_ENERGY) & ~hit_wall,
            "stuck": watch.is_stuck(moved.potential) & (self.max_steps > 1),
            "energy": jnp.where(is_accepted, end_kinetic, kinetic) + moved.potential,
            "num_gradients": jnp.int32(num_steps),
            **evaluations(num_steps),
        }
        ends = (state.coordinates, end.coordinates, end_momentum)
        trajectory = Trajectory(*ends, step_size * num_steps, hit_wall, state.pace)
        return replace(moved, **watch._asdict()), Info(stats, trajectory)

    def _steps(self, noise: Noise, shrink_draw: Array) -> tuple[Array, Any]:
        """This chain's step size, and the number of steps that all chains take."""
        step_size, is_learned = self.step_size, "step_size" in self.learns
        num_steps: Array | int = 1
        if self.max_steps > 1:
            jitter, refine_draw = noise.jitter()
            duration = self.trajectory_length * (0.5 + jitter)
            if is_learned:
                is_refined = self._is_frozen & (refine_draw < _REFINED_SHARE)
                step_size = step_size * jnp.where(is_refined, 1 / _REFINEMENT, 1)
            count = jnp.clip(jnp.ceil(duration / step_size), 1, self._most_steps)
            step_size, count = together(jnp.minimum(duration / count, step_size), count)
            num_steps = count.astype(np.int32)
        return self._shrunk(step_size, shrink_draw) if is_learned else step_size, num_steps

    def _shrunk(self, step_size: Array, shrink_draw: Array) -> Array:
        return step_size * jnp.minimum(abs(shrink_draw) / _SHRUNK_BELOW, 1) ** 2

    def _suited(
        self, noise: Noise, start: Point, step_size: Array
    ) -> tuple[Array, Callable[[Point], Any]]:
        """The step for this place, and what choosing it adds to the log of the acceptance ratio."""
        if not self.local_steps:
            return step_size, lambda end: 0

        def strain_at(point: Point) -> Array:
            assert self.metric is not None
            return local.strain_of(force_at(self.metric, point.gradient), self.step_size)

        def correction(end: Point) -> Array:
            there, here = (local.log_probability(shrinkage, x) for x in (strain_at(end), strain))
            return jnp.where(is_used, there - here, 0)

        strain, is_used = strain_at(start), self._is_whitened & (step_size > 0)
        shrinkage = jnp.where(is_used, local.draw_log_shrinkage(noise.uniform(), strain), 0)
        return step_size * jnp.exp(-shrinkage), correction

    def _drift_and_kick(self, step_size: Array) -> tuple[Array, Array]:
        """A metric and a step of the user's own are taken by the plain leapfrog."""
        if self.max_steps == 1 or not {"step_size", "metric"} <= set(self.learns):
            return step_size, step_size
        sizes = select(self._is_whitened, harmonic_sizes(step_size), (step_size, step_size))
        return together(*sizes)  # type: ignore[return-value]

    # The search for the posterior changes these, and `_steps`.

    @property
    def _is_whitened(self) -> Any:
        return True

    @property
    def _is_frozen(self) -> Any:
        return True

    @property
    def _most_steps(self) -> Any:
        return self.max_steps

    def _adjusted(self, momentum: Array) -> Array:
        return momentum

    def _limited(self, drift: Array, coordinates: Array) -> Array:
        return drift

    def _log_acceptance(self, start: Point, end: Point, kinetic_change: Array) -> Array:
        return end.log_ratio(start) - kinetic_change

    def filled(self, space: Coordinates) -> Self:
        """The kernel with first guesses for the numbers that it does not have yet."""
        metric = self.metric or metrics.identity(space.dimension, self.metric_kind, space.is_white)
        metrics.require_dimension(metric, space.dimension, space.target.label)
        size = space.dimension**-0.25 if self.step_size is None else self.step_size
        length = QUARTER_PERIOD if self.trajectory_length is None else self.trajectory_length
        size, length = jnp.asarray(size, float), jnp.asarray(length, float)
        metric = jax.tree.map(jnp.asarray, cast(metric))
        return replace(self, step_size=size, trajectory_length=length, metric=metric)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        dimension = dimension_of(target, position)
        if self.max_steps == 1:
            num_warmup, num_draws = int(200 * dimension**0.3) + 100, int(700 * dimension**0.3)
        else:
            num_warmup, num_draws = 150 if dimension <= _LOW_DIMENSION else 200, 500
        learns_scales = {"step_size", "metric"} <= set(self.learns)
        return Spec(
            num_warmup,
            num_draws,
            scale_free=tuple(leaf_names(position)) if learns_scales else (),
            summed=("num_gradients",),
            least_chains=8 if dimension <= _LOW_DIMENSION else 16,
        )


def has_local_steps(kernel: Kernel) -> bool:
    return any(each.local_steps for each in instances(kernel, Hmc))


def with_local_steps(kernel: Kernel) -> Kernel:
    """The kernel with local steps in each of its Hamiltonian parts that learns its trajectories."""
    return _with_learners_changed(kernel, lambda part: replace(part, local_steps=True))


def with_short_trajectories(kernel: Kernel) -> Kernel:
    """The kernel with no learned trajectory longer than half a period of a whitened Gaussian."""

    def shortened(part: Hmc) -> Hmc:
        length = np.minimum(part.trajectory_length, 2 * QUARTER_PERIOD)
        return replace(part, trajectory_length=np.asarray(length))

    return _with_learners_changed(kernel, shortened)


def _with_learners_changed(kernel: Kernel, change: Callable[[Hmc], Hmc]) -> Kernel:
    def changed(node: Any) -> Any:
        is_learner = isinstance(node, Hmc) and {"step_size", "trajectory_length"} <= {*node.learns}
        return change(node) if is_learner else node

    return jax.tree.map(changed, kernel, is_leaf=lambda node: isinstance(node, Hmc))


def _draw(noise: Noise, dimension: int) -> tuple[Array, Array, Array]:
    """A momentum, the log of a uniform number, and a normal one.

    Each draw compiles a generator, so they are one draw: half the squared length of two normal
    numbers is exponential.
    """
    momentum, pair, extra = lax.split(noise.normal((dimension + 3,)), (dimension, 2, 1))
    return momentum, -(pair[0] ** 2 + pair[1] ** 2) / 2, extra[0]


def _chosen(is_accepted: Array, end: Point, start: Point) -> Point:
    ends = [(x.position, x.log_density, x.log_jacobian) for x in (end, start)]
    vectors = select(is_accepted, *((x.coordinates, x.gradient) for x in (end, start)))
    return Point(*select_packed(is_accepted, *ends), *vectors)


def kinetic_energy(momentum: Array) -> Array:
    return 0.5 * (momentum**2).sum()
