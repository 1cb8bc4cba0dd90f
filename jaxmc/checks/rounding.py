"""Measure whether float32 is enough for a model, by comparing it with float64 where chains are."""

from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.chain_map import map_chains
from jaxmc.core.pytrees import PyTree
from jaxmc.model.coordinates import Chart
from jaxmc.state.run import Job

#: Noise of this size in the log density can shift a mean by as many standard deviations.
MOST_NOISE = 0.05
#: How many chains are compared.
NUM_PROBED = 32
# Multiples of a chain's offset from the mean. Beyond 1 are places that chains may be kept from.
REACHES = (1.0, 1.5, 3.0)
# A place this far below the typical log density holds no mass worth having.
_NEGLIGIBLE = 6.0
_LEAST_WIDTH_IN_ULPS = 4


def probe_points(job: Job, positions: PyTree) -> tuple[PyTree, Array, Array]:
    """Positions, coordinates at and beyond them, and the log density at those coordinates."""
    coordinates = map_chains(lambda p: Chart(job.target, p, job.discrete).coordinates(p), positions)
    offsets = coordinates - coordinates.mean(1, keepdims=True)
    points = jnp.concatenate([coordinates + (reach - 1) * offsets for reach in REACHES], 1)
    positions = jax.tree.map(lambda leaf: jnp.concatenate([leaf] * len(REACHES), -1), positions)
    return positions, points, evaluate(job, positions, points)


def evaluate(job: Job, positions: PyTree, points: Array) -> Array:
    def one(position: PyTree, point: Array) -> Array:
        return Chart(job.target, position, job.discrete).evaluate(point)[0]

    return map_chains(one, positions, points)


def between_floats(points: np.ndarray) -> np.ndarray:
    """For each float32 point, a float64 one that rounds to it."""
    fractions = np.random.default_rng(0).uniform(-0.5, 0.5, points.shape)
    return points + fractions * np.spacing(np.abs(points)).astype(np.float64)


def noise_between(single: np.ndarray, double: np.ndarray) -> float:
    """The spread of the error in float32 log densities; infinite if it loses places with mass."""
    at_chains = slice(len(single) // len(REACHES))
    with np.errstate(all="ignore"):
        errors = (double - single)[at_chains]
        errors = errors[np.isfinite(errors)]
        typical = np.median(double[at_chains])
        is_lost = ~np.isfinite(single) & np.isfinite(double) & (double > typical - _NEGLIGIBLE)
    if is_lost.any():
        return np.inf
    # By quartiles, so that a stray chain or a jump in the density does not count as noise.
    return float(np.subtract(*np.quantile(errors, [0.75, 0.25])) / 1.35) if errors.size else 0.0


def least_noise(log_densities: Any, dtype: Any) -> float:
    """The noise from merely storing log densities of this size."""
    return float(np.median(np.abs(log_densities))) * float(np.finfo(dtype).eps) / 4


def is_too_narrow(positions: PyTree, discrete: tuple[bool, ...] = ()) -> bool:
    """Whether the chains span only a few representable numbers of some continuous variable."""
    for leaf, is_discrete in zip_longest(jax.tree.leaves(positions), discrete):
        if is_discrete or leaf.dtype.kind != "f" or leaf.shape[-1] < 8:
            continue
        spread = np.ptp(leaf, axis=-1) / 4
        # Constraints fix some entries of a matrix, but never all of them.
        is_free = (spread > 0) | (spread == 0).all()
        if (is_free & is_narrow(leaf.mean(-1), spread, leaf.dtype)).any():
            return True
    return False


def is_narrow(centre: Any, spread: Any, dtype: Any) -> Any:
    return spread < _LEAST_WIDTH_IN_ULPS * np.finfo(dtype).eps * np.abs(centre)
