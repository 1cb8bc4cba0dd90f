"""Five classic Gibbs samplers. Each function returns keyword arguments for `jaxmc.sample`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxmc
from benchmarks.models.model import Data, Position
from jaxmc import dist

PUMPS_DATA = {
    "hours": np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5]),
    "failures": np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22]),
}
_DISASTERS_BY_YEAR = (
    "45410434063340263354531441553425223421322111130010110031"
    "03220111010100021000110233112111123300014000100000100101"
)
COAL_DATA = {"year": np.arange(1851, 1963), "disasters": np.array([*map(int, _DISASTERS_BY_YEAR)])}


def pumps(data: Data = PUMPS_DATA) -> dict[str, Any]:
    def log_density(p: Position, data: Data) -> jax.Array:
        return (
            stats.expon.logpdf(p["alpha"])
            + stats.gamma.logpdf(p["beta"], 0.1)
            + stats.gamma.logpdf(p["theta"], p["alpha"], scale=1 / p["beta"]).sum()
            + stats.poisson.logpmf(data["failures"], p["theta"] * data["hours"]).sum()
        )

    def theta(p: Position, data: Data) -> dist.Gamma:
        return dist.Gamma(p["alpha"] + data["failures"], p["beta"] + data["hours"])

    def beta(p: Position, data: Data) -> dist.Gamma:
        return dist.Gamma(0.1 + p["theta"].size * p["alpha"], 1 + p["theta"].sum())

    init = {"theta": np.ones(len(data["hours"])), "alpha": 1.0, "beta": 1.0}
    blocks = {
        "theta": jaxmc.conditional(theta),
        "alpha": jaxmc.slice_sampler(),
        "beta": jaxmc.conditional(beta),
    }
    return _arguments(log_density, init, data, blocks, dict.fromkeys(init, jaxmc.positive))


def coal_mining(data: Data = COAL_DATA) -> dict[str, Any]:
    def log_density(p: Position, data: Data) -> jax.Array:
        rate = jnp.where(data["year"] < p["switch"], p["early"], p["late"])
        prior = stats.expon.logpdf(p["early"]) + stats.expon.logpdf(p["late"])
        return prior + stats.poisson.logpmf(data["disasters"], rate).sum()

    def rate_during(years: jax.Array, data: Data) -> dist.Gamma:
        return dist.Gamma(1.0 + (years * data["disasters"]).sum(), 1.0 + years.sum())

    init = {"switch": int(np.median(data["year"])), "early": 1.0, "late": 1.0}
    blocks = {
        "early": jaxmc.conditional(lambda p, data: rate_during(data["year"] < p["switch"], data)),
        "late": jaxmc.conditional(lambda p, data: rate_during(data["year"] >= p["switch"], data)),
        "switch": jaxmc.discrete(data["year"][1:]),
    }
    constraints = {"early": jaxmc.positive, "late": jaxmc.positive}
    return _arguments(log_density, init, data, blocks, constraints)


def rats(data: Data) -> dict[str, Any]:
    """`data` has "weight", shaped (rat, visit), and "age", the days from day 22 to each visit.

    The rows of "line" are the rats' intercepts and slopes; "tau" and "tau_y" are precisions.
    """

    def residuals(p: Position, data: Data) -> jax.Array:
        return data["weight"] - p["line"][0, :, None] - p["line"][1, :, None] * data["age"]

    def log_density(p: Position, data: Data) -> jax.Array:
        return (
            stats.norm.logpdf(p["mu"], 0, 1000).sum()
            + stats.gamma.logpdf(jnp.append(p["tau"], p["tau_y"]), 1e-3, scale=1e3).sum()
            + stats.norm.logpdf(p["line"].T, p["mu"], p["tau"] ** -0.5).sum()
            + stats.norm.logpdf(residuals(p, data), 0, p["tau_y"] ** -0.5).sum()
        )

    def normal(information: jax.Array, precision: jax.Array) -> dist.Normal:
        return dist.Normal(information / precision, precision**-0.5)

    def precision_of(errors: jax.Array) -> dist.Gamma:
        return dist.Gamma(1e-3 + errors.shape[-1] / 2, 1e-3 + (errors**2).sum(-1) / 2)

    def line(p: Position, data: Data) -> dist.Normal:
        # The ages sum to zero, which makes a rat's intercept and slope independent.
        design = jnp.stack([jnp.ones_like(data["age"]), data["age"]])
        information = (p["tau"] * p["mu"])[:, None] + p["tau_y"] * design @ data["weight"].T
        return normal(information, (p["tau"] + p["tau_y"] * (design**2).sum(1))[:, None])

    def mu(p: Position, data: Data) -> dist.Normal:
        return normal(p["tau"] * p["line"].sum(1), 1e-6 + p["tau"] * len(data["weight"]))

    if not np.isclose(np.mean(data["age"]), 0, atol=1e-6):
        raise ValueError("The ages must be centred.")
    line_init = np.zeros((2, len(data["weight"])))
    init = {"line": line_init, "mu": np.zeros(2), "tau": np.ones(2), "tau_y": 1.0}
    blocks = {
        "line": jaxmc.conditional(line),
        "mu": jaxmc.conditional(mu),
        "tau": jaxmc.conditional(lambda p, data: precision_of(p["line"] - p["mu"][:, None])),
        "tau_y": jaxmc.conditional(lambda p, data: precision_of(residuals(p, data).ravel())),
    }
    constraints = {"tau": jaxmc.positive, "tau_y": jaxmc.positive}
    return _arguments(log_density, init, data, blocks, constraints)


def wells(data: Data) -> dict[str, Any]:
    """Logistic regression of "switched" on "X". The augmented joint has no closed form."""

    def omega(p: Position, data: Data) -> dist.PolyaGamma:
        return dist.PolyaGamma(1, data["X"] @ p["b"])

    def b(p: Position, data: Data) -> dist.MultivariateNormal:
        X = data["X"]
        return dist.MultivariateNormal(
            precision_matrix=(X.T * p["omega"]) @ X + jnp.eye(X.shape[1]) / 10**2,
            information_vector=X.T @ (data["switched"] - 0.5),
        )

    num_rows, num_columns = data["X"].shape
    init = {"omega": np.ones(num_rows), "b": np.zeros(num_columns)}
    blocks = {"omega": jaxmc.conditional(omega), "b": jaxmc.conditional(b)}
    arguments = _arguments(None, init, data, blocks, {"omega": jaxmc.positive})
    return arguments | {"keep": lambda p, data: {"b": p["b"]}}


def mixture(data: Data) -> dict[str, Any]:
    """Two normals with means `low < high`; a label is 1 where its "y" comes from the lower."""

    def log_joints(p: Position, data: Data) -> tuple[jax.Array, jax.Array]:
        low = jnp.log(p["theta"]) + stats.norm.logpdf(data["y"], p["low"], p["sigma"][0])
        return low, jnp.log1p(-p["theta"]) + stats.norm.logpdf(data["y"], p["high"], p["sigma"][1])

    def log_density(p: Position, data: Data) -> jax.Array:
        prior = stats.norm.logpdf(jnp.array([p["low"], p["high"], *p["sigma"]]), 0, 2).sum()
        prior += stats.beta.logpdf(p["theta"], 5, 5) + jnp.log(p["low"] < p["high"])
        return prior + jnp.where(p["label"], *log_joints(p, data)).sum()

    def label(p: Position, data: Data) -> dist.Bernoulli:
        return dist.Bernoulli(logits=jnp.subtract(*log_joints(p, data)))

    def mean(members: jax.Array, sigma: jax.Array, y: jax.Array, **bound: jax.Array) -> Any:
        precision = 1 / 2**2 + members.sum() / sigma**2
        return dist.TruncatedNormal(members @ y / sigma**2 / precision, precision**-0.5, **bound)

    def low(p: Position, data: Data) -> dist.TruncatedNormal:
        return mean(p["label"], p["sigma"][0], data["y"], high=p["high"])

    def high(p: Position, data: Data) -> dist.TruncatedNormal:
        return mean(1 - p["label"], p["sigma"][1], data["y"], low=p["low"])

    def theta(p: Position, data: Data) -> dist.Beta:
        return dist.Beta(5.0 + p["label"].sum(), 5.0 + (1 - p["label"]).sum())

    kept = {"low": -1.0, "high": 1.0, "sigma": np.ones(2), "theta": 0.5}
    init = kept | {"label": np.zeros(len(data["y"]), int)}
    blocks = {draw.__name__: jaxmc.conditional(draw) for draw in (label, low, high, theta)}
    blocks["sigma"] = jaxmc.random_walk()
    constraints = {
        "label": jaxmc.integers(0, 1),
        "sigma": jaxmc.positive,
        "theta": jaxmc.interval(0, 1),
    }
    arguments = _arguments(log_density, init, data, blocks, constraints)
    return arguments | {"keep": lambda p, data: {name: p[name] for name in kept}}


def _arguments(
    log_density: Any, init: Position, data: Data, blocks: dict, constraints: dict
) -> dict[str, Any]:
    return {
        "log_density": log_density,
        "init": init,
        "data": data,
        "kernel": jaxmc.gibbs(blocks),
        "constraints": constraints,
    }


def rats_data(raw: Data) -> Data:
    """From posteriordb's `rats_data`, which has one row per weighing."""
    weight = raw["y"][np.lexsort((raw["x"], raw["rat"]))].reshape(int(raw["N"]), -1)
    return {"weight": weight, "age": np.unique(raw["x"]) - 22}


