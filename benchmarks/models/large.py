"""Targets with many dimensions or much data, on seeded simulated data."""

from collections.abc import Collection
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy import signal, special

import jaxmc
from benchmarks.models.model import Data, Model, Position, flatten, report_variables
from benchmarks.models.references import with_reference


def rotated_gaussian(dimension: int = 100, condition: float = 1e5) -> Model:
    """The covariance has log-spaced eigenvalues, the largest `condition` times the smallest."""
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(dimension, dimension)))
    scales = np.geomspace(condition**-0.25, condition**0.25, dimension)

    def log_density(p: Position, data: Data) -> jax.Array:
        return stats.norm.logpdf(p["x"] @ data["rotation"], 0, data["scales"]).sum()

    return Model(
        "rotated_gaussian",
        log_density,
        {"x": np.zeros(dimension)},
        {"rotation": rotation, "scales": scales},
        {},
        report_variables("x"),
        reference_mean=np.zeros(dimension),
        reference_sd=np.linalg.norm(rotation * scales, axis=1),
    )


def independent_gaussian(dimension: int) -> Model:
    """Data and work are linear in the dimension, so any faster growth is the sampler's."""
    scales = np.geomspace(0.5, 2, dimension)

    def log_density(p: Position, data: Data) -> jax.Array:
        return stats.norm.logpdf(p["x"], 0, data["scales"]).sum()

    return Model(
        "independent_gaussian",
        log_density,
        {"x": np.zeros(dimension)},
        {"scales": scales},
        {},
        report_variables("x"),
        reference_mean=np.zeros(dimension),
        reference_sd=scales,
    )


def stochastic_volatility(num_days: int = 2500) -> Model:
    """Non-centred AR(1) log variance, parameterised as in Inference Gym."""
    rng = np.random.default_rng(1)
    true_path = signal.lfilter([0.25], [1, -0.95], rng.normal(size=num_days))
    returns = rng.normal(0, np.exp((1 + true_path) / 2))

    def log_variance(p: Position) -> jax.Array:
        def advance(previous: jax.Array, shock: jax.Array) -> tuple[jax.Array, jax.Array]:
            current = p["persistence"] * previous + shock
            return current, current

        shocks = p["shock_scale"] * p["z"]
        first = shocks[0] / jnp.sqrt(1 - p["persistence"] ** 2)
        _, rest = jax.lax.scan(advance, first, shocks[1:])
        return p["level"] + flatten(first, rest)

    def log_density(p: Position, data: Data) -> jax.Array:
        return (
            stats.beta.logpdf((p["persistence"] + 1) / 2, 20, 1.5)
            + stats.cauchy.logpdf(p["level"], 0, 5)
            + stats.cauchy.logpdf(p["shock_scale"], 0, 2)
            + stats.norm.logpdf(p["z"]).sum()
            + stats.norm.logpdf(data["returns"], 0, jnp.exp(log_variance(p) / 2)).sum()
        )

    return Model(
        "stochastic_volatility",
        log_density,
        {"persistence": 0.0, "level": 0.0, "shock_scale": 1.0, "z": np.zeros(num_days)},
        {"returns": returns},
        {"persistence": jaxmc.interval(-1, 1), "shock_scale": jaxmc.positive},
        lambda p, data: flatten(p["persistence"], p["level"], p["shock_scale"], log_variance(p)),
    )


def bernoulli_log_likelihood(outcomes: jax.Array, logits: jax.Array) -> jax.Array:
    return (outcomes * logits - jax.nn.softplus(logits)).sum()


def logistic_regression(num_rows: int = 1000, num_columns: int = 25) -> Model:
    rng = np.random.default_rng(2)
    # A factor shared by the predictors correlates them, as in real tables.
    predictors = rng.normal(size=(num_rows, num_columns)) + 0.6 * rng.normal(size=(num_rows, 1))
    predictors[:, 0] = 1
    outcomes = rng.binomial(1, special.expit(predictors @ rng.normal(0, 0.4, num_columns)))

    def log_density(p: Position, data: Data) -> jax.Array:
        prior = stats.norm.logpdf(p["beta"]).sum()
        return prior + bernoulli_log_likelihood(data["y"], data["X"] @ p["beta"])

    return Model(
        "logistic_regression",
        log_density,
        {"beta": np.zeros(num_columns)},
        {"X": predictors, "y": outcomes},
        {},
        report_variables("beta"),
    )


def load(folder: str | Path, only: Collection[str] = ()) -> dict[str, Model]:
    """The three targets, or `only` those named, with references cached in `folder`."""
    builders = {
        "rotated_gaussian": rotated_gaussian,
        "stochastic_volatility": lambda: with_reference(
            stochastic_volatility(), folder, num_draws=4000, target_acceptance=0.85
        ),
        "logistic_regression": lambda: with_reference(logistic_regression(), folder),
    }
    return {name: build() for name, build in builders.items() if not only or name in only}
