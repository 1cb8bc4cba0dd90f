"""The kernel `nuts`: Hamiltonian Monte Carlo in which each chain ends its own trajectory."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.arguments import require_count
from jaxmc.core.pytrees import PyTree, pytree
from jaxmc.kernels.base import Info, Kernel, evaluations
from jaxmc.kernels.hamiltonian import sticking
from jaxmc.kernels.hamiltonian.adaptive import AdaptiveHmc, hmc
from jaxmc.kernels.hamiltonian.hmc import Hmc, HmcState
from jaxmc.kernels.hamiltonian.integrator import leapfrog
from jaxmc.kernels.hamiltonian.search import Schedule, SearchingHmc
from jaxmc.kernels.hamiltonian.tree import End, grow_tree
from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.metric import Metric
from jaxmc.tuning.trajectory import QUARTER_PERIOD, Trajectory
from jaxmc.tuning.tuner import Phase, Tuner

_MOST_DEPTH = 20
# A learned step is this much shorter at most, at random. A doubling of fixed length could span
# whole periods of a Gaussian, and so miss every turn.
_JITTER = 0.25


def nuts(
    step_size: float | None = None,
    inverse_mass_matrix: Any = None,
    *,
    metric: str | Metric | None = None,
    target_acceptance: float = 0.8,
    max_depth: int = 10,
) -> Kernel:
    """The No-U-Turn sampler, in which each trajectory doubles until it turns back on itself.

    Its step size and metric are learned from all chains at once, and the arguments for them are
    those of `hmc`. The chains wait for the longest trajectory, so `hmc` is usually sooner.

    Args:
        max_depth: The most doublings of a trajectory, which then has `2 ** max_depth - 1` steps.
    """
    if require_count("max_depth", max_depth, 1) > _MOST_DEPTH:
        raise ValueError(f"max_depth must be at most {_MOST_DEPTH}, not {max_depth}.")
    options: Any = {"metric": metric, "target_acceptance": target_acceptance}
    steps = 2 ** int(max_depth) - 1
    return Nuts(
        **vars(hmc(step_size, QUARTER_PERIOD, inverse_mass_matrix, max_steps=steps, **options))
    )


@pytree(stored_as="nuts")
class Nuts(Hmc):
    """Its `trajectory_length` serves only while warm-up searches for the posterior."""

    def move(self, noise: Noise, target: Target, state: HmcState) -> tuple[HmcState, Info]:
        return self.move_within(noise, target, state, self.max_steps, is_frozen=True)

    def move_within(
        self, noise: Noise, target: Target, state: HmcState, most_steps: Any, is_frozen: Any
    ) -> tuple[HmcState, Info]:
        space = Coordinates(target, state.position)
        self = self.filled(space)
        step_size = self.step_size * (1 - _JITTER * noise.uniform() * ("step_size" in self.learns))
        drift, kick = self._drift_and_kick(step_size)

        def step(end: End, sign: Array) -> tuple[Point, Array]:
            assert self.metric is not None
            start = replace(state.point, coordinates=end.coordinates, gradient=end.gradient)
            sizes: Any = {"step_size": sign * drift, "kick_size": sign * kick, "num_steps": 1}
            return leapfrog(space, self.metric, start, end.momentum, **sizes)

        momentum, max_depth = noise.normal((space.dimension,)), self.max_steps.bit_length()
        tree = grow_tree(noise.fork("tree"), step, state.point, momentum, max_depth, most_steps)
        point, num_steps = tree.chosen.point, tree.num_steps

        # A step beyond a wall says nothing of the step size, unless it was the first.
        acceptance = tree.acceptance_sum / jnp.maximum(num_steps - tree.hit_wall, 1)
        watch = sticking.Watch(state.misses, state.usual)
        watch = watch.after(acceptance, tree.hit_wall, point.potential, is_frozen)
        stats = {
            "acceptance": acceptance,
            "nan_proposal": tree.met_nan,
            "diverging": tree.has_diverged,
            "stuck": watch.is_stuck(point.potential),
            "energy": tree.chosen.kinetic_energy + point.potential,
            "num_gradients": num_steps,
            **evaluations(num_steps),
            "tree_depth": tree.depth,
        }
        ends = (state.coordinates, point.coordinates, momentum)
        trajectory = Trajectory(*ends, step_size * num_steps, tree.hit_wall, state.pace)
        return replace(state, **vars(point), **watch._asdict()), Info(stats, trajectory)

    @property
    def can_stand_still(self) -> bool:
        return bool(self.learns)

    def during(self, phase: Phase) -> Kernel:
        if not self.learns:
            return self
        return _SearchingNuts(**vars(self), schedule=Schedule.at(phase, self.max_steps))

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        return AdaptiveHmc(**vars(self)).tuner(target, position)


@pytree
class _SearchingNuts(SearchingHmc):
    """It finds the posterior as `hmc` does, and grows trees from then on."""

    def move(self, noise: Noise, target: Target, state: HmcState) -> tuple[HmcState, Info]:
        schedule, forks = self.schedule, (noise.fork("search"), noise.fork("nuts"))

        def search() -> tuple[HmcState, Info]:
            moved, info = SearchingHmc.move(self, forks[0], target, state)
            return moved, replace(info, stats=info.stats | {"tree_depth": jnp.int32(0)})

        def sample() -> tuple[HmcState, Info]:
            kernel = Nuts(**{name: getattr(self, name) for name in Nuts.__dataclass_fields__})
            arrived = replace(state, pace=jnp.ones_like(state.pace))
            limits = schedule.most_steps, schedule.is_frozen
            return kernel.move_within(forks[1], target, arrived, *limits)

        return lax.cond(schedule.is_searching | schedule.is_still, search, sample)