def wells_data(raw: Data) -> Data:
    """From posteriordb's `wells_data`."""
    columns = [np.ones_like(raw["dist"]), raw["dist"] / 100, raw["arsenic"]]
    return {"X": np.column_stack(columns), "switched": raw["switched"]}


class Answer(NamedTuple):
    mean: Any
    sd: Any = None


# For the real data. Rats come from 200,000 JAGS draws and the rest from sums or quadrature.
# The mixture's answer is posteriordb's `low_dim_gauss_mix`.
ANSWERS = {
    "pumps": {
        "alpha": Answer(0.6972),
        "beta": Answer(0.9268),
        "theta": Answer(
            [0.0598, 0.1018, 0.0892, 0.1158, 0.6013, 0.6094, 0.8925, 0.8925, 1.5863, 1.9898]
        ),
    },
    "coal_mining": {
        "switch": Answer(1891.071),
        "switch_is_1892": Answer(0.2450),
        "early": Answer(3.0642),
        "late": Answer(0.9224),
    },
    "rats": {"mu": Answer([242.66, 6.186], [2.74, 0.108]), "sigma": Answer(6.089, 0.465)},
    "wells": {"b": Answer([0.0022, -0.8987, 0.4620], [0.0795, 0.1044, 0.0414])},
}


def with_derived(draws: Mapping[str, Any]) -> dict[str, Any]:
    """`draws` plus the quantities that `ANSWERS` names and the samplers do not hold."""
    derived = {}
    if "switch" in draws:
        derived["switch_is_1892"] = draws["switch"] == 1892
    if "tau_y" in draws:
        derived["sigma"] = draws["tau_y"] ** -0.5
    return {**draws, **derived}
