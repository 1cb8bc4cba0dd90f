"""Learn a metric from the chains' recent positions and gradients."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.pytrees import PyTree, pytree
from jaxmc.model.coordinates import Point
from jaxmc.tuning.fit import Sample, fit_metric
from jaxmc.tuning.metric import Dense, Diagonal, Metric, identity
from jaxmc.tuning.tuner import METRIC_ENDS, Clock, Memory, Observation, Tuned, Tuner, mean, tunable

_FITS_PER_ROUND = 50
# A fitted variance may be this many times the chains' own. While they search they may be bunched
# far more tightly than the posterior.
_CEILING_IN_SEARCH, _CEILING = 100.0, 1.5
# A point whose squared distance is this many times the typical one starts to lose weight.
_OUTLIER = 25.0
_LEAST_SNAPSHOTS_PER_ROUND = 50


def metric_tuner(kind: str | None = None, *, field: str = "metric") -> Tuner:
    """Fit the `Metric` in a kernel's `field` to the chains, whose state must be a `Point`.

    It uses the points' gradients if they have any. `kind` is as for `hmc`'s `metric`.
    """

    def init(kernel: Tuned, states: PyTree) -> tuple[Tuned, Memory]:
        if not isinstance(states, Point):
            raise TypeError(
                f"metric_tuner needs a kernel whose state is a jaxmc.Point, but "
                f"{type(kernel).__name__}'s is a {type(states).__name__}. Return "
                "Coordinates(target, position).enter(...) from enter."
            )
        metric = tunable(kernel, field)
        if metric is None or (isinstance(metric, Diagonal) and jnp.ndim(metric.scale) == 0):
            metric = identity(len(states.coordinates), kind)
        return replace(kernel, **{field: metric}), History.empty(metric, states)

    def update(kernel: Tuned, history: History, seen: Observation) -> tuple[Tuned, Memory]:
        metric, history, _ = learn_metric(getattr(kernel, field), history, seen)
        return replace(kernel, **{field: metric}), history

    return Tuner(init, update)


def learn_metric(
    metric: Metric,
    history: "History",
    seen: Observation,
    is_fixed: bool = False,
    derived: PyTree = None,
    derive: Callable[[Metric, Sample], PyTree] = lambda metric, sample: None,
) -> tuple[Metric, "History", PyTree]:
    """Record the chains and, now and then, refit the metric and what is `derived` from it."""
    points, clock = seen.states, seen.clock
    positions = points.coordinates - seen.explained
    is_due = clock.every(history.per_round)
    history = lax.cond(is_due, lambda: history.add(positions, points.gradient), lambda: history)

    def refit() -> tuple[Metric, PyTree]:
        best = jnp.argmax(jnp.nan_to_num(points.log_density, nan=-jnp.inf))
        sample = history.sample(metric, positions[:, best], clock)
        ceiling = jnp.where(clock.searching, _CEILING_IN_SEARCH, _CEILING)
        fitted = metric if is_fixed else fit_metric(metric, sample, ceiling)
        return fitted, derive(fitted, sample)

    # The last stretch is left to the step size, which needs a metric that holds still.
    is_due = clock.every(_FITS_PER_ROUND) & (clock.fraction <= METRIC_ENDS)
    metric, derived = lax.cond(is_due, refit, lambda: (metric, derived))
    return metric, history, derived


@pytree
class History:
    """A ring of snapshots of all chains, shaped (dimension, snapshot, chain)."""

    positions: Array
    gradients: Array | None
    taken: Array

    @staticmethod
    def empty(metric: Metric, points: Point) -> "History":
        dimension, num_chains = points.coordinates.shape
        wanted = min(2048, max(512, 32 * dimension)) if isinstance(metric, Dense) else 512
        snapshots = min(max(wanted // num_chains, 2), 128)
        zeros = jnp.zeros((dimension, snapshots, num_chains))
        return History(zeros, None if points.gradient is None else zeros, jnp.int32(0))

    @property
    def per_round(self) -> int:
        """How many snapshots to take in a round, so that the ring spans up to a third of it."""
        return max(3 * self.positions.shape[1], _LEAST_SNAPSHOTS_PER_ROUND)

    def add(self, positions: Array, gradients: Array | None) -> "History":
        slot = lax.rem(self.taken, jnp.int32(self.positions.shape[1]))

        def put(ring: Array, snapshot: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(
                ring, snapshot, slot, 1, allow_negative_indices=False
            )

        rings = jax.tree.map(put, (self.positions, self.gradients), (positions, gradients))
        return History(rings[0], rings[1], self.taken + 1)

    def sample(self, metric: Metric, pivot: Array, clock: Clock) -> Sample:
        """The latest third of the round so far. `pivot` is any point that is no outlier."""
        dimension, snapshots, num_chains = self.positions.shape
        age = lax.rem(self.taken + np.arange(snapshots, dtype=np.int32)[::-1], jnp.int32(snapshots))
        wanted = jnp.maximum(
            lax.div(clock.step, 3 * clock.stride(self.per_round)), 32 // num_chains
        )
        recent = jnp.repeat((age <= wanted) & (age < self.taken), num_chains)

        # Positions and gradients go through together, which halves what must be compiled.
        points = [self.positions.reshape(dimension, -1) - pivot[:, None]]
        whitened = [jax.vmap(metric.whiten, 1, 1)(points[0])]
        if self.gradients is not None:
            points.append(self.gradients.reshape(dimension, -1))
            whitened.append(jax.vmap(metric.pull, 1, 1)(points[1]))
        weights = _trust((jnp.stack(whitened) ** 2).sum(1), recent).min(0)
        weights = weights / (mean(weights) * weights.size)
        trusted = jnp.where(weights > 0, jnp.stack(points), 0)
        means = trusted @ weights
        centred = (trusted - means[..., None]) * jnp.sqrt(weights)
        gradients = None if self.gradients is None else centred[1]
        count = jnp.minimum(jnp.minimum(wanted + 1, self.taken), snapshots) * num_chains
        return Sample(centred[0], gradients, pivot + means[0], count)


def _trust(distances: Array, recent: Array) -> Array:
    """Weights that fade for far points, so that a stray chain cannot set everyone's metric."""
    usable = recent & jnp.isfinite(distances)
    counted = usable & (distances > 0)
    logs, count = mean(jnp.stack([jnp.where(counted, jnp.log(distances), 0), counted]))
    typical = jnp.exp(logs / (count + 1e-30))[:, None]
    return jnp.where(usable, jnp.minimum(_OUTLIER * typical / distances, 1) ** 2, 0)
