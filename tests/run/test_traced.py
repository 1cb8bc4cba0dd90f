"""`sample` under `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from tests.exact import (
    SKEWED_PAIR,
    assert_moments,
    assert_skewed_pair,
    kinds,
    two_modes,
    two_modes_given,
)
from tests.runs import ignoring_problems


@ignoring_problems
@pytest.mark.slow
def test_jit_gives_the_draws_of_the_plain_call(key):
    def run(key):
        options = {"kernel": jaxmc.random_walk(0.7), "num_warmup": 300, "num_draws": 1031}
        return jaxmc.sample(key, **SKEWED_PAIR, thin=2, **options)

    result, plain = jax.jit(run)(key), run(key)
    assert_skewed_pair(result)
    assert kinds(result) == kinds(plain)
    # The two programs may round differently, and then a chain may part ways at some step.
    assert np.isclose(result.draws["x"], plain.draws["x"], atol=1e-3).mean() > 0.9
    np.testing.assert_allclose(result.mean["x"], np.mean(result.draws["x"]), rtol=1e-4)
    np.testing.assert_allclose(result.std["x"], np.std(result.draws["x"]), rtol=1e-4)


@pytest.mark.slow
def test_each_data_set_is_tuned_and_judged_alone(key):
    def log_density(x, data):
        return -0.5 * ((x - data[0]) / data[1]) ** 2

    data = jnp.array([[0, 1e-3], [50, 100], [jnp.nan, 1], [-3, 1]])
    fit = jax.jit(jax.vmap(lambda key, data: jaxmc.sample(key, log_density, 0.0, data=data)))
    results = fit(jax.random.split(key, 4), data)
    assert results.draws.shape == (4, 128, 500)
    assert [(p.batch, p.kind) for p in results.problems] == [((2,), "invalid_density")]
    assert np.isnan(results.mean[2])
    for index in (0, 1, 3):
        assert_moments(results[index].draws, *np.asarray(data[index]))
        assert not results[index].problems
        np.testing.assert_allclose(results.kernel.metric.scale[index], data[index, 1], rtol=0.1)


@pytest.mark.slow
def test_a_wrong_conditional_travels_in_the_result(key):
    wrong = jaxmc.conditional(
        lambda p: jaxmc.dist.Normal(4 / (1 + p["x"] ** 2), 1 / (1 + p["x"] ** 2))
    )
    kernel = jaxmc.gibbs({"x": jaxmc.conditional(two_modes_given("y")), "y": wrong})
    result = jax.jit(lambda key: jaxmc.sample(key, two_modes, {"x": 1, "y": 6}, kernel=kernel))(key)
    assert kinds(result) == {"failed_check"}
    assert "'y'" in result.problems[0].message


@pytest.mark.parametrize("kernel", [jaxmc.random_walk(1.0), jaxmc.hmc()])
def test_draws_refuse_to_be_differentiated(key, kernel):
    def mean(centre):
        return jaxmc.sample(key, lambda x: -((x - centre) ** 2), 0.0, kernel=kernel).draws.mean()

    with pytest.raises(TypeError, match=r"jaxmc\.expectation"):
        jax.grad(mean)(1.0)


def test_host_options_are_refused(key, tmp_path):
    with pytest.raises(ValueError, match="checkpoint= needs the host"):
        jax.jit(lambda key: jaxmc.sample(key, **SKEWED_PAIR, checkpoint=tmp_path / "run"))(key)


@pytest.mark.slow
def test_the_code_path_for_accelerators(key, monkeypatch):
    """It runs here on a CPU, so this shows that it is right, not that it is fast."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    call = SKEWED_PAIR | {"log_density": lambda p: SKEWED_PAIR["log_density"](p)}
    assert_skewed_pair(jaxmc.sample(key, **call))
    results = jax.vmap(lambda key: jaxmc.sample(key, **call, num_chains=128))(jax.random.split(key))
    assert_skewed_pair(results[1])
