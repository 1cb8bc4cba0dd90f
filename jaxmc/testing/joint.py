"""The law that a test simulates, and the statistics that it watches."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import PyTree, default_float, element_name, leaf_names
from jaxmc.kernels import blockwise
from jaxmc.model.data import as_arrays
from jaxmc.model.target import Target
from jaxmc.noise import Noise


@dataclass(frozen=True)
class Joint:
    """A position from `draw` and, if there is a likelihood, observations given that position."""

    target: Target
    draw: Callable[..., PyTree]
    likelihood: Callable[..., Any] | None
    statistics: Callable[..., PyTree] | None

    def __post_init__(self) -> None:
        blockwise.require_function("draw", self.draw, "lambda key: jax.random.normal(key)")
        if self.likelihood is not None:
            example = "lambda p: jaxmc.dist.Normal(jnp.full(5, p['mu']), 1.0)"
            blockwise.require_function("likelihood", self.likelihood, example)
        if self.statistics is not None:
            blockwise.require_function("statistics", self.statistics, "lambda p: p['x'].max()")

    def position(self, key: Array) -> PyTree:
        return jax.tree.map(jnp.asarray, as_arrays(self.target.call(self.draw, key), "draw"))

    def observe(self, noise: Noise, position: PyTree) -> PyTree:
        if self.likelihood is None:
            return None
        return blockwise.draw(self.target.call(self.likelihood, position), noise)

    def simulate(self, noise: Noise) -> tuple[PyTree, PyTree]:
        position = self.position(noise.fork("position").key())
        return position, self.observe(noise.fork("observed"), position)

    def posterior(self, observed: PyTree) -> Target:
        """The target with the observations as its data, or among its data if both are dicts."""
        if observed is None:
            return self.target
        if isinstance(self.target.data, Mapping):
            if not isinstance(observed, Mapping):
                raise TypeError(
                    "data is a dict, so likelihood must say which entries it simulates. Return a "
                    "dict of distributions, such as {'y': jaxmc.dist.Normal(mean, 1.0)}."
                )
            observed = {**self.target.data, **observed}
        return self.target.replace(data=observed)

    def measure(self, position: PyTree, observed: PyTree) -> dict[str, Array]:
        """The position's variables, then the other statistics, by name."""
        posterior, found = self.posterior(observed), _by_name(position)
        if posterior.function is not None:
            found["log density"] = posterior(position)
        if self.likelihood is not None:
            # Without it, a sampler that ignores the data would pass.
            distribution = self.target.call(self.likelihood, position)
            found["log likelihood"] = blockwise.log_prob(distribution, observed)
        if self.statistics is not None:
            found |= _by_name({"statistics": posterior.call(self.statistics, position)})
        return OrderedDict((name, x.astype(default_float())) for name, x in found.items())


def _by_name(tree: PyTree) -> dict[str, Array]:
    return dict(zip(leaf_names(tree), map(jnp.asarray, jax.tree.leaves(tree)), strict=True))


def as_table(measured: Mapping[str, Any], num_axes: int) -> tuple[list[str], np.ndarray]:
    """Arrays that share `num_axes` leading axes as one, with a named column for each number."""
    names, columns = [], []
    for name, value in measured.items():
        column = np.asarray(value, np.float64).reshape(*value.shape[:num_axes], -1)
        names += [element_name(name, value.shape[num_axes:], i) for i in range(column.shape[-1])]
        columns.append(column)
    return names, np.concatenate(columns, -1)
