"""What a result says about the observations: predictions, and the groups that ArviZ reads."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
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
from jaxmc.storage.arviz_export import to_arviz
from jaxmc.storage.mapping import map_over

_LEFT_OUT = (
    "The log likelihood leaves out {}, since a factor or a Potential may be part of the prior. If "
    "it holds observations, such as censored ones, LOO will be wrong: write them as an observed "
    "site, or give log_likelihood= a function of the position."
)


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

    def _source(self, use: str) -> Source:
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
        source = self._source("predict")
        require_known(new.redraw, self._draws, "redraw")
        require_known(new.reuse, self._draws, "reuse")
        if both := sorted(new.redraw & new.reuse):
            raise ValueError(f"{quoted(both)} is in both redraw= and reuse=. Choose one.")
        predicted = source.predict(key, self._draws, self.map, unfix(self.target.data), new)
        return _require_observed(predicted, "predict")

    def export(self, groups: dict[str, Any], max_draws: int | None, coords: Any, dims: Any) -> Any:
        """`groups` are the observations, as `Result.to_arviz` takes them."""
        if self.stored is None:
            raise ValueError(
                'ArviZ needs draws, but this run had keep="moments". Sample without it.'
            )
        thinned = partial(_thinned, optional_count("max_draws", max_draws, 1))
        (draws, stats), given = thinned(self.stored), groups["log_likelihood"]
        over, labels = replace(self, stored=(draws, stats)).map, Annotations({}, {}, {})
        if isinstance(self.target.function, Source):
            labels = self.target.function.labels(unfix(self.target.data))
        if given is True:
            joint, pointwise, _ = over(self._source("log_likelihood=True").log_densities)
            stats, pointwise = (
                {**stats, "lp": joint},
                _require_observed(pointwise, "log_likelihood"),
            )
            if labels.factors:
                warnings.warn(_LEFT_OUT.format(quoted(labels.factors)), stacklevel=3)
            pointwise |= {
                x: np.asarray(pointwise[x])[:, :, mask] for x, mask in labels.masks.items()
            }
        else:
            pointwise = (
                over(given) if callable(given) else None if given is False else thinned(given)
            )
        predicted = thinned(groups["posterior_predictive"])
        groups = groups | {"log_likelihood": pointwise, "posterior_predictive": predicted}
        return to_arviz((draws, stats), coords, dims, groups, labels)


def _require_observed(found: dict[str, Any], use: str) -> dict[str, Any]:
    if not found:
        raise ValueError(
            f"{use} needs an observed site, but the model has none; a factor or a Potential does "
            "not count. Give map_draws, or log_likelihood=, a function of the position instead."
        )
    return found


def _thinned(most: int | None, tree: PyTree) -> PyTree:
    def thin(leaf: Any) -> Any:
        assert most
        chains, draws = min(leaf.shape[0], most), leaf.shape[1]
        return np.asarray(leaf[:chains, :: max(math.ceil(draws / (most // chains)), 1)])

    return tree if most is None else jax.tree.map(thin, as_arrays(tree, "draws"))
