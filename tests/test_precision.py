import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxmc
from tests.exact import assert_moments, kinds, poisson_rate

WALK = jaxmc.random_walk()


def narrow(x, data):
    return data["offset"] - 0.5 * ((x - data["mean"]) / data["sd"]) ** 2


NARROW = {"mean": 1e4 + 1e-4, "sd": 3e-4, "offset": 0.0}
OFFSET = {"mean": 1.0, "sd": 2.0, "offset": -1e8}


@pytest.mark.parametrize("data", [NARROW, OFFSET], ids=["narrow", "large density"])
def test_moves_to_float64_by_itself(key, data):
    result = jaxmc.sample(key, narrow, data["mean"], data=data)
    assert result.draws.dtype == np.float64
    assert not jax.config.jax_enable_x64
    assert_moments(result.draws, data["mean"], data["sd"])
    assert abs(result.mean - data["mean"]) < 0.03 * data["sd"]


def test_stays_in_float32_when_that_is_enough(key):
    data = {"mean": 1e4, "sd": 0.5, "offset": -1e3}
    assert jaxmc.sample(key, narrow, 1e4, data=data).draws.dtype == np.float32
    assert jaxmc.sample(key, narrow, 1e4, data=data, dtype="float64").draws.dtype == np.float64


@pytest.mark.parametrize("data", [NARROW, OFFSET], ids=["narrow", "large density"])
def test_reported_where_it_cannot_switch(key, data):
    options = {"kernel": WALK, "num_draws": 200}
    with pytest.warns(jaxmc.SamplingWarning):
        forced = jaxmc.sample(key, narrow, data["mean"], data=data, dtype=np.float32, **options)
    assert forced.draws.dtype == np.float32
    assert "precision" in kinds(forced)
    assert "precision" in kinds(traced(key, data))


@jax.jit
def traced(key, data):
    return jaxmc.sample(key, narrow, data["mean"], data=data, kernel=WALK, num_draws=200)


def test_data_that_float32_would_round(key):
    times = 1.7e9 + np.random.default_rng(0).normal(40, 3, 20)
    result = jaxmc.sample(
        key, lambda x, t: stats.norm.logpdf(t - 1.7e9, x, 3).sum(), 0, data=times, kernel=WALK
    )
    assert_moments(result.draws, times.mean() - 1.7e9, 3 / np.sqrt(20))


def test_underflow_that_float64_avoids(key):
    # Chains are kept out of the tails, where float32 gives -inf, so only a probe can see it.
    result = jaxmc.sample(key, lambda x: jnp.log(jnp.exp(-0.5 * x**2 - 86)), 0.0, kernel=WALK)
    assert_moments(result.draws, 0, 1)


@pytest.mark.slow
def test_a_hundred_thousand_counts(key):
    counts = np.random.default_rng(0).poisson(5, 100_000)
    options = {"data": counts, "num_chains": 32, "num_draws": 200}
    result = jaxmc.sample(key, poisson_rate, {"rate": 3}, **options)
    shape, rate = 5 + counts.sum(), 2 + counts.size
    assert_moments(result.draws["rate"], shape / rate, np.sqrt(shape) / rate)


@pytest.mark.parametrize("was_traced", [False, True])
def test_closed_over_arrays_keep_their_precision(key, was_traced):
    readings = 1e4 + np.random.default_rng(0).normal(0, 1e-3, 9)

    def log_density(x):
        return stats.norm.logpdf(readings, x, 1e-3).sum()

    jitted = jax.jit(log_density)
    if was_traced:
        jitted(1e4)  # JAX now holds a float32 copy of the readings.
    result = jaxmc.sample(key, log_density, 1e4, kernel=WALK)
    assert_moments(result.draws, readings.mean(), 1e-3 / 3)
    assert jitted(1e4).dtype == np.float32
    assert jax.jit(lambda x: x * readings)(1.0).dtype == np.float32


def test_rounding_of_closed_over_arrays_is_noticed(key):
    times = 1.7e9 + np.random.default_rng(0).normal(40, 3, 20)

    def log_density(x):
        return stats.norm.logpdf(jnp.asarray(times) - 1.7e9, x, 3).sum()

    result = jaxmc.sample(key, log_density, 0, kernel=WALK)
    assert_moments(result.draws, times.mean() - 1.7e9, 3 / np.sqrt(20))


def test_a_kept_value_that_is_constant_up_to_rounding_is_no_problem(key):
    options = {"constraints": jaxmc.simplex, "keep": lambda x: jnp.cumsum(x), "kernel": WALK}
    assert not jaxmc.sample(key, lambda x: jnp.log(x).sum(), np.full(3, 1 / 3), **options).problems
