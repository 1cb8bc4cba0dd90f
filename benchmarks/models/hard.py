"""Awkward posteriors in the style of other posteriordb entries, on seeded simulated data."""

from collections.abc import Collection
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy import signal, special

import jaxmc
from benchmarks.models.large import bernoulli_log_likelihood
from benchmarks.models.model import Data, Model, Position, flatten, report_variables
from benchmarks.models.posteriordb import squared_exponential
from benchmarks.models.references import with_reference
from benchmarks.models.textbook import flat_regression_moments


def latent_gp(rng: np.random.Generator) -> Model:
    """Large counts pin the latent values, which bends the non-centred posterior sharply."""
    x = np.linspace(-10, 10, 11)
    counts = rng.poisson(np.exp(2.9 + 1.5 * np.cos((x - 7) / 2.6)))

    def log_rate(p: Position, data: Data) -> jax.Array:
        # The jitter is about the least that float32 can factorise at every plausible rho.
        correlation = squared_exponential(data["x"], p["rho"]) + 1e-5 * jnp.eye(len(x))
        return p["alpha"] * jnp.linalg.cholesky(correlation) @ p["z"]

    def log_density(p: Position, data: Data) -> jax.Array:
        return (
            stats.gamma.logpdf(p["rho"], 25, scale=1 / 4)
            + stats.norm.logpdf(p["alpha"], 0, 2)
            + stats.norm.logpdf(p["z"]).sum()
            + stats.poisson.logpmf(data["counts"], jnp.exp(log_rate(p, data))).sum()
        )

    return Model(
        "latent_gp",
        log_density,
        {"rho": 1.0, "alpha": 1.0, "z": np.zeros(len(x))},
        {"x": x, "counts": counts},
        {"rho": jaxmc.positive, "alpha": jaxmc.positive},
        lambda p, data: flatten(p["rho"], p["alpha"], log_rate(p, data)),
    )


def hidden_markov(rng: np.random.Generator) -> Model:
    chance_of_high, states = (0.33, 0.92), [0]
    for _ in range(99):
        states.append(rng.binomial(1, chance_of_high[states[-1]]))
    y = rng.normal(np.array([3.0, 9.0])[states])

    def log_density(p: Position, data: Data) -> jax.Array:
        log_transition = jnp.log(jnp.stack([p["from_low"], p["from_high"]]))
        log_emission = stats.norm.logpdf(data["y"][:, None], p["mu"])

        def forward(log_joint: jax.Array, emission: jax.Array) -> tuple[jax.Array, None]:
            return jax.nn.logsumexp(log_joint[:, None] + log_transition, 0) + emission, None

        log_joint, _ = jax.lax.scan(forward, log_emission[0], log_emission[1:])
        prior = stats.norm.logpdf(p["mu"], jnp.array([3.0, 10.0])).sum()
        return prior + jax.nn.logsumexp(log_joint)

    return Model(
        "hidden_markov",
        log_density,
        {"from_low": np.full(2, 0.5), "from_high": np.full(2, 0.5), "mu": np.array([1.0, 2.0])},
        {"y": y},
        {"from_low": jaxmc.simplex, "from_high": jaxmc.simplex, "mu": jaxmc.positive_ordered},
        report_variables("from_low", "from_high", "mu"),
    )


def arma(rng: np.random.Generator) -> Model:
    """Beyond |theta| = 1 the residuals explode, and chains that start there tend to stick."""
    y = signal.lfilter([1, -0.05], [1, -0.95], rng.normal(0, 0.17, 200))

    def log_density(p: Position, data: Data) -> jax.Array:
        def advance(last: tuple, y: jax.Array) -> tuple[tuple, jax.Array]:
            last_y, last_residual = last
            residual = y - (p["mu"] + p["phi"] * last_y + p["theta"] * last_residual)
            return (y, residual), residual

        _, residuals = jax.lax.scan(advance, (p["mu"], jnp.zeros_like(p["mu"])), data["y"])
        return (
            stats.norm.logpdf(p["mu"], 0, 10)
            + stats.norm.logpdf(p["phi"], 0, 2)
            + stats.norm.logpdf(p["theta"], 0, 2)
            + stats.cauchy.logpdf(p["sigma"], 0, 2.5)
            + stats.norm.logpdf(residuals, 0, p["sigma"]).sum()
        )

    init = {"mu": 0.0, "phi": 0.0, "theta": 0.0, "sigma": 1.0}
    constraints = {"sigma": jaxmc.positive}
    return Model("arma", log_density, init, {"y": y}, constraints, report_variables(*init))


def radon(rng: np.random.Generator) -> Model:
    """Varying intercepts and slopes for 85 counties of very unequal size."""
    num_counties, num_homes = 85, 919
    weights = rng.lognormal(0, 1.1, num_counties)
    county = np.sort(rng.choice(num_counties, num_homes, p=weights / weights.sum()))
    floor = rng.binomial(1, 0.17, num_homes).astype(float)
    intercept, slope = rng.normal([[1.5], [-0.65]], [[0.33], [0.25]], (2, num_counties))
    y = rng.normal(intercept[county] + slope[county] * floor, 0.73)

    def coefficients(p: Position) -> jax.Array:
        return p["mu"][:, None] + p["tau"][:, None] * p["z"]

    def log_density(p: Position, data: Data) -> jax.Array:
        intercept, slope = coefficients(p)
        mean = intercept[data["county"]] + slope[data["county"]] * data["floor"]
        return (
            stats.norm.logpdf(p["mu"], 0, 10).sum()
            + stats.norm.logpdf(p["tau"]).sum()
            + stats.norm.logpdf(p["sigma"])
            + stats.norm.logpdf(p["z"]).sum()
            + stats.norm.logpdf(data["y"], mean, p["sigma"]).sum()
        )

    return Model(
        "radon",
        log_density,
        {"mu": np.zeros(2), "tau": np.ones(2), "sigma": 1.0, "z": np.zeros((2, num_counties))},
        {"county": county, "floor": floor, "y": y},
        {"tau": jaxmc.positive, "sigma": jaxmc.positive},
        lambda p, data: flatten(p["mu"], p["tau"], p["sigma"], coefficients(p)),
    )


