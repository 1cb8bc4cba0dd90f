"""Runs that are wrong say so, and healthy ones stay quiet."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxmc
from benchmarks.models import textbook
from jaxmc.checks import probes
from tests.exact import (
    COUNTS,
    SKEWED_PAIR,
    assert_moments,
    kinds,
    poisson_rate,
    two_modes,
    two_modes_given,
)

pytestmark = pytest.mark.filterwarnings("ignore::jaxmc.SamplingWarning")


def message(result, kind):
    return next(problem.message for problem in result.problems if problem.kind == kind)


def normal(x, mean):
    return -0.5 * ((x - mean) ** 2).sum()


def walk(key, init, scale=2.4, mean=0.0, **options):
    return jaxmc.sample(key, normal, init, data=mean, kernel=jaxmc.random_walk(scale), **options)


def test_frozen_chains_are_numbered(key):
    def log_density(x):
        return jnp.logaddexp(stats.norm.logpdf(x), stats.norm.logpdf(x, 0.5, 1e-7) + 10)

    starts = np.random.default_rng(0).normal(size=256)
    starts[[3, 100, 255]] = 0.5
    options = {"kernel": jaxmc.random_walk(2.0), "num_warmup": 0, "num_draws": 500}
    result = jaxmc.sample(key, log_density, jaxmc.per_chain(starts), dtype="float32", **options)
    assert "3 of 256 chains never moved: 3, 100, 255." in message(result, "frozen_chains")


def test_copies_of_one_chain(key):
    def ignores_its_key(key, x):
        return (37 * x + 0.123) % 1

    result = jaxmc.sample(
        key, None, 0.3, kernel=jaxmc.conditional_draw(ignores_its_key), num_draws=200
    )
    assert "127 chains are copies" in message(result, "duplicated_chains")


def test_constant_draws(key):
    result = walk(key, jaxmc.per_chain(np.zeros(128)), scale=1e9, num_draws=400)
    assert {"constant", "frozen_chains"} <= kinds(result)
    assert np.isnan(jaxmc.diagnostics.ess_bulk(result))


def test_drift_is_warned_about_and_shown_under_the_summary(key):
    with pytest.warns(jaxmc.SamplingWarning) as caught:
        result = walk(key, 0.0, mean=100.0, num_warmup=0, num_draws=400)
    assert "num_warmup" in message(result, "drift")
    assert len(caught) == len(result.problems)
    assert "still drifting" in str(result.summary())


def test_default_lengths_grow_until_the_answer_is_right(key):
    result = walk(key, 0.0, scale=0.5, mean=500.0)
    assert not result.problems
    assert result.num_warmup > 2000 and result.num_draws > 750
    assert_moments(result.draws, 500, 1)


def test_too_few_draws(key):
    assert "low_ess" in kinds(walk(key, 0.0, num_draws=3))
    assert "low_ess" in kinds(walk(key, 0.0, num_chains=4, num_draws=100))
    assert not walk(key, 0.0, num_chains=4, num_draws=2000).problems


def test_many_short_converged_chains_are_healthy(key):
    result = walk(key, 0.0, num_chains=1024, num_draws=100)
    assert jaxmc.diagnostics.rhat(result) > 1.01
    assert not result.problems


@pytest.mark.slow
def test_two_separated_modes(key):
    def log_density(x):
        return jnp.logaddexp(stats.norm.logpdf(x, -10) - 1.4, stats.norm.logpdf(x, 10))

    for in_first in (64, 1):
        starts = jaxmc.per_chain(np.where(np.arange(128) < in_first, -10.0, 10.0))
        assert "tempered" in message(jaxmc.sample(key, log_density, starts), "chains_disagree")


@pytest.mark.parametrize(
    "log_density",
    [
        lambda p: -0.5 * p["a"] ** 2 + 0 * p["b"],
        pytest.param(lambda p: -0.5 * (p["a"] + p["b"]) ** 2, marks=pytest.mark.slow),
        pytest.param(
            lambda p: -0.5 * p["a"] ** 2 + jax.nn.log_sigmoid(p["b"]), marks=pytest.mark.slow
        ),
    ],
    ids=["flat", "unidentified", "separated"],
)
@pytest.mark.slow
def test_improper_posteriors(key, log_density):
    result = jaxmc.sample(key, log_density, {"a": 0, "b": 0})
    assert any("improper" in p.message and " b" in p.message for p in result.problems), (
        result.problems
    )


def funnel(p):
    return stats.norm.logpdf(p["v"], 0, 3) + stats.norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum()


def centred_schools(p, data):
    prior = stats.norm.logpdf(p["mu"], 0, 5) + stats.cauchy.logpdf(p["tau"], 0, 5)
    effects = stats.norm.logpdf(p["theta"], p["mu"], p["tau"]).sum()
    return prior + effects + stats.norm.logpdf(data["y"], p["theta"], data["sigma"]).sum()


def is_right(result, name, mean, sd):
    return abs(result.mean[name] - mean) < 0.06 * sd and abs(result.std[name] / sd - 1) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, jaxmc.random_walk()], ids=["default", "walk"])
@pytest.mark.parametrize("seed", range(3))
def test_hard_shapes_are_right_or_reported(seed, kernel):
    key, schools = jax.random.key(seed), textbook.eight_schools()
    result = jaxmc.sample(key, funnel, {"v": 0, "x": np.zeros(9)}, kernel=kernel)
    assert result.problems or is_right(result, "v", 0, 3)
    init = {"mu": 0, "tau": 1, "theta": np.zeros(8)}
    options = {"data": schools.data, "constraints": schools.constraints, "kernel": kernel}
    result = jaxmc.sample(key, centred_schools, init, **options)
    assert result.problems or is_right(
        result, "tau", schools.reference_mean[-1], schools.reference_sd[-1]
    )
    # No sample mean or sd can be right for a Cauchy, so this one must always be reported.
    assert jaxmc.sample(key, stats.cauchy.logpdf, 0.0, kernel=kernel).problems


def test_a_long_tail_is_remarked_on_and_one_with_no_mean_is_a_problem(key):
    def drawn(power):
        kernel = jaxmc.conditional_draw(lambda key, x, k: jax.random.uniform(key) ** -k)
        return jaxmc.sample(key, None, 1.0, data=power, kernel=kernel, num_draws=1000)

    # Pareto tails, with a variance, with a mean only, and with neither.
    assert drawn(0.1).summary().notes == ("No problems found.",)
    assert not drawn(0.5).problems
    assert "sd of x uncertain" in drawn(0.5).summary().notes[-1]
    assert kinds(drawn(1.0)) >= {"heavy_tails"}


def test_a_few_chains_that_arrive_late_are_not_taken_for_a_heavy_tail(key):
    def creep_in(key, x):
        return jnp.where(x > 100, x - 0.5, jax.random.exponential(key))

    def drawn(**options):
        starts = jaxmc.per_chain(np.where(np.isin(np.arange(128), [5, 70]), 550.0, 1.0))
        return jaxmc.sample(key, None, starts, kernel=jaxmc.conditional_draw(creep_in), **options)

    cut_short = drawn(num_warmup=200, num_draws=1000)
    assert "Chains 5, 70 were still far out" in message(cut_short, "drift")
    assert kinds(cut_short) == {"drift"} and cut_short.mean > 2
    mended = drawn()
    assert mended.ok
    assert_moments(mended.draws, 1.0, 1.0)


@pytest.mark.slow
def test_an_sd_that_a_tail_leaves_too_low_is_never_passed_in_silence():
    for seed in range(6):
        with warnings.catch_warnings(action="ignore"):
            result = jaxmc.sample(jax.random.key(seed), stats.t.logpdf, 1.0, data=2.5)
        is_remarked = "sd of x uncertain" in result.summary().notes[-1]
        assert is_remarked or "heavy_tails" in kinds(result) or result.std > 0.95 * 5**0.5


@pytest.mark.slow
def test_healthy_runs_rarely_report_a_problem():
    sweep = jaxmc.gibbs(
        {"x": jaxmc.conditional(two_modes_given("y")), "y": jaxmc.conditional(two_modes_given("x"))}
    )
    poisson = {"log_density": poisson_rate, "init": {"rate": 3}, "data": COUNTS}
    calls = [
        (40, poisson | {"kernel": jaxmc.random_walk(1.0)}),
        (30, poisson | {"constraints": {"rate": jaxmc.positive}}),
        (30, {"log_density": two_modes, "init": {"x": 1, "y": 6}, "kernel": sweep}),
        (30, textbook.eight_schools().arguments),
        (30, SKEWED_PAIR | {"kernel": jaxmc.random_walk(), "num_chains": 1024, "num_draws": 100}),
        (20, {"log_density": normal, "init": np.zeros(10), "data": 3.0, "num_chains": 16}),
        (17, {"log_density": normal, "init": np.zeros(100), "data": 3.0, "num_draws": 200}),
        (3, {"log_density": normal, "init": np.zeros(1000), "data": 3.0, "keep": "moments"}),
    ]
    with warnings.catch_warnings(action="ignore"):
        found = [
            jaxmc.sample(jax.random.key(s), **call).problems for n, call in calls for s in range(n)
        ]
    assert len(found) == 200
    assert sum(map(bool, found)) <= 4, [problems for problems in found if problems]


@pytest.mark.parametrize(
    ("log_density", "is_endless"),
    [
        (lambda x: stats.t.logpdf(x, 2), True),
        (lambda x: stats.t.logpdf(x, 2.5), False),
        (lambda x: stats.cauchy.logpdf(x) + stats.norm.logpdf(x, 0, 1000), False),
        (lambda x: -0.97 * jnp.log(abs(x)) - abs(x) / 100, False),
        # A likelihood that levels off leaves its prior's tail, but with no mass to speak of.
        (lambda x: stats.cauchy.logpdf(x) - jnp.minimum(abs(x) / 10, 60), False),
    ],
)
def test_a_probe_tells_whether_a_tail_has_a_variance(log_density, is_endless):
    target = jaxmc.Target(lambda x: log_density(x[1]) - x[0] ** 2)
    positions = np.random.default_rng(0).standard_t([[50], [2]], (2, 128)).astype(np.float32)
    target = target.replace(function=target.traced(target.function, positions[:, 0]))
    probe = jax.jit(lambda *case: probes.probe(target, (), *case))
    found = probes.probe_checks(
        target,
        (False,),
        jaxmc.State(positions, None),
        set(),
        lambda cases: [probe(*x) for x in cases],
        None,
    )
    assert [x.severity > 1 for x in found if x.kind == probes.POWER_TAIL] == [is_endless]
