"""Samplers inside pipelines: 10,000 fits, chains in a training loop, and the cost of a gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats

import jaxmc
from benchmarks import peers, tables
from benchmarks.models import spectra, textbook
from benchmarks.models.model import Data, Position
from benchmarks.options import Options
from benchmarks.peers import pipelines
from benchmarks.processes import in_new_process, peak_megabytes
from benchmarks.scoring import worst_ess
from benchmarks.timing import time_in_turns, time_once
from jaxmc import diagnostics

NUM_PIXELS, NUM_PILOT_PIXELS, NUM_PILOT_DRAWS = 10_000, 250, 1000
NUM_DATA, NUM_LOOP_STEPS, NUM_WATCHED = 256, 500, 16
LATENT_SIZES = {2: 5, 5: 20, 16: 64}


def median_ess(draws: Position) -> float:
    """Over the pixels, of the least bulk or tail ESS of draws shaped (pixel, chain, draw)."""
    columns = [np.moveaxis(x[:1000], 0, 2) for x in draws.values()]
    each = [ess(x) for x in columns for ess in (diagnostics.ess_bulk, diagnostics.ess_tail)]
    return float(np.median(np.nan_to_num(np.min(each, 0))))


def fit_spectra(count: int, num_nuts_draws: int | None) -> dict[str, Any]:
    """With jaxmc, or with so many draws of BlackJAX's NUTS, which has no verdict."""
    arguments = spectra.arguments(count)
    if num_nuts_draws is None:
        call = partial(jaxmc.sample_many, jax.random.key(0), **arguments, progress=False)
        result, seconds, _ = time_once(call)
        draws, is_ok = result.draws, result.ok
    else:
        call = pipelines.nuts_on_spectra(arguments["data"], num_nuts_draws)
        (draws, seconds, _), is_ok = time_once(call), np.ones(count, bool)
    peak, is_wrong = peak_megabytes(), spectra.are_wrong(draws["centre"], arguments["data"])
    return {
        "sampler": "BlackJAX NUTS" if num_nuts_draws else "jaxmc",
        "seconds, with compiling": seconds,
        "peak MB": peak,
        "median ESS": median_ess(draws),
        "ok, %": 100 * is_ok.mean(),
        "ok and wrong, %": 100 * (is_ok & is_wrong).mean(),
    }


def many_fits() -> list[dict[str, Any]]:
    """An untimed pilot finds how many draws give the peer the same median ESS."""
    ours = in_new_process(fit_spectra, NUM_PIXELS, None)
    pilot = in_new_process(fit_spectra, NUM_PILOT_PIXELS, NUM_PILOT_DRAWS)
    num_draws = round(NUM_PILOT_DRAWS * ours["median ESS"] / pilot["median ESS"])
    return [ours, in_new_process(fit_spectra, NUM_PIXELS, num_draws)]


def factor_log_density(z: jax.Array, data: tuple[jax.Array, jax.Array]) -> jax.Array:
    loadings, x = data
    return -(z @ z + ((x - loadings @ z) ** 2).sum()) / 2


def loop_cost(num_latent: int, num_observed: int) -> dict[str, Any]:
    """A chain for each datum of a factor model. The last draws are set against the exact answer."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(num_observed, num_latent)) / 2
    xs = rng.normal(size=(NUM_DATA, num_latent)) @ loadings.T
    xs += rng.normal(size=xs.shape)
    precision = np.eye(num_latent) + loadings.T @ loadings
    means = np.linalg.solve(precision, loadings.T @ xs.T).T
    # The peer is given the exact posterior's scale, and stops short of half a period in it.
    step_size = 0.45 / np.sqrt(np.linalg.eigvalsh(precision)[-1])

    def loop(init: Callable, step: Callable, data: Any, key: jax.Array) -> Any:
        def sweep(states: Any, key: jax.Array) -> Any:
            keys = jax.random.split(key, NUM_DATA)
            states = jax.vmap(step, (0, 0, (None, 0)))(keys, states, data)
            return states, states.position.reshape(NUM_DATA, -1)[:NUM_WATCHED]

        keys = jax.random.split(key, NUM_DATA + NUM_LOOP_STEPS)
        start = jax.vmap(init, (0, None, (None, 0)))(keys[:NUM_DATA], jnp.zeros(num_latent), data)
        return lax.scan(sweep, start, keys[NUM_DATA:])[1]

    samplers = {
        "jaxmc": jaxmc.persistent(factor_log_density, num_chains=1),
        "BlackJAX": pipelines.five_step_hmc(factor_log_density, step_size),
    }
    data = jnp.asarray(loadings), jnp.asarray(xs)
    runs = time_in_turns([partial(loop, *x) for x in samplers.values()], data, jax.random.key(0))
    row: dict[str, Any] = {"latent numbers": num_latent}
    for name, run in zip(samplers, runs, strict=True):
        errors = (np.asarray(run.value)[100:] - means[:NUM_WATCHED]).swapaxes(0, 1)
        whitened = errors @ np.linalg.cholesky(precision)
        row[f"{name} µs"] = 1e6 * run.seconds / NUM_LOOP_STEPS
        row[f"{name} compile s"] = run.compile_seconds
        row[f"{name} ESS per step"] = float(worst_ess(errors) / errors[..., 0].size)
        row[f"{name} rms, 1 if right"] = float(np.sqrt((whitened**2).mean()))
    return row | {"jaxmc's speed": tables.format_ratio(runs[1].seconds / runs[0].seconds)}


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
    if peers.installed("blackjax"):
        for measure in options.select({"spectra": many_fits}).values():
            tables.print_table(measure())
        for sizes in options.select({"loop": LATENT_SIZES}).values():
            tables.print_table([loop_cost(*pair) for pair in sizes.items()])
    cases = options.select({f.__name__: f for f in (poisson_gradient, regression_gradient)})
    tables.print_table([{"case": name} | gradient_cost(*case()) for name, case in cases.items()])
