"""Switching to `fit` takes one line, and the libraries' and ArviZ's own tools then work."""

import arviz as az
import jax
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib import pyplot

import jaxmc
from jaxmc.run import sizing

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(50, 5, 60), np.arange(60) % 6
Y = 10 + 2 * X + RNG.normal(size=6)[GROUP] + RNG.normal(size=60)
IS_ARVIZ_1 = not az.__version__.startswith("0.")


def assert_agree(ours, theirs):
    """Means within five Monte Carlo errors, and spreads within 15%, in all that both hold."""
    assert set(ours.data_vars) == set(theirs.data_vars)
    for name in ours.data_vars:
        assert ours[name].dims == theirs[name].dims
        pair = [np.asarray(x[name], float) for x in (ours, theirs)]
        errors = np.hypot(*(jaxmc.diagnostics.mcse_mean(x) for x in pair))
        assert (abs(pair[0].mean((0, 1)) - pair[1].mean((0, 1))) < 5 * errors).all(), name
        spreads = [np.subtract(*np.quantile(x, [0.9, 0.1], (0, 1))) for x in pair]
        np.testing.assert_allclose(*spreads, rtol=0.15, err_msg=name)


def assert_arviz_passes(data):
    chains = data.posterior.sizes["chain"]
    for name in data.posterior.data_vars:
        assert az.rhat(data, var_names=name)[name].max() <= 1.01
        for method in ("bulk", "tail"):
            assert az.ess(data, var_names=name, method=method)[name].min() >= 100 * chains
    assert data.posterior.attrs["jaxmc_ok"] and data.posterior.attrs["inference_library"] == "jaxmc"


def line(x, y=None, power=1):
    slope, level = (
        numpyro.sample("slope", dist.Normal(0, 5)),
        numpyro.sample("level", dist.Normal(0, 200)),
    )
    trend = numpyro.deterministic("trend", slope * (x - 50) ** power)
    sd = numpyro.sample("sd", dist.HalfNormal(2))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(level + trend, sd), obs=y)


