"""`smc` against exact evidences and posteriors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from benchmarks.models import evidence
from jaxmc import dist
from jaxmc.kernels.multiscale import Multiscale
from jaxmc.sequential import annealing
from tests.exact import POISSON_MEAN, POISSON_SD, assert_moments, kinds

pytest.importorskip("numpyro")
slow = pytest.mark.slow
ignoring_problems = pytest.mark.filterwarnings("ignore::jaxmc.SamplingWarning")


def fit(key, case, **options):
    return jaxmc.smc(key, case.log_likelihood, case.prior(), **options)


def assert_evidence(result, exact):
    assert result.log_evidence_error < 0.2
    assert abs(result.log_evidence - exact) < 4.5 * result.log_evidence_error


def test_a_poisson_rate(key):
    case = evidence.poisson_rate()
    result = fit(key, case)
    assert result.ok and result.draws["rate"].shape == (16, result.num_draws)
    assert_evidence(result, case.log_evidence)
    assert_moments(result.draws["rate"], POISSON_MEAN, POISSON_SD)
    assert [mode.weight for mode in result.modes] == [1]


def test_a_fault_in_the_weights_is_seen(key, monkeypatch):
    sound, case = annealing.resampled, evidence.poisson_rate()
    monkeypatch.setattr(annealing, "resampled", lambda logs, offsets: sound(1.1 * logs, offsets))
    with pytest.raises(AssertionError):
        assert_evidence(fit(key, case), case.log_evidence)


@slow
def test_the_error_is_honest():
    case = evidence.eight_schools()
    runs = [fit(jax.random.key(seed), case, num_particles=256) for seed in range(20)]
    squares = sum(((x.log_evidence - case.log_evidence) / x.log_evidence_error) ** 2 for x in runs)
    # Each error is estimated from 16 runs, which widens the squares by 15 / 13.
    assert stats.chi2.ppf(1e-3, 20) < squares * 13 / 15 < stats.chi2.isf(1e-3, 20)


@slow
@pytest.mark.parametrize("case", [evidence.selection(), evidence.regression(30)])
def test_discrete_and_correlated_models(key, case):
    result = fit(key, case)
    assert result.ok
    assert_evidence(result, case.log_evidence)


@slow
def test_unequal_modes_get_their_weights(key):
    result = fit(key, evidence.unequal_modes())
    assert_evidence(result, 0)
    wide, narrow = result.modes
    assert (narrow.mean["x"] < -1).all() and (wide.std["x"] > narrow.std["x"]).all()
    assert abs(narrow.weight - 0.25) < 4.5 * narrow.weight_error < 0.15
    assert "2 modes" in str(result.summary())


@slow
@ignoring_problems
def test_an_evidence_that_has_not_settled_has_no_small_error(key):
    result = fit(key, evidence.planets(2), num_particles=32)
    assert "unsettled_evidence" in kinds(result) and result.log_evidence_error == np.inf


@slow
@ignoring_problems
def test_a_narrow_mode_that_every_run_loses_is_reported(key):
    def log_likelihood(x):
        rest = dist.Normal(0.0, jnp.where(x[0] > 0, 1, 0.05)).log_prob(x[1:]).sum()
        return rest + dist.Normal(2.0, 0.2).log_prob(abs(x[0]))

    result = jaxmc.smc(key, log_likelihood, dist.Normal(np.zeros(12), 2.0), num_particles=128)
    assert "other_mode" in kinds(result) and result.log_evidence_error == np.inf


@slow
def test_a_likelihood_with_a_wall_and_a_kernel_of_the_users_choice(key):
    def log_likelihood(x):
        return jnp.where(x > 1, -x, -jnp.inf)

    result = jaxmc.smc(key, log_likelihood, dist.Exponential(1.0), kernel=jaxmc.slice_sampler())
    assert_evidence(result, -2 - np.log(2))
    assert_moments(result.draws, 1.5, 0.5)
    assert "slice" in str(result.kernel)


@slow
def test_rounding_moves_the_run_to_float64(key):
    result = jaxmc.smc(key, lambda x: 1e8 - (x - 1) ** 2 / 2, dist.Normal(0.0, 1.0))
    assert result.draws.dtype == np.float64
    assert_evidence(result, 1e8 - 0.25 - np.log(2) / 2)


@slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_the_default_moves_are_invariant(key, is_sound):
    def draw(key):
        first, second = jax.random.split(key)
        scale = jax.random.gamma(first, 3.0)
        return jnp.stack([jnp.log(scale), scale + jax.random.normal(second)])

    def log_density(x):
        return 3 * x[0] - jnp.exp(x[0]) - (x[1] - jnp.exp(x[0])) ** 2 / 2

    class Uncorrected(Multiscale):
        def _redrawn(self, *args):
            fresh, hastings = Multiscale._redrawn(self, *args)
            return fresh, 0.8 * hastings

    edges = jnp.linspace(0, 1, 65) ** jnp.array([[2.0], [0.5]])
    steps = (jnp.array([0.3, 1]), jnp.array([[1.0, 0], [1, 1]]), jnp.float32(2))
    numbers = (jnp.zeros(2), jnp.full(2, 0.7), edges, *steps)
    kernel = (Multiscale if is_sound else jaxmc.pytree(Uncorrected))(*numbers)
    assert jaxmc.testing.invariance(key, kernel, log_density, draw).passed == is_sound
