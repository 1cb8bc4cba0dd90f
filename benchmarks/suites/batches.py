"""Samplers inside JAX programs: 1,000 data sets in one call, and the cost of a gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxmc
from benchmarks import peers, tables
from benchmarks.models import textbook
from benchmarks.models.model import Data, Moments, Position, compare, moments
from benchmarks.options import Options
from benchmarks.scoring import Score, score
from benchmarks.timing import time_in_turns, time_jitted

NUM_DATA_SETS, NUM_ROWS, NUM_COEFFICIENTS = 1000, 30, 3
# The worst of 4,000 variables is right only at an ESS of several thousand. Both samplers keep
# the same number of draws; NumPyro takes them from one chain, so that it warms up only once.
NUM_CHAINS, NUM_DRAWS, NUMPYRO_WARMUP = 32, 500, 500


def regression_log_density(p: Position, data: Data) -> jax.Array:
    return stats.norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum()


def simulate_regressions() -> tuple[Data, Moments]:
    """Data sets of very different scales, with the exact moments of (beta, sigma) in each."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(NUM_DATA_SETS, NUM_ROWS, NUM_COEFFICIENTS))
    X[..., 0] = 1
    signal = np.einsum("snk,sk->sn", X, rng.normal(size=(NUM_DATA_SETS, NUM_COEFFICIENTS)))
    y = rng.normal(signal, rng.lognormal(0, 1, (NUM_DATA_SETS, 1)))
    mean, sd = textbook.flat_regression_moments(X, y)
    return {"X": X, "y": y}, (mean.ravel(), sd.ravel())


def fit_with_jaxmc(key: jax.Array, data: Data) -> Position:
    return jaxmc.sample(
        key,
        regression_log_density,
        {"beta": jnp.zeros(NUM_COEFFICIENTS), "sigma": 1.0},
        data=data,
        constraints={"sigma": jaxmc.positive},
        num_chains=NUM_CHAINS,
        num_draws=NUM_DRAWS,
    ).draws


def fit_with_numpyro(key: jax.Array, data: Data) -> Position:
    from numpyro.infer import MCMC, NUTS

    def natural(flat: jax.Array) -> Position:
        return {"beta": flat[..., :-1], "sigma": jnp.exp(flat[..., -1])}

    kernel = NUTS(potential_fn=lambda flat: -regression_log_density(natural(flat), data) - flat[-1])
    num_draws = NUM_CHAINS * NUM_DRAWS
    mcmc = MCMC(kernel, num_warmup=NUMPYRO_WARMUP, num_samples=num_draws, progress_bar=False)
    mcmc.run(key, init_params=jnp.zeros(NUM_COEFFICIENTS + 1))
    return natural(mcmc.get_samples(group_by_chain=True))


def score_fits(fits: dict[str, Callable]) -> dict[str, Score]:
    data, exact = simulate_regressions()
    keys, scores = jax.random.split(jax.random.key(0), NUM_DATA_SETS), {}
    for name, fit in fits.items():
        timed = time_jitted(jax.vmap(fit), keys, jax.device_put(data))
        values = np.concatenate([timed.value["beta"], timed.value["sigma"][..., None]], -1)
        values = np.moveaxis(values, 0, 2).reshape(*values.shape[1:3], -1)
        scores[name] = score(values, timed, compare(moments(values), exact))
    return scores


def poisson_gradient() -> tuple[Callable, Position, Data, np.ndarray]:
    """The derivative of the mean rate with respect to the prior's shape and rate."""
    counts = textbook.poisson_rate().data["counts"]

    def log_density(p: Position, prior: jax.Array) -> jax.Array:
        log_prior = stats.gamma.logpdf(p["x"][0], prior[0], scale=1 / prior[1])
        return log_prior + stats.poisson.logpmf(counts, p["x"][0]).sum()

    exact = np.array([1 / 52, -(5 + counts.sum()) / 52**2])
    return log_density, {"x": jnp.full(1, 3.0)}, jnp.array([5.0, 2.0]), exact


def regression_gradient() -> tuple[Callable, Position, Data, np.ndarray]:
    """The derivative of the mean of the first of 50 coefficients with respect to each response."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 50)), rng.normal(size=200)

    def log_density(p: Position, y: jax.Array) -> jax.Array:
        return stats.norm.logpdf(p["x"]).sum() + stats.norm.logpdf(y, X @ p["x"]).sum()

    exact = np.linalg.solve(X.T @ X + np.eye(50), X.T)[0]
    return log_density, {"x": jnp.zeros(50)}, jnp.asarray(y), exact


def gradient_cost(log_density: Callable, init: Position, data: Any, exact: Any) -> dict[str, Any]:
    def draw(data: Any, key: jax.Array) -> Position:
        return jaxmc.sample(key, log_density, init, data=data).draws

    def mean(data: Any, key: jax.Array) -> jax.Array:
        return jaxmc.expectation(key, lambda p, data: p["x"][0], log_density, init, data=data)

    functions = draw, mean, jax.value_and_grad(mean)
    sampling, value, gradient = time_in_turns(functions, data, jax.random.key(0))
    return {
        "gradient compile s": gradient.compile_seconds,
        "sample s": sampling.seconds,
        "expectation s": value.seconds,
        "with gradient s": gradient.seconds,
        "gradient / sample": gradient.seconds / sampling.seconds,
        "relative error": float(np.linalg.norm(gradient.value[1] - exact) / np.linalg.norm(exact)),
    }


def main(options: Options) -> None:
    fits = {"jaxmc": fit_with_jaxmc}
    if peers.installed("numpyro"):
        fits["NumPyro NUTS"] = fit_with_numpyro
    tables.compare(options.select({"regressions": fits}), score_fits)
    cases = options.select({f.__name__: f for f in (poisson_gradient, regression_gradient)})
    tables.print_table([{"case": name} | gradient_cost(*case()) for name, case in cases.items()])