@pytest.mark.slow
def test_a_numpyro_analysis_switches(key):
    from numpyro.infer import MCMC, NUTS, Predictive

    ours = jaxmc.fit(line, X, y=Y, random_seed=1)
    assert_arviz_passes(ours)
    mcmc = MCMC(NUTS(line), num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(key, X, y=Y)
    samples = {name: x.values for name, x in ours.posterior.data_vars.items()}
    found = [samples, mcmc.get_samples(group_by_chain=True)]
    found = [x | Predictive(line, x, batch_ndims=2)(key, np.array([40.0, 70])) for x in found]
    assert_agree(*(az.dict_to_dataset(jax.device_get(x)) for x in found))
    other = jaxmc.fit(
        line, X, y=Y, power=2, random_seed=1, draws=300, chains=4, var_names=["slope"]
    )
    assert list(other.posterior.data_vars) == ["slope"] and other.posterior["slope"].shape == (
        4,
        300,
    )
    assert az.compare({"square": other, "line": ours}).index[0] == "line"
    assert ours.constant_data["x"].dims == ours.observed_data["y"].dims == ("row",)
    assert set(ours.log_prior.data_vars) == {"slope", "level", "sd"}
    np.testing.assert_allclose(
        ours.log_prior["slope"], dist.Normal(0, 5).log_prob(samples["slope"]), rtol=1e-5
    )


@pytest.mark.slow
def test_the_whole_schema_serves_arviz_with_pymc_or_without(key):
    result = jaxmc.sample(key, **jaxmc.from_numpyro(line, X, y=Y), num_chains=16, save_warmup=True)
    future = result.predict(key, np.array([40.0, 70]), variables=["y", "trend"])
    np.testing.assert_allclose(
        future["trend"], result.draws["slope"][..., None] * np.array([-10, 20]), rtol=1e-5
    )
    assert result.predict(key, max_draws=160)["y"].shape == (16, 10, 60)
    with pytest.raises(ValueError, match="trend"):
        result.predict(key, variables="tend")
    data = result.to_arviz(
        log_likelihood=True,
        log_prior=True,
        posterior_predictive=result.predict(key),
        predictions=future,
    )
    assert data.predictions["y"].shape[2:] == (2,)
    assert (
        data.warmup_posterior["slope"].shape
        == data.warmup_sample_stats["n_steps"].shape
        == (16, result.num_warmup)
    )
    assert (data.sample_stats["step_size"] == result.kernel.step_size).all()
    if IS_ARVIZ_1:
        matplotlib.use("Agg")
        az.plot_lm(data, x="x", y="y")
        pyplot.close("all")
        assert az.psense_summary(data, var_names="slope").loc["slope", "likelihood"] > 0.05


@pytest.mark.slow
def test_a_run_that_may_not_grow_enough_has_a_problem(monkeypatch):
    monkeypatch.setattr(sizing, "_DEFAULT_BYTES", 1e6)
    with pytest.warns(jaxmc.SamplingWarning, match="short_chains"):
        data = jaxmc.fit(line, X, y=Y, random_seed=1)
    assert (
        not data.posterior.attrs["jaxmc_ok"]
        and "short_chains" in data.posterior.attrs["jaxmc_problems"]
    )


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((), {}, "with model"),
        (("y ~ x",), {}, "takes a PyMC, Bambi or NumPyro"),
        ((line, X, Y), {"var_names": ["slop"]}, "slope"),
        ((line, X, Y), {"initvals": {"sigma": 1}}, "sigma"),
        ((line, X, Y), {"chains": 0}, "chains must"),
        ((line, X, Y), {"idata_kwargs": {"loglik": True}}, "log_likelihood"),
    ],
)
def test_bad_options_are_refused(args, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxmc.fit(*args, **options)


@pytest.mark.slow
def test_a_pymc_analysis_switches():
    pm = pytest.importorskip("pymc")
    with pm.Model(coords={"row": range(60), "side": ["left", "right"]}):
        x = pm.Data("x", (X - 50) / 5, dims="row")
        trend = pm.Deterministic(
            "trend", x[:, None] * pm.Normal("slope", dims="side"), dims=("row", "side")
        )
        sd = pm.HalfNormal("sd", 2)
        pairs = np.c_[Y - Y.mean(), Y[::-1] - Y.mean()] / 10
        pm.MvNormal("y", trend, sd**2 * np.eye(2), observed=pairs, dims=("row", "side"))
        options = {
            "random_seed": 1,
            "progressbar": False,
            "chains": 2,
            "cores": 1,
            "initvals": {sd: 1},
        }
        ours = jaxmc.fit(2000, **options, idata_kwargs={"log_likelihood": True})
        theirs = pm.sample(2000, **options)
        assert ours.log_likelihood["y"].dims[2:] == ("row",) and ours.observed_data["y"].dims == (
            "row",
            "side",
        )
        for data in (ours, theirs):
            pm.sample_posterior_predictive(
                data, extend_inferencedata=True, random_seed=2, progressbar=False
            )
        with pytest.raises(TypeError, match="no option 'step'"):
            jaxmc.fit(step=None)
    assert_arviz_passes(ours)
    assert ours.posterior["slope"].shape == (2, 2000, 2) and list(ours.posterior["side"]) == [
        "left",
        "right",
    ]
    for group in ("posterior", "posterior_predictive"):
        assert_agree(ours[group], theirs[group])
    assert ours.constant_data["x"].equals(theirs.constant_data["x"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formulas", "family"),
    [
        (["y ~ x + (1|group)"], "gaussian"),
        (["y ~ bs(x, df=4)", "sigma ~ x"], "gaussian"),
        (["visits ~ x"], "hurdle_gamma"),
    ],
    ids=["group effects", "splines and distributional", "hurdle"],
)
def test_a_bambi_analysis_on_pymc_switches(formulas, family):
    bambi = pytest.importorskip("bambi")
    rng = np.random.default_rng(1)
    visits = rng.gamma(4, np.exp(X / 20 - 3)) * (rng.random(60) < 0.7)
    table = pd.DataFrame({"x": X, "y": Y, "group": GROUP.astype(str), "visits": visits})
    priors = {"1|group": bambi.Prior("Normal", mu=0, sigma=bambi.Prior("Gamma", alpha=8, beta=8))}
    model = bambi.Model(
        bambi.Formula(*formulas),
        table,
        family=family,
        priors=priors if "|" in formulas[0] else None,
    )
    options = {"random_seed": 1, "progressbar": False, "draws": 1500, "chains": 2, "cores": 1}
    ours, theirs = jaxmc.fit(model, **options), model.fit(**options)
    assert_arviz_passes(ours)
    assert_agree(ours.posterior, theirs.posterior)
    for data in (ours, theirs):
        model.predict(data, data=table[:3], kind="response", random_seed=2)
    assert_agree(ours.posterior_predictive, theirs.posterior_predictive)