def growth_curve(rng: np.random.Generator) -> Model:
    """Length against age, as for dugongs: the asymptote and the rate form a curved ridge."""
    age = np.geomspace(1, 31.5, 27) / 2 + np.linspace(1, 31.5, 27) / 2
    length = rng.normal(2.65 - 0.97 * 0.86**age, 0.08)

    def log_density(p: Position, data: Data) -> jax.Array:
        mean = p["alpha"] - p["beta"] * p["rate"] ** data["age"]
        return (
            stats.norm.logpdf(p["alpha"], 0, 1000)
            + stats.norm.logpdf(p["beta"], 0, 1000)
            + stats.gamma.logpdf(p["precision"], 1e-4, scale=1e4)
            + stats.norm.logpdf(data["length"], mean, p["precision"] ** -0.5).sum()
        )

    init = {"alpha": 0.0, "beta": 0.0, "rate": 0.75, "precision": 1.0}
    return Model(
        "growth_curve",
        log_density,
        init,
        {"age": age, "length": length},
        {"rate": jaxmc.interval(0.5, 1), "precision": jaxmc.positive},
        report_variables(*init),
    )


def uncentred_trend(rng: np.random.Generator) -> Model:
    """A predictor near 4,000 correlates intercept and slope at -0.99999, as in kilpisjarvi."""
    year = np.arange(3952.0, 4014.0)
    temperature = rng.normal(9.3 + 0.02 * (year - year.mean()), 1.1)

    def log_density(p: Position, data: Data) -> jax.Array:
        mean = p["alpha"] + p["beta"] * data["year"]
        return (
            stats.norm.logpdf(p["alpha"], 9.3, 100)
            + stats.norm.logpdf(p["beta"], 0, 1 / 30)
            + stats.norm.logpdf(data["temperature"], mean, p["sigma"]).sum()
        )

    init = {"alpha": 0.0, "beta": 0.0, "sigma": 1.0}
    return Model(
        "uncentred_trend",
        log_density,
        init,
        {"year": year, "temperature": temperature},
        {"sigma": jaxmc.positive},
        report_variables(*init),
    )


def item_response(rng: np.random.Generator) -> Model:
    """Two-parameter logistic model of 20 items and 100 people, with centred hierarchies."""
    num_items, num_people = 20, 100
    slope, difficulty = rng.lognormal(0, 0.6, (num_items, 1)), rng.normal(0, 1, (num_items, 1))
    correct = rng.binomial(1, special.expit(slope * (rng.normal(size=num_people) - difficulty)))

    def log_density(p: Position, data: Data) -> jax.Array:
        logits = jnp.exp(p["log_slope"])[:, None] * (p["ability"] - p["difficulty"][:, None])
        return (
            stats.norm.logpdf(p["mean_difficulty"], 0, 5)
            + stats.cauchy.logpdf(p["scales"], 0, 2).sum()
            + stats.norm.logpdf(p["ability"], 0, p["scales"][0]).sum()
            + stats.norm.logpdf(p["log_slope"], 0, p["scales"][1]).sum()
            + stats.norm.logpdf(p["difficulty"], p["mean_difficulty"], p["scales"][2]).sum()
            + bernoulli_log_likelihood(data["correct"], logits)
        )

    init = {
        "mean_difficulty": 0.0,
        "scales": np.ones(3),
        "log_slope": np.zeros(num_items),
        "difficulty": np.zeros(num_items),
        "ability": np.zeros(num_people),
    }
    data, constraints = {"correct": correct}, {"scales": jaxmc.positive}
    return Model("item_response", log_density, init, data, constraints, report_variables(*init))


def interactions(rng: np.random.Generator) -> Model:
    """Raw predictors and their products: posterior scales run from about 1e-4 to 1e4."""
    num_rows = 500
    male = rng.binomial(1, 0.45, num_rows)
    height, wealth = rng.normal(64 + 6 * male, 2.7), rng.lognormal(11, 0.8, num_rows)
    columns = [np.ones(num_rows), height, male, wealth, height * male, height * wealth]
    predictors = np.column_stack(columns)
    income = rng.normal(predictors @ [-2e4, 550, -1e4, 0.05, 300, 1e-3], 1.8e4)

    def log_density(p: Position, data: Data) -> jax.Array:
        return stats.norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum()

    init = {"beta": np.zeros(len(columns)), "sigma": 1.0}
    data, constraints = {"X": predictors, "y": income}, {"sigma": jaxmc.positive}
    # NumPyro does not converge here, but the answer has a closed form.
    exact = flat_regression_moments(predictors, income)
    report = report_variables(*init)
    return Model("interactions", log_density, init, data, constraints, report, *exact)


BUILDERS = (
    latent_gp,
    hidden_markov,
    arma,
    radon,
    growth_curve,
    uncentred_trend,
    item_response,
    interactions,
)


def load(folder: str | Path, only: Collection[str] = ()) -> dict[str, Model]:
    """All the models, or `only` those named, with references cached in `folder`."""
    models = (build(np.random.default_rng(0)) for build in BUILDERS)
    return {m.name: with_reference(m, folder) for m in models if not only or m.name in only}
