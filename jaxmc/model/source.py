"""A log density that came from a modelling language, which knows more than its value."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxmc.core.arguments import require_count
from jaxmc.core.pytrees import PyTree
from jaxmc.model.data import clean_data, unfix

#: `Result.map_draws`.
MapDraws = Callable[..., PyTree]


class Annotations(NamedTuple):
    """The observations by name, the labels along each dimension, and each variable's dimensions.

    `masks` says which entries of a site were observed, if not all. `observed` has only those.
    `factors` names the terms that belong to no variable, and so may be of prior or likelihood.
    `constants` are the inputs that are no observations.
    """

    observed: dict[str, Any]
    coords: dict[str, Any]
    dims: dict[str, list[str]]
    masks: Mapping[str, Any] = {}
    factors: Sequence[str] = ()
    constants: Mapping[str, Any] = {}


class LogDensities(NamedTuple):
    """The joint log density of a draw, and by site each observation's and each variable's terms."""

    joint: Array
    likelihood: dict[str, Array]
    prior: dict[str, Array]


class Inputs(NamedTuple):
    """What to predict for.

    `redraw` names variables that come from their prior, and `reuse` those that come from the fit,
    whatever has changed. `variables` names the sites to give, if not the observed ones.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    redraw: frozenset[str]
    reuse: frozenset[str] = frozenset()
    variables: tuple[str, ...] = ()


class Source:
    """It is called as a log density. A draw holds the model's variables on their natural scale."""

    def inputs(self) -> dict[str, Any]:
        """What `data` may replace, by name, as it was when the model was read."""
        raise NotImplementedError

    def log_densities(self, draw: dict[str, Any], data: PyTree = None) -> LogDensities:
        raise NotImplementedError

    def prior_and_likelihood(self, position: Any, data: PyTree = None) -> tuple[Array, Array]:
        """The log density in two parts. The first is that of `draw_prior`, and factors are not."""
        raise NotImplementedError

    def draw_prior(self, key: Array, count: int, data: PyTree) -> dict[str, Any]:
        """Positions from the prior, led by the draw, as part of the caller's trace."""
        raise NotImplementedError

    def labels(self, data: PyTree) -> Annotations:
        raise NotImplementedError

    def predict(self, key: Array, draws: PyTree, over: MapDraws, data: PyTree, new: Inputs) -> Any:
        """New observations for each draw."""
        raise NotImplementedError

    def predict_prior(self, key: Array, num_draws: int, data: PyTree) -> dict[str, Any]:
        raise NotImplementedError


def improper_prior(name: str) -> ValueError:
    return ValueError(
        f"The prior of {name} is improper or masked, so it cannot be drawn from and the evidence "
        "is not defined. Give it a proper prior, or use jaxmc.sample."
    )


def prior_predictive(
    key: Array, arguments: Mapping[str, Any], num_draws: int = 1000
) -> dict[str, Any]:
    """Every variable and observation of a model, drawn from its prior and led by the draw.

    Args:
        arguments: What `from_numpyro` or `from_pymc` returned.
    """
    source = arguments.get("log_density") if isinstance(arguments, Mapping) else None
    if not isinstance(source, Source):
        raise TypeError(
            "prior_predictive takes what from_numpyro or from_pymc returned. A log density alone "
            "does not say which of its terms are the prior."
        )
    data = unfix(clean_data(arguments.get("data")))
    return source.predict_prior(key, require_count("num_draws", num_draws, 1), data)
