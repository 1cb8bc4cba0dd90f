"""Ten real posteriors, with data and Stan's reference draws read from a posteriordb folder."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxmc
from benchmarks.models.model import Data, Model, Position, flatten, report_variables


def eight_schools(raw: Data) -> Model:
    def effects(p: Position) -> jax.Array:
        return p["mu"] + p["tau"] * p["z"]

    def log_density(p: Position, data: Data) -> jax.Array:
        return (
            stats.norm.logpdf(p["mu"], 0, 5)
            + stats.cauchy.logpdf(p["tau"], 0, 5)
            + stats.norm.logpdf(p["z"]).sum()
            + stats.norm.logpdf(data["y"], effects(p), data["sigma"]).sum()
        )

    return Model(
        "eight_schools",
        log_density,
        {"z": np.zeros(8), "mu": 0.0, "tau": 1.0},
        {"y": raw["y"], "sigma": raw["sigma"]},
        {"tau": jaxmc.positive},
        lambda p, data: flatten(effects(p), p["mu"], p["tau"]),
    )


def _regression(name: str, log_density: Any, num_coefficients: int, data: Data) -> Model:
    init = {"beta": np.zeros(num_coefficients), "sigma": 1.0}
    constraints = {"sigma": jaxmc.positive}
    return Model(name, log_density, init, data, constraints, report_variables("beta", "sigma"))


def _line_log_likelihood(p: Position, data: Data) -> jax.Array:
    mean = p["beta"][0] + p["beta"][1] * data["x"]
    return stats.norm.logpdf(data["y"], mean, p["sigma"]).sum()


def _linear_log_likelihood(p: Position, data: Data) -> jax.Array:
    return stats.norm.logpdf(data["y"], data["X"] @ p["beta"], p["sigma"]).sum()


def kidiq(raw: Data) -> Model:
    def log_density(p: Position, data: Data) -> jax.Array:
        return stats.cauchy.logpdf(p["sigma"], 0, 2.5) + _line_log_likelihood(p, data)

    return _regression("kidiq", log_density, 2, {"x": raw["mom_iq"], "y": raw["kid_score"]})


def earnings(raw: Data) -> Model:
    return _regression("earnings", _line_log_likelihood, 2, {"x": raw["height"], "y": raw["earn"]})


def mesquite(raw: Data) -> Model:
    area = raw["diam1"] * raw["diam2"]
    columns = [
        np.ones_like(area),
        np.log(area * raw["canopy_height"]),
        np.log(area),
        np.log(raw["diam1"] / raw["diam2"]),
        np.log(raw["total_height"]),
        np.log(raw["density"]),
        raw["group"],
    ]
    data = {"X": np.column_stack(columns), "y": np.log(raw["weight"])}
    return _regression("mesquite", _linear_log_likelihood, len(columns), data)


def sblrc(raw: Data) -> Model:
    def log_density(p: Position, data: Data) -> jax.Array:
        prior = stats.norm.logpdf(p["beta"], 0, 10).sum() + stats.norm.logpdf(p["sigma"], 0, 10)
        return prior + _linear_log_likelihood(p, data)

    return _regression("sblrc", log_density, raw["X"].shape[1], {"X": raw["X"], "y": raw["y"]})


def autoregression(raw: Data) -> Model:
    order, series = int(raw["K"]), raw["y"]
    lagged = np.column_stack([series[order - lag : -lag] for lag in range(1, order + 1)])

    def log_density(p: Position, data: Data) -> jax.Array:
        mean = p["alpha"] + data["lagged"] @ p["beta"]
        return (
            stats.norm.logpdf(p["alpha"], 0, 10)
            + stats.norm.logpdf(p["beta"], 0, 10).sum()
            + stats.cauchy.logpdf(p["sigma"], 0, 2.5)
            + stats.norm.logpdf(data["y"], mean, p["sigma"]).sum()
        )

    return Model(
        "arK",
        log_density,
        {"alpha": 0.0, "beta": np.zeros(order), "sigma": 1.0},
        {"lagged": lagged, "y": series[order:]},
        {"sigma": jaxmc.positive},
        report_variables("alpha", "beta", "sigma"),
    )


def gauss_mix(raw: Data) -> Model:
    def log_density(p: Position, data: Data) -> jax.Array:
        mu, sigma, theta = p["mu"], p["sigma"], p["theta"]
        first = jnp.log(theta) + stats.norm.logpdf(data["y"], mu[0], sigma[0])
        second = jnp.log1p(-theta) + stats.norm.logpdf(data["y"], mu[1], sigma[1])
        return (
            stats.norm.logpdf(mu, 0, 2).sum()
            + stats.norm.logpdf(sigma, 0, 2).sum()
            + stats.beta.logpdf(theta, 5, 5)
            + jnp.logaddexp(first, second).sum()
        )

    return Model(
        "low_dim_gauss_mix",
        log_density,
        {"mu": np.array([0.0, 1.0]), "sigma": np.ones(2), "theta": 0.5},
        {"y": raw["y"]},
        {"mu": jaxmc.ordered, "sigma": jaxmc.positive, "theta": jaxmc.interval(0, 1)},
        report_variables("mu", "sigma", "theta"),
    )


def squared_exponential(x: jax.Array, length_scale: jax.Array) -> jax.Array:
    return jnp.exp(-0.5 * ((x[:, None] - x) / length_scale) ** 2)


def gp_regression(raw: Data) -> Model:
    def log_density(p: Position, data: Data) -> jax.Array:
        x, y = data["x"], data["y"]
        signal = p["alpha"] ** 2 * squared_exponential(x, p["rho"])
        covariance = signal + p["sigma"] * jnp.eye(len(x))
        return (
            stats.gamma.logpdf(p["rho"], 25, scale=1 / 4)
            + stats.norm.logpdf(p["alpha"], 0, 2)
            + stats.norm.logpdf(p["sigma"], 0, 1)
            + stats.multivariate_normal.logpdf(y, jnp.zeros_like(y), covariance)
        )

    names = ("rho", "alpha", "sigma")
    return Model(
        "gp_regr",
        log_density,
        dict.fromkeys(names, 1.0),
        {"x": raw["x"], "y": raw["y"]},
        dict.fromkeys(names, jaxmc.positive),
        report_variables(*names),
    )


def garch(raw: Data) -> Model:
    # The bound on beta1 moves with alpha1, so what is sampled is its fraction of that bound.
    def beta1(p: Position) -> jax.Array:
        return (1 - p["alpha1"]) * p["fraction"]

    def log_density(p: Position, data: Data) -> jax.Array:
        def advance(variance: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
            return p["alpha0"] + p["alpha1"] * (y - p["mu"]) ** 2 + beta1(p) * variance, variance

        _, variances = jax.lax.scan(advance, data["sigma1"] ** 2, data["y"])
        log_jacobian = jnp.log1p(-p["alpha1"])
        return log_jacobian + stats.norm.logpdf(data["y"], p["mu"], jnp.sqrt(variances)).sum()

    unit = jaxmc.interval(0, 1)
    return Model(
        "garch",
        log_density,
        {"mu": 0.0, "alpha0": 1.0, "alpha1": 0.5, "fraction": 0.5},
        {"y": raw["y"], "sigma1": raw["sigma1"]},
        {"alpha0": jaxmc.positive, "alpha1": unit, "fraction": unit},
        lambda p, data: flatten(p["mu"], p["alpha0"], p["alpha1"], beta1(p)),
    )


def diamonds(raw: Data) -> Model:
    predictors = raw["X"][:, 1:]

    def log_density(p: Position, data: Data) -> jax.Array:
        mean = p["intercept"] + data["X"] @ p["b"]
        return (
            stats.norm.logpdf(p["b"]).sum()
            + stats.t.logpdf(p["intercept"], 3, 8, 10)
            + stats.t.logpdf(p["sigma"], 3, 0, 10)
            + stats.norm.logpdf(data["y"], mean, p["sigma"]).sum()
        )

    return Model(
        "diamonds",
        log_density,
        {"b": np.zeros(predictors.shape[1]), "intercept": 0.0, "sigma": 1.0},
        {"X": predictors - predictors.mean(0), "y": raw["Y"]},
        {"sigma": jaxmc.positive},
        report_variables("b", "intercept", "sigma"),
    )


# By posteriordb's DATA-MODEL name. Each report follows the order of the reference draws.
POSTERIORS = {
    "eight_schools-eight_schools_noncentered": eight_schools,
    "kidiq-kidscore_momiq": kidiq,
    "earnings-earn_height": earnings,
    "mesquite-logmesquite_logvas": mesquite,
    "sblrc-blr": sblrc,
    "arK-arK": autoregression,
    "low_dim_gauss_mix-low_dim_gauss_mix": gauss_mix,
    "gp_pois_regr-gp_regr": gp_regression,
    "garch-garch11": garch,
    "diamonds-diamonds": diamonds,
}


def _read(folder: str | Path, subfolder: str, name: str) -> Any:
    path = Path(folder) / "posterior_database" / subfolder / f"{name}.json.zip"
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(f"{name}.json"))


def read_data(folder: str | Path, name: str) -> Data:
    """One of posteriordb's data sets, every entry a float64 array."""
    return {key: np.asarray(x, float) for key, x in _read(folder, "data/data", name).items()}


def load_posterior(folder: str | Path, posterior: str) -> Model:
    model = POSTERIORS[posterior](read_data(folder, posterior.split("-")[0]))
    chains = _read(folder, "reference_posteriors/draws/draws", posterior)
    draws = np.hstack([[chain[name] for name in chains[0]] for chain in chains])
    return dataclasses.replace(model, reference_mean=draws.mean(1), reference_sd=draws.std(1))


def load(folder: str | Path) -> dict[str, Model]:
    """All ten, by short name. `folder` is the one that holds `posterior_database`."""
    models = (load_posterior(folder, posterior) for posterior in POSTERIORS)
    return {model.name: model for model in models}
