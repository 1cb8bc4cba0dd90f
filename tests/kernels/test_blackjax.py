"""BlackJAX's algorithms as kernels, and the counting of every kernel's evaluations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from tests.exact import SKEWED_PAIR, assert_moments, assert_skewed_pair

blackjax = pytest.importorskip("blackjax")


@pytest.mark.slow
def test_an_algorithm_is_given_the_constrained_density_of_its_block(key):
    blocks = {"scale": lambda f: blackjax.hmc(f, 0.1, jnp.ones(1), 4), "x": jaxmc.conditional()}
    result = jaxmc.sample(key, **SKEWED_PAIR, kernel=jaxmc.gibbs(blocks))
    assert_skewed_pair(result)
    assert result.num_evaluations == 128 * result.num_draws * (4 + 1)


@pytest.mark.slow
def test_a_bound_algorithm_runs_only_on_its_own_density(key):
    def log_gamma(x):
        return 2 * x - jnp.exp(x)

    result = jaxmc.sample(key, log_gamma, 0.0, kernel=blackjax.mala(log_gamma, 0.3))
    assert_moments(result.draws, 1 - np.euler_gamma, (np.pi**2 / 6 - 1) ** 0.5)
    with pytest.raises(ValueError, match="built on another density"):
        jaxmc.sample(key, lambda x: log_gamma(x) + x, 0.0, kernel=blackjax.mala(log_gamma, 0.3))


@pytest.mark.parametrize(
    "kernel",
    [
        jaxmc.random_walk(),
        jaxmc.slice_sampler(),
        jaxmc.elliptical_slice(lambda x: jaxmc.dist.Normal(jnp.zeros(2))),
        jaxmc.metropolis_hastings(lambda x: jaxmc.dist.Normal(x)),
        jaxmc.repeat(jaxmc.hmc(0.1, 1.0), 2),
        jaxmc.integer_walk(),
    ],
    ids=["walk", "slice", "elliptical", "hastings", "repeated hmc", "integers"],
)
def test_a_kernel_counts_the_evaluations_that_it_makes(key, kernel):
    calls = []

    def log_density(x):
        jax.debug.callback(lambda _: calls.append(1), x)
        return -5.0 * ((x - 1) ** 2).sum()

    target = jaxmc.Target(log_density)
    state = kernel.init(target, np.zeros(2))
    jax.effects_barrier()
    calls.clear()
    info = jax.jit(lambda noise: kernel.move(noise, target, state)[1])(jaxmc.Noise.of(key))
    count = float(info["num_evaluations"])
    jax.effects_barrier()
    assert count == len(calls) > 0
