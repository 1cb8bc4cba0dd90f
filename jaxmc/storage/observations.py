"""What a result says about the observations: predictions, and the groups that ArviZ reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxmc.core.arguments import optional_count
from jaxmc.core.pytrees import PyTree
from jaxmc.core.variables import quoted, require_known, variables
from jaxmc.model.data import as_arrays, fix_integers, unfix
from jaxmc.model.source import Annotations, Inputs, Source
from jaxmc.model.starts import Start
from jaxmc.model.target import Target
from jaxmc.storage.mapping import map_over


@dataclass(frozen=True)
class Thinning:
    """Every chain thinned alike, to at most so many draws in all. None keeps them all."""

    most: int | None

    def of(self, tree: PyTree, is_thinned: bool = True) -> PyTree:
        def thin(leaf: Any) -> Any:
            assert self.most
            chains, draws = min(leaf.shape[0], self.most), leaf.shape[1]
            stride = max(math.ceil(draws / (self.most // chains)), 1) if is_thinned else 1
            return np.asarray(leaf[:chains, ::stride])

        return tree if self.most is None else jax.tree.map(thin, as_arrays(tree, "draws"))

    def named(self, draws: PyTree) -> PyTree:
        return draws


@dataclass(frozen=True)
class Posterior:
    """A result's draws and stats, with its model if it still holds one."""

    stored: PyTree
    target: Target
    start: Start | None
    is_double: bool

    @property
    def _draws(self) -> PyTree:
        return self.stored and self.stored[0]

    def map(self, fn: Callable[..., PyTree], key: Any = None) -> PyTree:
        """Apply `fn`, with a key or none, to every draw."""
        target = self.target.replace(data=fix_integers(self.target.data), constraints=None)
        return map_over(fn, self._draws, target, self.is_double, key)

    def source(self, use: str) -> Source:
        if self.start is None or not isinstance(self.target.function, Source):
            raise ValueError(
                f"{use} needs a result that holds a model from from_numpyro or from_pymc. A loaded "
                "one gets its model back from jaxmc.resume. With a log density of your own, write "
                "a function of the position and give it to map_draws, or as log_likelihood=."
            )
        if not variables(self._draws).keys() >= self.start.example(self.target).keys():
            raise ValueError(
                f"{use} needs the draws of every variable. Sample without your own keep=."
            )
        return self.target.function

    def predict(self, key: Any, new: Inputs) -> dict[str, Any]:
        source = self.source("predict")
        require_known(new.redraw, self._draws, "redraw")
        require_known(new.reuse, self._draws, "reuse")
        if both := sorted(new.redraw & new.reuse):
            raise ValueError(f"{quoted(both)} is in both redraw= and reuse=. Choose one.")
        predicted = source.predict(key, self._draws, self.map, unfix(self.target.data), new)
        return require_observed(predicted, "predict")

    def thinned(self, max_draws: int | None) -> "Posterior":
        return replace(
            self, stored=Thinning(optional_count("max_draws", max_draws, 1)).of(self.stored)
        )

    def labels(self) -> Annotations:
        if isinstance(self.target.function, Source):
            return self.target.function.labels(unfix(self.target.data))
        return Annotations({}, {}, {})


def require_observed(found: dict[str, Any], use: str) -> dict[str, Any]:
    if not found:
        raise ValueError(
            f"{use} needs an observed site, but the model has none; a factor or a Potential does "
            "not count. Give map_draws, or log_likelihood=, a function of the position instead."
        )
    return found
