"""Models and JAX settings that are valid but unusual."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.scipy import stats

import jaxmc
from tests.exact import (
    COUNTS,
    POISSON_MEAN,
    POISSON_SD,
    SKEWED_PAIR,
    assert_moments,
    assert_skewed_pair,
)
from tests.runs import POISSON, assert_same, ignoring_problems

slow = pytest.mark.slow


@pytest.mark.slow
def test_a_nan_gradient_behind_where_is_refused(key):
    def log_density(mean, y):
        return jnp.where(jnp.isnan(y), 0, stats.norm.logpdf(y, mean)).sum()

    with pytest.raises(ValueError, match=r"gradient of log_density is NaN.*jnp\.where") as caught:
        jaxmc.sample(key, log_density, 0.0, data=[1.0, np.nan, 2.0])
    assert caught.value.result.num_draws == 0


@pytest.mark.slow
def test_a_while_loop_gets_forward_mode_gradients(key):
    def log_density(p):
        halve = lambda c: (c[0] + 1, c[1] / 2)  # noqa: E731
        return lax.while_loop(lambda c: c[0] < 3, halve, (0, 8 * SKEWED_PAIR["log_density"](p)))[1]

    assert_skewed_pair(jaxmc.sample(key, **SKEWED_PAIR | {"log_density": log_density}))


@pytest.mark.parametrize(
    "setting",
    [
        jax.disable_jit,
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
    ],
    ids=["disable_jit", "rank", "dtype"],
)
@pytest.mark.slow
def test_jax_settings(key, setting):
    with setting():
        result = jaxmc.sample(key, **POISSON, init={"rate": 3})
        assert "rate" in str(result.summary())
    assert_moments(result.draws["rate"], POISSON_MEAN, POISSON_SD)


def test_data_and_starts_committed_to_a_device(key):
    data, init = jax.device_put((COUNTS, {"rate": 3.0}), jax.devices()[-1])
    assert_same(
        jaxmc.sample(key, **POISSON | {"data": data}, init=init),
        jaxmc.sample(key, **POISSON, init={"rate": 3}),
    )


@pytest.mark.parametrize(("num_chains", "size"), [(10**9, 1), (10**4, 10**6)])
def test_chains_that_cannot_fit_are_refused_at_once(key, num_chains, size):
    with pytest.raises(MemoryError, match="fewer chains"):
        jaxmc.sample(key, lambda x: -x @ x, np.zeros(size), num_chains=num_chains, keep="moments")


@ignoring_problems
def test_an_error_in_an_external_density_keeps_the_draws(key, monkeypatch):
    # The chunk that fails is lost, so its length must not follow the clock.
    monkeypatch.setattr("jaxmc.run.loop._CHUNK_SECONDS", 0)
    calls = itertools.count(1)

    def simulator(x):
        if next(calls) == 500:
            raise RuntimeError("the simulator failed")
        return -(x**2) / 2

    density = jaxmc.external(simulator, vectorized=True)
    options = {
        "kernel": jaxmc.random_walk(2.0),
        "num_chains": 8,
        "num_warmup": 10,
        "num_draws": 600,
    }
    with pytest.raises(Exception, match="the simulator failed") as caught:
        jaxmc.sample(key, density, 0.0, **options)
    assert caught.value.result is jaxmc.interrupted() and jaxmc.interrupted().num_draws > 200
    assert_same(jaxmc.resume(jaxmc.interrupted()), jaxmc.sample(key, density, 0.0, **options))


@pytest.mark.slow
def test_a_constant_that_keep_derives_is_no_problem(key):
    assert not jaxmc.sample(
        key, **POISSON, init={"rate": 3}, keep=lambda p: {**p, "fixed": 2.0}
    ).problems


def test_a_step_size_given_by_hand_is_never_changed(key):
    # On a flat density a step of MALA is the step size times a standard normal.
    kernel, target = jaxmc.mala(0.5, np.ones(400)), jaxmc.Target(lambda x: 0 * x.sum())
    state = kernel.init(target, np.zeros(400))
    steps = jax.jit(jax.vmap(lambda key: kernel.step(key, target, state)[0].position))(
        jax.random.split(key, 200)
    )
    np.testing.assert_allclose(steps.std(1), 0.5, rtol=0.25)


@slow
@ignoring_problems
def test_a_disagreement_is_explained_by_its_figure(key):
    y = np.array([-27.020, 3.570, 8.191, 9.898, 9.603, 9.945, 10.056])

    def log_density(p):
        prior = (
            stats.norm.logpdf(p["mean"], 0, 30)
            + stats.gamma.logpdf(p["precision"], 1e-3, scale=1e3).sum()
        )
        return prior + stats.norm.logpdf(y, p["mean"], p["precision"] ** -0.5).sum()

    for each in jax.random.split(key, 4):
        init = {"mean": 0.0, "precision": np.ones(7)}
        result = jaxmc.sample(each, log_density, init, constraints={"precision": jaxmc.positive})
        for problem in result.problems:
            assert problem.kind != "chains_disagree" or "sd from the rest" in problem.message
            assert "up to 1)" not in problem.message and "R-hat is up to 1." not in problem.message


@slow
def test_the_evidence_of_a_repeated_ladder(key):
    kernel = jaxmc.repeat(
        jaxmc.tempered(jaxmc.random_walk(), jaxmc.dist.Normal(0.0, 5.0), num_levels=4), 2
    )
    result = jaxmc.sample(key, lambda x: -(x**2) / 2, 0.0, kernel=kernel)
    assert abs(result.log_evidence - np.log(2 * np.pi) / 2) < 5 * result.log_evidence_error


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau()),
    ],
)
def test_optimisers_that_need_the_evidence_itself_are_refused(key, optimizer):
    with pytest.raises(TypeError, match=r"lbfgs, optax\.polyak_sgd or reduce_on_plateau"):
        jaxmc.maximize_evidence(key, lambda x, centre: -((x - centre) ** 2), 0.0, 0.0, optimizer)
