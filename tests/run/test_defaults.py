"""How a default run is sized, when it goes on, and what a time limit does."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxmc
from jaxmc import diagnostics
from jaxmc.checks.problems import Verdict
from jaxmc.model.findings import Remedy
from jaxmc.run import deadline, loop, session
from jaxmc.run.executor import Executor
from jaxmc.run.sizing import chains_for
from tests.exact import SKEWED_PAIR, assert_mean, assert_moments
from tests.runs import assert_same, ignoring_problems

COUNTS = np.random.default_rng(0).poisson(0.001, 100_000)
SHAPE, RATE = 2 + COUNTS.sum(), 1 + COUNTS.size
COSTLY = {
    "log_density": lambda x, y: stats.gamma.logpdf(x, 2) + stats.poisson.logpmf(y, x).sum(),
    "init": 1.0,
    "data": COUNTS,
    "constraints": jaxmc.positive,
    "rewrite": False,
}


def kinds(result):
    return {problem.kind for problem in result.problems}


def test_chains_follow_the_cost_and_the_backend():
    spec = jaxmc.Spec(least_chains=8)
    assert [chains_for(spec, work, 4, "cpu") for work in (0, 1e3, 2e4, 1e9)] == [128, 128, 32, 8]
    assert chains_for(spec, 2e4, 4, "cpu", ess=100_000) == 128
    assert [chains_for(spec, 1e9, d, "cpu", is_serial=False) for d in (4, 10**7)] == [32, 8]
    assert [chains_for(spec, work, 4, "gpu") for work in (1e3, 1e9)] == [2048, 8]
    assert chains_for(jaxmc.Spec(), 1e9, 4, "cpu") == 128


@pytest.mark.slow
def test_a_costly_density_gets_few_chains_and_enough_draws(key):
    result = jaxmc.sample(key, **COSTLY, save_warmup=True)
    assert result.settings.num_chains == 32
    assert 1000 < min(diagnostics.ess_bulk(result), diagnostics.ess_tail(result)) < 4000
    assert_moments(result.draws, SHAPE / RATE, SHAPE**0.5 / RATE)
    assert result.warmup_draws.shape == result.warmup_stats["num_gradients"].shape == (32, 150)
    longer = jaxmc.sample(key, **COSTLY, num_draws=int(result.num_draws) + 7)
    assert_same(jaxmc.resume(result, num_draws=7), longer)


@pytest.mark.slow
def test_warmup_is_kept_and_stored_on_request(key, tmp_path):
    options = {"kernel": jaxmc.random_walk(), "num_warmup": 60, "num_draws": 200}
    options |= {"keep": lambda x: 2 * x, "log_density": lambda x: -((x - 50) ** 2), "init": 0.0}
    result, plain = (jaxmc.sample(key, **options, save_warmup=flag) for flag in (True, False))
    assert plain.warmup_draws is None and result.warmup_draws.shape == (128, 60)
    assert (
        result.warmup_draws[:, 0].mean() < 20 and abs(result.warmup_draws[:, -1].mean() - 100) < 1
    )
    np.testing.assert_allclose(result.draws, plain.draws, rtol=1e-4)
    result.save(tmp_path / "run")
    np.testing.assert_array_equal(jaxmc.load(tmp_path / "run").warmup_draws, result.warmup_draws)


def test_a_generous_time_limit_changes_nothing(key):
    assert_same(jaxmc.sample(key, **SKEWED_PAIR, max_seconds=600), jaxmc.sample(key, **SKEWED_PAIR))


@ignoring_problems
def test_a_tight_time_limit_leaves_time_for_draws(key, monkeypatch):
    # On this clock every step takes a second, and nothing else takes any time.
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()

    def timed(method):
        def call(self, run, count, *args):
            clock.now += int(count) or 1e-6
            return method(self, run, count, *args)

        return call

    for name in ("warm", "draw"):
        monkeypatch.setattr(Executor, name, timed(getattr(Executor, name)))
    for module in (deadline, loop, session):
        monkeypatch.setattr(module, "time", clock)
    result = jaxmc.sample(key, **SKEWED_PAIR, max_seconds=160)
    assert 50 < result.num_warmup < 120 and result.num_draws > 40 and clock.now < 170
    assert_mean(result.draws["scale"], 1.5)


@ignoring_problems
@pytest.mark.slow
def test_modes_that_no_step_can_join_are_reported_at_once(key):
    starts = jaxmc.per_chain(np.repeat([-30.0, 30.0], 64))
    result = jaxmc.sample(key, lambda x: x / 99 - (abs(x) - 30) ** 2, starts, kernel=jaxmc.mala())
    assert "chains_disagree" in kinds(result) and result.num_draws == 700


@ignoring_problems
def test_draws_are_kept_while_warmup_goes_on(key, monkeypatch, capsys):
    warm = Executor.warm

    def interrupting(self, run, *args):
        if run.moments.count and run.warmup.step:
            raise KeyboardInterrupt
        return warm(self, run, *args)

    monkeypatch.setattr(Executor, "warm", interrupting)
    monkeypatch.setattr(Verdict, "problems", (jaxmc.Problem("drift", "", remedy=Remedy.WARM_UP),))
    monkeypatch.setattr("tqdm.tqdm.set_description", lambda _, text, refresh: print(text))
    with pytest.raises(KeyboardInterrupt):
        jaxmc.sample(key, **SKEWED_PAIR, progress=True)
    assert "warm-up goes on (drift)" in capsys.readouterr().out
    stopped = jaxmc.interrupted()
    assert stopped.num_draws == 500
    assert_mean(stopped.draws["scale"], 1.5)
    monkeypatch.undo()
    finished = jaxmc.resume(stopped)
    assert (finished.num_warmup, finished.num_draws) == (150 + 500 + 300, 1000)


def two_modes(x, data):
    weights, means, sds = data
    return jax.nn.logsumexp(jnp.log(weights) + stats.norm.logpdf(x, means, sds[:, None]).sum(1))


def apart(weight, distance, sd, dimension):
    means = np.outer([0, distance], np.ones(dimension) / dimension**0.5)
    return np.array([1 - weight, weight]), means, np.array([1, sd])


@pytest.mark.slow
def test_a_far_mode_is_weighed_and_the_run_resumes(key, tmp_path):
    call = {"log_density": two_modes, "data": apart(0.2, 25, 0.5, 4)}
    result = jaxmc.sample(key, init=np.zeros(4), **call, checkpoint=tmp_path / "run")
    assert_mean(result.draws[..., 0] > 6, 0.2)
    loaded = jaxmc.resume(jaxmc.load(tmp_path / "run"), **call, kernel=jaxmc.hmc(), num_draws=5)
    assert_same(loaded, jaxmc.resume(result, num_draws=5))
    assert_same(jaxmc.sample(key, init=np.zeros(4), **call, checkpoint=tmp_path / "run"), result)


@pytest.mark.slow
def test_a_negligible_mode_changes_nothing(key):
    result = jaxmc.sample(key, two_modes, np.zeros(4), data=apart(1e-8, 20, 1, 4))
    assert str(result.kernel) == "hmc"


@pytest.mark.slow
def test_under_jit_a_far_mode_is_reported_with_its_place(key):
    data = apart(0.5, 20, 1, 1)
    (problem,) = jax.jit(lambda: jaxmc.sample(key, two_modes, np.zeros(1), data=data))().problems
    assert problem.kind == "other_mode" and "near x[0] = 20" in problem.message


@pytest.mark.slow
@pytest.mark.parametrize("dimension", [1, 2, 4])
def test_modes_are_weighed_from_either_one(dimension):
    wrong = 0
    for seed, (distance, sd) in itertools.product(
        range(5), [(25, 0.5), (50, 2), (10, 1), (16, 0.5)]
    ):
        data = apart(0.3, distance, sd, dimension)
        result = jaxmc.sample(jax.random.key(seed), two_modes, np.zeros(dimension), data=data)
        wrong += abs((result.draws.sum(-1) > data[1][1].sum() / 2).mean() - 0.3) > 0.03
    assert wrong <= 1


@pytest.mark.slow
@ignoring_problems
def test_tempering_starts_again_in_a_mode_that_scouts_found(key):
    kernel = jaxmc.tempered(jaxmc.random_walk(), jaxmc.dist.Normal(0, 3), num_levels=6)
    result = jaxmc.sample(key, two_modes, np.zeros(2), data=apart(0.3, 25, 1, 2), kernel=kernel)
    assert_mean(result.draws[..., 0] > 9, 0.3)


@pytest.mark.slow
def test_a_metric_grows_to_many_stiff_directions(key, tmp_path):
    def log_density(w, data):
        return -(((data["y"] - data["X"] @ w) ** 2).sum() + w @ w / 100) / 2

    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 500))
    data = {"X": X, "y": X @ rng.normal(size=500) + rng.normal(size=100)}
    result = jaxmc.sample(key, log_density, np.zeros(500), data=data)
    assert result.kernel.metric.stretch.size > 100 and result.stats["num_gradients"].mean() < 60
    covariance = np.linalg.inv(data["X"].T @ data["X"] + np.eye(500) / 100)
    assert_mean(result.draws, covariance @ data["X"].T @ data["y"], most_z=5.5)
    result.save(tmp_path / "run")
    again = {"data": data, "kernel": jaxmc.hmc(), "num_draws": 3}
    loaded = jaxmc.resume(jaxmc.load(tmp_path / "run"), log_density, **again)
    assert_same(loaded, jaxmc.resume(result, num_draws=3))


@pytest.mark.slow
@ignoring_problems
@pytest.mark.parametrize("degrees", [1.5, 2.0])
def test_true_heavy_tails_get_a_prompt_verdict(degrees):
    keys = map(jax.random.key, range(10))
    results = [jaxmc.sample(key, stats.t.logpdf, 0.0, data=degrees) for key in keys]
    assert sum("heavy_tails" in kinds(result) for result in results) >= 9
    assert np.median([result.num_warmup for result in results]) < 2000
