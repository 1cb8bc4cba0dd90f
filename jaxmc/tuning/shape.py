"""Learn a block's metric during warm-up. Every kernel that has a metric learns it here."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.pytrees import pytree
from jaxmc.tuning.clock import METRIC_ENDS, Clock
from jaxmc.tuning.fit import fit_metric
from jaxmc.tuning.history import History, Sample
from jaxmc.tuning.metric import Metric

_FITS_PER_ROUND = 50


@pytree
class Cloud:
    """Where the chains of one block are. Kernels report it for one chain; tuners see all."""

    coordinates: Array
    gradient: Array | None
    log_density: Array
    context: Array


def learn_shape(
    metric: Metric,
    history: History,
    cloud: Cloud,
    explained: Array,
    clock: Clock,
    fixed: bool = False,
    derived: Any = None,
    derive: Callable[[Metric, Sample], Any] = lambda metric, sample: None,
) -> tuple[Metric, History, Any]:
    """Record the cloud and, now and then, refit the metric and what is `derived` from it."""
    positions = cloud.coordinates - explained
    due = clock.every(history.per_round)
    history = lax.cond(due, lambda: history.add(positions, cloud.gradient), lambda: history)

    def refit() -> tuple[Metric, Any]:
        best = jnp.argmax(jnp.nan_to_num(cloud.log_density, nan=-jnp.inf))
        sample = history.sample(metric, positions[:, best], clock)
        # While chains search they may be bunched far more tightly than the posterior.
        ceiling = jnp.where(clock.searching, 100.0, 1.5)
        fitted = metric if fixed else fit_metric(metric, sample, ceiling)
        return fitted, derive(fitted, sample)

    # The last stretch is left to the step size, which needs a metric that holds still.
    due = clock.every(_FITS_PER_ROUND) & (clock.fraction <= METRIC_ENDS)
    metric, derived = lax.cond(due, refit, lambda: (metric, derived))
    return metric, history, derived
