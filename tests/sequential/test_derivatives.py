"""The derivative of the log evidence, and of an expectation without that of its function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import stats

import jaxmc
from jaxmc import dist


def exact(shape, exposure, count):
    """A Poisson count with a Gamma prior is negative binomial."""
    return stats.nbinom.logpmf(count, shape, 2 / (2 + exposure))


@pytest.mark.slow
def test_the_evidence_is_differentiable_in_the_prior_and_the_data(key):
    def fit(shape, exposure, count):
        def log_likelihood(rate, exposure):
            return stats.poisson.logpmf(count, rate * exposure)

        return jaxmc.smc(key, log_likelihood, dist.Gamma(shape, 2), exposure, num_particles=512)

    def total(shape, exposure):
        return lax.map(lambda count: fit(shape, exposure, count), counts).log_evidence.sum()

    counts = jnp.array([0, 9])
    expected = jax.grad(lambda *x: exact(*x, counts).sum(), (0, 1))(3.0, 1.5)
    # The posterior sds of the two scores are under 1.4, with some thousands of effective draws.
    np.testing.assert_allclose(jax.jit(jax.grad(total, (0, 1)))(3.0, 1.5), expected, atol=0.08)
    assert min(map(abs, expected)) > 0.2


@pytest.mark.slow
def test_a_derivative_that_would_be_wrong_is_not_given(key):
    def fit(scale):
        return jaxmc.smc(key, lambda x: -scale * x**2, dist.Normal(1, 1), num_particles=32)

    assert np.isnan(jax.jit(jax.grad(lambda scale: fit(scale).mean))(1.0))
    with pytest.raises(TypeError, match="bound"):
        jax.grad(lambda top: jaxmc.smc(key, lambda x: -x, dist.Uniform(0, top)).log_evidence)(1.0)


@pytest.mark.slow
def test_variational_monte_carlo_can_leave_out_the_local_energys_derivative(key):
    """For the harmonic oscillator and the trial function exp(-a x^2), E = a / 2 + 1 / (8 a)."""

    def by_chain(a, differentiate_fn):
        options = {"data": a, "full_output": True, "differentiate_fn": differentiate_fn}
        energy = lambda x, a: a + x**2 * (0.5 - 2 * a**2)  # noqa: E731
        return jaxmc.expectation(key, energy, lambda x, a: -2 * a * x**2, 0.0, **options).by_chain

    whole, short = (jaxmc.Estimate(jax.jacfwd(by_chain)(0.45, flag)) for flag in (True, False))
    assert abs(short.value - (0.5 - 1 / (8 * 0.45**2))) < 4.5 * short.error
    assert short.error < whole.error / 2
