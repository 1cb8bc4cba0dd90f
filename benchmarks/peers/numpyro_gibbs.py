"""The Gibbs models that NumPyro has a kernel for: NUTS with some sites drawn another way."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import sample
from numpyro.infer import MCMC, NUTS, DiscreteHMCGibbs, HMCGibbs, init_to_value

from benchmarks.models.model import Data, Position
from benchmarks.timing import Timed, time_jitted

NUM_WARMUP, NUM_DRAWS = 500, 10_000


def pumps(data: Data) -> tuple[Any, Callable]:
    def model() -> None:
        alpha, beta = sample("alpha", dist.Exponential(1)), sample("beta", dist.Gamma(0.1, 1))
        theta = sample("theta", dist.Gamma(alpha, beta).expand(data["hours"].shape))
        sample("failures", dist.Poisson(theta * data["hours"]), obs=data["failures"])

    def draw_theta(rng_key: jax.Array, gibbs_sites: Position, hmc_sites: Position) -> Position:
        shape, rate = hmc_sites["alpha"] + data["failures"], hmc_sites["beta"] + data["hours"]
        return {"theta": dist.Gamma(shape, rate).sample(rng_key)}

    return HMCGibbs(NUTS(model, dense_mass=True), draw_theta, ["theta"]), dict


def coal_mining(data: Data) -> tuple[Any, Callable]:
    candidates = data["year"][1:]

    def model() -> None:
        switch = candidates[sample("index", dist.Categorical(logits=jnp.zeros(len(candidates))))]
        early, late = sample("early", dist.Gamma(1, 1)), sample("late", dist.Gamma(1, 1))
        rate = jnp.where(data["year"] < switch, early, late)
        sample("disasters", dist.Poisson(rate), obs=data["disasters"])

    def rename(draws: Position) -> Position:
        return {"switch": candidates[draws.pop("index")], **draws}

    return DiscreteHMCGibbs(NUTS(model)), rename


def mixture(data: Data) -> tuple[Any, Callable]:
    def model() -> None:
        mu = sample("mu", dist.Normal(0, 2).expand([2]))
        sigma = sample("sigma", dist.HalfNormal(2).expand([2]))
        theta = sample("theta", dist.Beta(5, 5))
        low = sample("label", dist.Bernoulli(theta).expand(data["y"].shape))
        component = dist.Normal(jnp.where(low, mu[0], mu[1]), jnp.where(low, sigma[0], sigma[1]))
        sample("y", component, obs=data["y"])

    def draw_labels(rng_key: jax.Array, gibbs_sites: Position, hmc_sites: Position) -> Position:
        low, high = dist.Normal(hmc_sites["mu"], hmc_sites["sigma"]).log_prob(data["y"][:, None]).T
        logits = jax.scipy.special.logit(hmc_sites["theta"]) + low - high
        return {"label": dist.Bernoulli(logits=logits).sample(rng_key)}

    def rename(draws: Position) -> Position:
        low, high = jnp.unstack(draws["mu"], axis=-1)
        return {"low": low, "high": high, "sigma": draws["sigma"], "theta": draws["theta"]}

    # As in JAGS, the means start apart in place of being ordered.
    apart = init_to_value(values={"mu": jnp.array([-3.0, 3.0]), "sigma": jnp.ones(2), "theta": 0.5})
    return HMCGibbs(NUTS(model, init_strategy=apart), draw_labels, ["label"]), rename


KERNELS = {build.__name__: build for build in (pumps, coal_mining, mixture)}


def run(name: str, data: Data) -> Timed:
    kernel, rename = KERNELS[name](jax.device_put(data))

    def one_chain(key: jax.Array) -> Position:
        mcmc = MCMC(kernel, num_warmup=NUM_WARMUP, num_samples=NUM_DRAWS, progress_bar=False)
        mcmc.run(key)
        return rename(mcmc.get_samples(group_by_chain=True))

    return time_jitted(one_chain, jax.random.key(0))
