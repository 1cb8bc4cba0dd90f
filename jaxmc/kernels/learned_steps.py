"""What the random walk and the slice sampler share: a step size and covariance that are learned."""

from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import PyTree, pytree
from jaxmc.kernels.metropolis import CoordinateKernel
from jaxmc.model.coordinates import Chart
from jaxmc.model.target import Target
from jaxmc.tuning.clock import Clock
from jaxmc.tuning.history import History, explained_by
from jaxmc.tuning.metric import Metric, identity, require_dimension
from jaxmc.tuning.shape import Cloud, learn_shape
from jaxmc.tuning.step_size import steer


@pytree
class LearnedSteps(CoordinateKernel):
    """Steps of `step_size` in the units of `metric`. Feedback is `(cloud, surplus)`."""

    step_size: Array | None = None
    metric: Metric | None = None

    def first_step_size(self, dimension: int) -> float:
        raise NotImplementedError

    def _steps(self, chart: Chart) -> tuple[Array, Metric]:
        size = self.first_step_size(chart.dimension) if self.step_size is None else self.step_size
        metric = self.metric or identity(chart.dimension)
        require_dimension(metric, chart.dimension, chart.target.label)
        return jnp.asarray(size, float), metric

    def prepare(self, target: Target, position: PyTree, num_chains: int) -> tuple[Self, Any]:
        chart = Chart(target, position)
        step_size, metric = self._steps(chart)
        history = History.empty(metric, chart.dimension, num_chains, gradients=False)
        return replace(self, step_size=step_size, metric=metric), history

    def tune(
        self, tuning: History, feedback: tuple[Cloud, Array], clock: Clock
    ) -> tuple[Self, Any]:
        assert self.metric is not None and self.step_size is not None
        cloud, surplus = feedback
        explained = explained_by(cloud.context, cloud.coordinates)
        metric, tuning, _ = learn_shape(self.metric, tuning, cloud, explained, clock)
        step_size = steer(self.step_size, surplus.mean(), clock, surplus.size)
        return replace(self, step_size=step_size, metric=metric), tuning
