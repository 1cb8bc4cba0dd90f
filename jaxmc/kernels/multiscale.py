"""Gradient-free moves for a population that is spread over modes of very different widths.

Half of the moves draw one coordinate afresh from a histogram of the population, which has wide bins
too. So a narrow mode is found, and then gets its right share. The rest step along one coordinate or
all of them, by a length that is spread evenly over as many powers of ten as keep being accepted.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import AnyArray, PyTree, all_finite, namespace, pytree, select
from jaxmc.kernels.base import Info, Spec, evaluations
from jaxmc.kernels.metropolis import CoordinateKernel, acceptance_probability
from jaxmc.kernels.random_walk import RandomWalk
from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Memory, Observation, Tuner, clip, mean, portable

# The longest step, in sd of the population, as for a random walk in one dimension.
_LONGEST = 3.0
_GOAL, _GAIN, _DEPTH_LIMITS = 0.3, 6.0, (0.5, 16.0)
# Half the distance between the quartiles of a logistic distribution, in units of its scale.
_QUARTILE = np.log(3)
# The histogram has this many bins, of which some are those of the first population. None is so
# narrow that float32 has few values in it.
_NUM_BINS, _NUM_WIDE_BINS, _NARROWEST = 64, 16, 1e-5
# This is added to the variance of the bins' log widths, so that no coordinate is left out.
_LEAST_ROUGHNESS = 0.1


@pytree(stored_as="multiscale")
class Multiscale(CoordinateKernel):
    """Its numbers are filled in from the first population.

    Attributes:
        centre: That of a logistic distribution like the first population, and `width` its scale.
        edges: For each coordinate, those of equally likely bins, as quantiles of that distribution.
        turns: The running total of the coordinates' chances of being moved.
        factor: Times its transpose, the covariance of the population.
        depth: The log of the ratio of the longest step to the shortest.
    """

    centre: Any = None
    width: Any = None
    edges: Any = None
    turns: Any = None
    factor: Any = None
    depth: Any = None

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        space, old = Coordinates(target, state.position), state.coordinates
        dimension, normal = space.dimension, noise.normal((space.dimension,))
        # All particles make the same kind of move, so that one row of edges serves them.
        (kind, which), (quantile, uniform) = noise.jitter(), noise.uniform((2,))
        is_fresh, is_joint, index = kind < 1 / 2, kind > 3 / 4, (which > self.turns[:-1]).sum()
        is_moved = is_joint | (np.arange(dimension) == index)

        along_one = jnp.sqrt((self.factor**2).sum(1)) * normal
        step = jnp.where(is_joint, self.factor @ normal / dimension**0.5, along_one)
        stepped = old + _LONGEST * jnp.exp(-self.depth * quantile) * step
        fresh, hastings = self._redrawn(index, old[index], quantile)
        proposal = space.point(jnp.where(is_moved, jnp.where(is_fresh, fresh, stepped), old))

        log_ratio = proposal.log_ratio(state) + jnp.where(is_fresh, hastings, 0)
        acceptance = acceptance_probability(log_ratio)
        shortfall = jnp.where(is_fresh, 0, _GOAL - acceptance)
        moved = select(uniform < acceptance, proposal, state)
        return moved, Info({"acceptance": acceptance} | evaluations(1), shortfall)

    def _redrawn(self, index: Array, old: Array, quantile: Array) -> tuple[Array, Array]:
        """A draw of one coordinate, and the log of the old value's density over the new one's."""
        centre, width, edges = (
            jnp.asarray(x)[index] for x in (self.centre, self.width, self.edges)
        )
        before, widths = jax.nn.sigmoid((old - centre) / width), jnp.diff(edges)
        old_bin, new_bin = (before >= edges[1:-1]).sum(), jnp.int32(quantile * _NUM_BINS)
        after = edges[new_bin] + (quantile * _NUM_BINS - new_bin) * widths[new_bin]
        ratio = before * (1 - before) * widths[new_bin] / (after * (1 - after) * widths[old_bin])
        return centre + width * jnp.log(after / (1 - after)), jnp.log(ratio)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return replace(RandomWalk().spec(target, position, num_chains), scale_free=())

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        def init(kernel: Multiscale, states: Point) -> tuple[Multiscale, Memory]:
            points = jnp.where(jnp.isfinite(states.coordinates), states.coordinates, 0)
            low, high = jnp.sort(points)[:, np.array([1, 3]) * points.shape[1] // 4].T
            width = jnp.where(high > low, (high - low) / (2 * _QUARTILE), 1).astype(points.dtype)
            edges = jnp.tile(jnp.linspace(0, 1, _NUM_BINS + 1), (len(points), 1))
            turns, factor = jnp.linspace(0, 1, len(points) + 1)[1:], jnp.diag(width)
            return Multiscale((low + high) / 2, width, edges, turns, factor, jnp.ones(())), None

        @portable
        def update(kernel: Multiscale, memory: Memory, seen: Observation) -> tuple[Any, Memory]:
            depth = clip(kernel.depth + _GAIN * mean(seen.feedback), *_DEPTH_LIMITS)
            factor = _factor_of(seen.states.coordinates, kernel.width)
            factor = select(all_finite(factor), factor, kernel.factor)
            edges = _edges_of(seen.states.coordinates, kernel)
            learned = {"edges": edges, "turns": _turns_of(edges), "factor": factor, "depth": depth}
            return replace(kernel, **learned), memory

        return Tuner(init, update)


def _edges_of(points: AnyArray, kernel: Multiscale) -> AnyArray:
    xp, count = namespace((points, kernel)), _NUM_BINS - _NUM_WIDE_BINS
    standard = xp.nan_to_num((points - kernel.centre[:, None]) / kernel.width[:, None])
    ranks = (2 * np.arange(count) + 1) * points.shape[1] // (2 * count)
    own = 1 / (1 + xp.exp(-xp.sort(standard)[:, ranks]))
    wide = np.tile(np.linspace(0, 1, _NUM_WIDE_BINS + 1), (len(points), 1))
    edges = xp.sort(xp.concatenate([own, wide], 1)) + _NARROWEST * np.arange(_NUM_BINS + 1)
    return (edges / edges[:, -1:]).astype(points.dtype)


def _turns_of(edges: AnyArray) -> AnyArray:
    """More go to a coordinate whose histogram has spikes, which steps would not pass between."""
    xp, inner = namespace(edges), edges[:, _NUM_WIDE_BINS // 2 : -_NUM_WIDE_BINS // 2]
    totals = xp.cumsum(xp.log(xp.diff(inner)).var(1) + _LEAST_ROUGHNESS)
    return totals / totals[-1]


def _factor_of(points: AnyArray, width: Array) -> AnyArray:
    """A root of the points' covariance. A ridge keeps it whole where they are copies of a few."""
    xp, centred = namespace(points), points - mean(points)[:, None]
    spread = xp.sqrt(mean(centred**2)) + 1e-7 * width
    standard = centred / spread[:, None]
    ridge = 1e-4 * xp.eye(len(points), dtype=points.dtype)
    return spread[:, None] * xp.linalg.cholesky(standard @ standard.T / points.shape[1] + ridge)
