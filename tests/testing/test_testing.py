"""The statistical tests pass right kernels and catch planted faults."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from matplotlib.figure import Figure
from scipy.stats import kstest

import jaxmc
from jaxmc import dist, testing
from jaxmc.testing import comparisons
from jaxmc.testing.outcome import Stage, in_stages


class State(NamedTuple):
    position: jax.Array
    log_density: jax.Array


@dataclass(frozen=True)
class LogWalk:
    """Drifting Gaussian steps in log x, with at most one fault."""

    fault: str | None = None

    def init(self, target, position):
        return State(position, target(position))

    def step(self, key, target, state):
        step_key, accept_key = jax.random.split(key)
        step = 0.2 + 0.7 * jax.random.normal(step_key)
        proposal = self.init(target, state.position * jnp.exp(step))
        hastings = stats.norm.logpdf(-step, 0.2, 0.7) - stats.norm.logpdf(step, 0.2, 0.7)
        hastings *= {"no Hastings term": 0, "reversed Hastings term": -1}.get(self.fault, 1)
        jacobian = 0 if self.fault == "no Jacobian" else step
        log_ratio = proposal.log_density - state.log_density + hastings + jacobian
        uniform = jax.random.uniform(step_key if self.fault == "reused key" else accept_key)
        accepted = (uniform if self.fault == "no logarithm" else jnp.log(uniform)) < log_ratio
        if self.fault == "stale cache":
            proposal = proposal._replace(log_density=state.log_density)
        if self.fault == "rare NaN":
            return State(jnp.where(uniform < 1e-4, jnp.nan, state.position), 0.0 * uniform), None
        accepted &= self.fault != "motionless"
        return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), proposal, state), None


def gamma(x):
    return 2 * jnp.log(x) - 2 * x


def draw_gamma(key):
    return jax.random.exponential(key, (3,)).sum() / 2


def test_a_right_kernel_passes(key):
    outcome = testing.invariance(key, LogWalk(), gamma, draw_gamma, statistics=lambda x: {"y": x})
    assert outcome and outcome.passed and outcome.p_value > 1e-5
    assert {"x", "log density", "statistics.y"} <= set(outcome.p_values)
    assert str(outcome).startswith("Invariance test passed: p = ")


@pytest.mark.parametrize(
    "fault",
    [
        "no Hastings term",
        "reversed Hastings term",
        "no Jacobian",
        "reused key",
        "no logarithm",
        "stale cache",
    ],
)
@pytest.mark.slow
def test_a_faulty_metropolis_kernel_fails(key, fault):
    outcome = testing.invariance(key, LogWalk(fault), gamma, draw_gamma)
    assert not outcome and outcome.p_value < 1e-5 and not outcome.motionless
    assert "FAILED" in str(outcome) and min(outcome.p_values, key=outcome.p_values.get) in str(
        outcome
    )


def test_a_motionless_kernel_fails(key):
    outcome = testing.invariance(key, LogWalk("motionless"), gamma, draw_gamma)
    assert not outcome and outcome.motionless == ("x",)
    assert "never moved x" in str(outcome)


def test_a_rare_nan_fails(key):
    outcome = testing.invariance(key, LogWalk("rare NaN"), gamma, draw_gamma)
    assert not outcome and outcome.p_values["x is NaN"] == 0


class Forgetful(jaxmc.Kernel):
    """Its public `step` is right, because that refreshes the density which `move` leaves stale."""

    def move(self, noise, target, state):
        proposal = state.position + noise.normal()
        accepted = -noise.exponential() < target(proposal) - state.log_density
        position = jnp.where(accepted, proposal, state.position)
        return jaxmc.State(position, state.log_density), jaxmc.Info({})


def test_a_stale_cache_in_a_kernel_subclass_fails(key):
    assert not testing.invariance(key, Forgetful(), gamma, draw_gamma)


def test_simultaneous_updates_fail_though_the_marginals_are_right(key):
    factor = np.linalg.cholesky([[1, 0.5], [0.5, 1]])
    kernel = jaxmc.conditional(lambda x: dist.Normal(0.5 * x[::-1], 0.75**0.5))
    outcome = testing.invariance(key, kernel, None, lambda k: factor @ jax.random.normal(k, (2,)))
    assert not outcome
    assert min(outcome.p_values, key=outcome.p_values.get) == "x[0] with x[1]"


def test_an_index_used_as_a_value_fails(key):
    kernel = jaxmc.conditional(lambda x: dist.Categorical(logits=jnp.zeros(4)))
    assert not testing.invariance(key, kernel, None, lambda k: jax.random.randint(k, (), 1, 5))


DESIGN = {"x": np.array([0.5, 1.0, 1.5]), "y": np.zeros(3)}
PRECISION = 1 + (DESIGN["x"] ** 2).sum()


def regression(p, data):
    return stats.norm.logpdf(p["b"]) + stats.norm.logpdf(data["y"], p["b"] * data["x"]).sum()


def slope(power):
    return jaxmc.conditional(
        lambda p, data: dist.Normal(data["x"] @ data["y"] / PRECISION, PRECISION**power)
    )


def run(test, key, kernel, log_density=regression, **options):
    return test(
        key,
        kernel,
        log_density,
        lambda key, data: {"b": jax.random.normal(key)},
        lambda p, data: {"y": dist.Normal(p["b"] * data["x"], 1.0)},
        data=DESIGN,
        **options,
    )


@pytest.mark.parametrize("test", [testing.invariance, testing.geweke, testing.calibration])
@pytest.mark.slow
def test_a_variance_as_an_sd_fails_where_the_right_conditional_passes(key, test):
    assert run(test, key, slope(-0.5), None)
    assert not run(test, key, slope(-1.0), None)


@pytest.mark.parametrize("test", [testing.invariance, testing.geweke])
def test_ignoring_the_data_fails_by_the_log_likelihood(key, test):
    outcome = run(test, key, jaxmc.conditional(lambda p: dist.Normal(0.0, 1.0)), None)
    assert not outcome
    assert outcome.p_values["log likelihood"] < 1e-10 and outcome.p_values["b"] > 1e-5


@pytest.mark.parametrize("kernel", [jaxmc.random_walk(0.1), jaxmc.ensemble()], ids=repr)
@pytest.mark.slow
def test_geweke_allows_for_slow_and_interacting_chains(key, kernel):
    assert run(testing.geweke, key, kernel)


@pytest.mark.slow
def test_calibration_covers_warm_up(key):
    right = run(testing.calibration, key, None)
    stuck = run(testing.calibration, key, jaxmc.random_walk(0.01), num_warmup=10)
    assert right and not stuck
    assert uniformity(right.ranks["b"]) > 1e-3 > uniformity(stuck.ranks["log likelihood"])
    axes = jaxmc.plot.ranks(stuck, ax=Figure().subplots())
    assert "log likelihood" in axes.get_xlabel()
    assert axes.patches[-1].get_data().values.sum() == len(stuck.ranks["b"])


def uniformity(ranks):
    return kstest(ranks, "uniform").pvalue


@pytest.mark.slow
def test_calibration_breaks_ties(key):
    assert testing.calibration(
        key,
        jaxmc.discrete([0, 1]),
        lambda z, y: jnp.log(0.8 - 0.6 * z) + stats.norm.logpdf(y, z),
        lambda key: jax.random.bernoulli(key, 0.2).astype(int),
        lambda z: dist.Normal(z, 1.0),
        num_warmup=0,
    )


def test_p_values_are_valid_with_ties_and_heavy_tails():
    rng = np.random.default_rng(0)

    def table():
        columns = [rng.standard_cauchy(200), rng.poisson(1, 200), rng.random(200) < 0.02]
        return np.column_stack([*columns, np.ones(200)])

    found = [comparisons.same_law("abcd", table(), table()) for _ in range(400)]
    rates = (np.array([list(p.values()) for p in found]) < 0.05).mean(0)
    assert rates.max() < 0.05 + 4 * np.sqrt(0.05 * 0.95 / 400)


def test_stages_keep_the_false_alarm_rate_and_grow_when_in_doubt():
    rng = np.random.default_rng(0)
    outcomes = [
        in_stages("Test", lambda n: Stage({"x": rng.random()}, (), n), 10, 0.05)
        for _ in range(20_000)
    ]
    rate = np.mean([not outcome for outcome in outcomes])
    assert abs(rate - 0.05) < 4.5 * np.sqrt(0.05 * 0.95 / 20_000)
    assert {outcome.num_replicates for outcome in outcomes} == set(range(10, 251, 40))


def test_misuse_is_explained(key):
    walk = jaxmc.random_walk()
    with pytest.raises(ValueError, match="draw_tempered="):
        testing.invariance(key, jaxmc.tempered(walk), gamma, draw_gamma)
    with pytest.raises(TypeError, match="draw takes a function"):
        testing.invariance(key, walk, gamma, dist.Gamma(3.0, 2.0))
    with pytest.raises(TypeError, match="which entries it simulates"):
        testing.geweke(key, walk, gamma, draw_gamma, lambda x: dist.Normal(x, 1.0), data=DESIGN)
    with pytest.raises(ValueError, match="level"):
        testing.invariance(key, walk, gamma, draw_gamma, level=5)
