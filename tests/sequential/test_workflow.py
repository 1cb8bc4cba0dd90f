"""What a result of `smc` is used with, and what `smc` refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxmc
from jaxmc import dist
from jaxmc.sequential.annealing import Annealer
from tests.exact import COUNTS, assert_moments, kinds
from tests.sequential.test_evidence import assert_evidence

slow = pytest.mark.slow
PRIOR = {"rate": dist.Gamma(5.0, 2.0)}


def log_likelihood(p, counts):
    return dist.Poisson(p["rate"]).log_prob(counts).sum()


def assert_exact(result, counts=COUNTS):
    shape, rate = 5 + np.sum(counts), 2 + len(counts)
    exact = special.gammaln(shape) - shape * np.log(rate) - special.gammaln(5) + 5 * np.log(2)
    assert_evidence(result, exact - special.gammaln(np.add(counts, 1)).sum())
    assert_moments(result.draws["rate"], shape / rate, shape**0.5 / rate)


@pytest.mark.slow
def test_data_arrives_in_batches_of_any_length(key):
    result = jaxmc.smc(key, log_likelihood, PRIOR, COUNTS[:10].tolist())
    for index, (start, stop) in enumerate([(10, 20), (20, 50)]):
        result = result.update(jax.random.key(index + 1), COUNTS[start:stop])
        assert_exact(result, COUNTS[:stop])


@slow
def test_a_saved_result_opens_and_takes_more_data(key, tmp_path):
    result = jaxmc.smc(key, log_likelihood, PRIOR, COUNTS[:10])
    result.save(tmp_path / "run")
    loaded = jaxmc.load(tmp_path / "run")
    assert str(loaded.summary()) == str(result.summary())
    np.testing.assert_array_equal(loaded.draws["rate"], result.draws["rate"])
    with pytest.raises(ValueError, match="so_far"):
        loaded.update(key, COUNTS[10:])
    with pytest.raises(ValueError, match="another prior, likelihood or data"):
        loaded.update(key, COUNTS[10:], so_far=(log_likelihood, PRIOR, COUNTS[:10] + 1))
    so_far = (log_likelihood, PRIOR, COUNTS[:10])
    assert_exact(loaded.update(jax.random.key(1), COUNTS[10:], so_far=so_far))


@slow
def test_it_runs_under_jit_and_over_devices(key):
    assert_exact(jax.jit(lambda key, y: jaxmc.smc(key, log_likelihood, PRIOR, y))(key, COUNTS))
    assert_exact(jaxmc.smc(key, log_likelihood, PRIOR, COUNTS, devices=4))


@slow
def test_an_interrupted_run_keeps_its_work(key, monkeypatch):
    cooled = Annealer.cooled

    def interrupted(self, population):
        if population.num_temperatures == 2:
            raise KeyboardInterrupt
        return cooled(self, population)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Annealer, "cooled", interrupted)
        jaxmc.smc(key, log_likelihood, PRIOR, COUNTS)
    partial = jaxmc.interrupted()
    assert kinds(partial) == {"unfinished"} and partial.log_evidence_error == np.inf
    assert_exact(jaxmc.resume(partial))


@slow
def test_a_numpyro_model_is_fitted_predicted_plotted_and_exported(key):
    numpyro, _ = pytest.importorskip("numpyro"), pytest.importorskip("arviz")
    pytest.importorskip("matplotlib").use("Agg")

    def model(size, counts=None):
        rate = numpyro.sample("rate", numpyro.distributions.Gamma(5, 2))
        numpyro.deterministic("gap", 1 / rate)
        numpyro.sample("counts", numpyro.distributions.Poisson(rate).expand([size]), obs=counts)

    first = jaxmc.smc(key, jaxmc.from_numpyro(model, 10, counts=COUNTS[:10]))
    assert_exact(first, COUNTS[:10])
    np.testing.assert_allclose(first.draws["gap"] * first.draws["rate"], 1, rtol=1e-5)
    predicted = first.predict(key, 3)["counts"]
    assert predicted.shape[2:] == (3,) and abs(predicted.mean() - first.mean["rate"]) < 0.1
    assert first.to_arviz(log_likelihood=True).log_likelihood["counts"].shape[2:] == (10,)
    assert jaxmc.plot.overview(first).size
    assert_exact(first.update(jax.random.key(1), jaxmc.from_numpyro(model, 40, counts=COUNTS[10:])))


@slow
def test_a_pymc_model(key):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Poisson("counts", pm.Gamma("rate", 5, 2), observed=COUNTS)
    assert_exact(jaxmc.smc(key, jaxmc.from_pymc(model)))
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("level"), observed=[1.0])
    with pytest.raises(ValueError, match=r"level.*improper|improper.*level"):
        jaxmc.smc(key, jaxmc.from_pymc(model))


def test_an_improper_prior_is_refused(key):
    numpyro = pytest.importorskip("numpyro")
    flat = numpyro.distributions.ImproperUniform(numpyro.distributions.constraints.real, (), ())
    with pytest.raises(ValueError, match=r"level.*improper|improper.*level"):
        jaxmc.smc(key, lambda p: -(p["level"] ** 2), {"level": flat})
    model = jaxmc.from_numpyro(lambda: numpyro.factor("fit", -(numpyro.sample("level", flat) ** 2)))
    with pytest.raises(ValueError, match=r"level.*improper|improper.*level"):
        jaxmc.smc(key, model)


@pytest.mark.parametrize("value", [np.nan, pytest.param(-np.inf, marks=slow)])
def test_a_likelihood_that_is_almost_nowhere_finite_is_refused(key, value):
    with pytest.raises(ValueError, match=f"(?i)is {value} almost everywhere"):
        jaxmc.smc(key, lambda x: jnp.where(x > 4.5, 0, value), dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("prior", "error", "message"),
    [
        ({"speed": dist.Gamma(5.0, 2.0)}, ValueError, "speed.*names and shapes.*rate"),
        ({"rate": dist.Gamma(np.full(3, 5.0), 2.0)}, ValueError, r"\(3,\).*names and shapes"),
        ({"rate": 3.0}, TypeError, "prior of rate must be a distribution"),
        (None, TypeError, "a log likelihood and a prior"),
    ],
)
def test_a_prior_that_does_not_match_is_refused(key, prior, error, message):
    with pytest.raises(error, match=message):
        jaxmc.smc(key, log_likelihood, prior, COUNTS)
