"""Targets with exact answers, and a comparison whose tolerance is the Monte Carlo error."""

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxmc

COUNTS = np.random.default_rng(0).poisson(5, 50)
POISSON_MEAN = (5 + COUNTS.sum()) / 52
POISSON_SD = np.sqrt(5 + COUNTS.sum()) / 52


def poisson_rate(p, counts):
    prior = stats.gamma.logpdf(p["rate"], 5, scale=1 / 2)
    return prior + stats.poisson.logpmf(counts, p["rate"]).sum()


def two_modes(p):
    """E[x] = E[y] = 1.85997, sd 1.66587 and E[xy] = 1.13158, by quadrature."""
    x, y = p["x"], p["y"]
    return -(x**2 * y**2 + x**2 + y**2 - 8 * x - 8 * y) / 2


def two_modes_given(other):
    return lambda p: jaxmc.dist.Normal(4 / (1 + p[other] ** 2), (1 + p[other] ** 2) ** -0.5)


def skewed_pair(p):
    """scale ~ Gamma(3, 2) and x ~ Normal(2 scale, 0.7): skewed, and correlated at 0.93."""
    return 2 * jnp.log(p["scale"]) - 2 * p["scale"] + stats.norm.logpdf(p["x"], 2 * p["scale"], 0.7)


SKEWED_PAIR = {
    "log_density": skewed_pair,
    "init": {"scale": 1.0, "x": 0.0},
    "constraints": {"scale": jaxmc.positive},
}


def z_score(values, expected):
    """The worst error of the mean of (chain, draw, ...) values, in standard errors."""
    means = np.asarray(values, np.float64).mean(1)
    error = means.std(0, ddof=1) / np.sqrt(len(means))
    return np.max(np.abs(means.mean(0) - expected) / error)


def assert_mean(values, expected, most_z=4.5):
    assert z_score(values, expected) < most_z, (np.mean(values, (0, 1)), expected)


def assert_moments(values, mean, sd):
    assert_mean(values, mean)
    assert_mean((np.asarray(values, np.float64) - mean) ** 2, np.square(sd))


def assert_skewed_pair(result):
    scale, x = result.draws["scale"], result.draws["x"]
    assert_moments(scale, 1.5, np.sqrt(0.75))
    assert_moments(x, 3.0, np.sqrt(3.49))
    assert_mean(scale * x, 6.0)


def kinds(result):
    return {problem.kind for problem in result.problems}
