"""The chains' recent positions and gradients, from which a metric is fitted."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import pytree
from jaxmc.tuning.clock import Clock
from jaxmc.tuning.metric import Dense, Metric

# A point whose squared distance is this many times the typical one starts to lose weight.
_OUTLIER = 25.0
_LEAST_SNAPSHOTS_PER_ROUND = 50


@pytree
class Sample:
    """Centred points, shaped (dimension, point) and weighted so that `x @ x.T` is a covariance."""

    positions: Array
    gradients: Array | None
    centre: Array
    count: Array


@pytree
class History:
    """A ring of snapshots of all chains, shaped (dimension, snapshot, chain)."""

    positions: Array
    gradients: Array | None
    taken: Array

    @staticmethod
    def empty(metric: Metric, dimension: int, num_chains: int, gradients: bool) -> "History":
        wanted = min(2048, max(512, 32 * dimension)) if isinstance(metric, Dense) else 512
        snapshots = min(max(wanted // num_chains, 2), 128)
        zeros = jnp.zeros((dimension, snapshots, num_chains))
        return History(zeros, zeros if gradients else None, jnp.int32(0))

    @property
    def per_round(self) -> int:
        """How many snapshots to take in a round, so that the ring spans up to a third of it."""
        return max(3 * self.positions.shape[1], _LEAST_SNAPSHOTS_PER_ROUND)

    def add(self, positions: Array, gradients: Array | None) -> "History":
        slot = self.taken % self.positions.shape[1]

        def put(ring: Array, snapshot: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(ring, snapshot, slot, 1)

        rings = jax.tree.map(put, (self.positions, self.gradients), (positions, gradients))
        return History(rings[0], rings[1], self.taken + 1)

    def sample(self, metric: Metric, pivot: Array, clock: Clock) -> Sample:
        """The latest third of the round so far. `pivot` is any point that is no outlier."""
        dimension, snapshots, num_chains = self.positions.shape
        age = (self.taken - 1 - jnp.arange(snapshots)) % snapshots
        wanted = jnp.maximum(clock.step // (3 * clock.stride(self.per_round)), 32 // num_chains)
        recent = jnp.repeat((age <= wanted) & (age < self.taken), num_chains)

        # Positions and gradients go through together, which halves what must be compiled.
        points = [self.positions.reshape(dimension, -1) - pivot[:, None]]
        whitened = [jax.vmap(metric.whiten, 1, 1)(points[0])]
        if self.gradients is not None:
            points.append(self.gradients.reshape(dimension, -1))
            whitened.append(jax.vmap(metric.pull, 1, 1)(points[1]))
        weights = _trust((jnp.stack(whitened) ** 2).sum(1), recent).min(0)
        weights = weights / weights.sum()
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
    logs, count = jnp.stack([jnp.where(counted, jnp.log(distances), 0), counted]).sum(-1)
    typical = jnp.exp(logs / jnp.maximum(count, 1))[:, None]
    return jnp.where(usable, jnp.minimum(_OUTLIER * typical / distances, 1) ** 2, 0)


def explained_by(context: Array, positions: Array) -> Array:
    """The part of each chain's position that the other blocks' values predict linearly.

    Taking it away leaves the conditional spread, which is what a Gibbs block can move within.
    """
    size, num_chains = context.shape
    if size == 0 or num_chains < 4 * size + 8:
        return jnp.zeros(())
    context = context - context.mean(1, keepdims=True)
    context = jnp.nan_to_num(context / jnp.linalg.norm(context, axis=1, keepdims=True), posinf=0)
    gram = context @ context.T + 1e-5 * jnp.eye(size)
    centred = positions - positions.mean(1, keepdims=True)
    slopes = jax.scipy.linalg.solve(gram, context @ centred.T, assume_a="pos")
    return jnp.nan_to_num(slopes.T @ context, posinf=0, neginf=0)
