"""The public diagnostics: check the arguments, then map a formula over every variable."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.pytrees import PyTree, is_traced, leaf_names
from jaxmc.diagnostics import formulas
from jaxmc.diagnostics.batches import map_columns
from jaxmc.diagnostics.columns import Columns
from jaxmc.diagnostics.inputs import draws_of
from jaxmc.diagnostics.primitives import Array, namespace


def rhat(x: Any) -> PyTree:
    """Rank-normalised split R-hat: near 1 when the chains agree in location and in spread.

    The usual limit of 1.01 suits chains with about 100 effective draws each. Shorter chains
    exceed it even when converged: use `nested_rhat` for those. NaN under 4 draws per chain.
    """
    return _per_scalar(formulas.rhat, draws_of(x))


def nested_rhat(x: Any, num_superchains: int) -> PyTree:
    """R-hat between groups of chains, which suits many short chains, even of one draw each.

    Consecutive chains form `num_superchains` equal groups, and those of a group should share a
    start. Draws are neither split nor ranked.
    """
    _check_count("num_superchains", num_superchains, minimum=2)
    draws = draws_of(x)
    for name, leaf in zip(leaf_names(draws), jax.tree.leaves(draws), strict=True):
        if leaf.shape[0] % num_superchains:
            raise ValueError(
                f"{name} has {leaf.shape[0]} chains, which do not form {num_superchains} equal "
                "superchains. Choose a num_superchains that divides the number of chains."
            )
    return _per_scalar(lambda columns: formulas.nested_rhat(columns, num_superchains), draws)


def ess_bulk(x: Any) -> PyTree:
    """Effective sample size of the rank-normalised draws, over all chains together.

    It takes the chains to be independent; `summary` reports those that are copies of another.
    NaN under 12 draws per chain, as are the other sizes and standard errors.
    """
    return _per_scalar(formulas.ess_bulk, draws_of(x))


def ess_tail(x: Any) -> PyTree:
    """The smaller effective sample size of the 5% and 95% quantiles.

    NaN when no draw exceeds the 95% quantile, as is common for discrete variables.
    """
    return _per_scalar(formulas.ess_tail, draws_of(x))


def mcse_mean(x: Any) -> PyTree:
    """Monte Carlo standard error of the mean."""
    return _per_scalar(formulas.mcse_mean, draws_of(x))


def mcse_sd(x: Any) -> PyTree:
    """Monte Carlo standard error of the standard deviation."""
    return _per_scalar(formulas.mcse_sd, draws_of(x))


def mcse_quantile(x: Any, prob: float) -> PyTree:
    """Monte Carlo standard error of the quantile at `prob`, a number between 0 and 1."""
    if jnp.shape(jnp.asarray(prob) if isinstance(prob, list | tuple) else prob) != ():
        raise ValueError(f"prob must be one number, got {prob}. Call once for each quantile.")
    draws = draws_of(x)
    if is_traced(prob):
        # Concrete draws have to be traced as well, since NumPy cannot index by a tracer.
        return jax.jit(_mcse_quantile)(draws, prob)
    if not 0 < prob < 1:
        raise ValueError(f"prob must lie between 0 and 1, got {prob}. For 5%, pass 0.05.")
    return _mcse_quantile(draws, float(prob))


def autocorrelation(x: Any, max_lag: int | None = None) -> PyTree:
    """Autocorrelation averaged over the chains, shaped `(lag, ...)` with lag 0 first.

    Each chain is centred on its own mean and weighs by its variance. Lags run up to and including
    `max_lag`, or as far as the chains allow.
    """
    if max_lag is not None:
        _check_count("max_lag", max_lag, minimum=0)

    def formula(columns: Columns) -> Array:
        num_lags = columns.num_draws if max_lag is None else max_lag + 1
        return formulas.autocorrelation(columns, num_lags)

    return _per_scalar(formula, draws_of(x))


def _mcse_quantile(draws: PyTree, prob: Array) -> PyTree:
    return _per_scalar(lambda columns: formulas.mcse_quantile(columns, prob), draws)


def _per_scalar(formula: Callable[[Columns], Array], draws: PyTree) -> PyTree:
    def per_leaf(leaf: Any) -> Array:
        answer = map_columns(formula, leaf)
        answer = namespace(answer).moveaxis(answer, 0, -1)
        return answer.reshape((*answer.shape[:-1], *leaf.shape[2:]))[()]

    return jax.tree.map(per_leaf, draws)


def _check_count(name: str, value: Any, minimum: int) -> None:
    if is_traced(value):
        raise TypeError(f"{name} sets a shape. Under jax.jit, pass static_argnames={name!r}.")
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
