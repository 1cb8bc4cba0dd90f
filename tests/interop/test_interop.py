import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jaxmc
from jaxmc.interop.numpyro_model import from_numpyro
from tests.exact import assert_mean, assert_moments

numpyro = pytest.importorskip("numpyro")
dist = numpyro.distributions
control_flow = pytest.importorskip("numpyro.contrib.control_flow")

POINTS = np.random.default_rng(0).multivariate_normal(np.zeros(3), 0.5 + 0.5 * np.eye(3), 12)
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def simplex():
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.array([1.0, 2, 3])))
    numpyro.sample("counts", dist.Multinomial(9, shares), obs=np.array([5, 1, 3]))


def lkj(points):
    factor = numpyro.sample("factor", dist.LKJCholesky(3, 2.0))
    numpyro.sample("matrix", dist.LKJ(3, 3.0))
    numpyro.sample("points", dist.MultivariateNormal(jnp.zeros(3), scale_tril=factor), obs=points)


def plates(errors, effects=None):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfNormal(5))
    with numpyro.plate("school", len(errors)):
        z = numpyro.sample("z", dist.Normal())
        numpyro.sample("effects", dist.Normal(mu + tau * z, errors), obs=effects)


def discrete(y):
    shift = numpyro.sample("shift", dist.Normal())
    flag = numpyro.sample("flag", dist.Bernoulli(0.3))
    with numpyro.plate("row", len(y)):
        label = numpyro.sample("label", dist.Categorical(jnp.array([0.2, 0.3, 0.5])))
        numpyro.sample("y", dist.Normal(shift + label + 0.5 * flag), obs=y)


def deterministic(x, y):
    slope = numpyro.sample("slope", dist.Uniform(-1, 3))
    line = numpyro.deterministic("line", slope * x)
    numpyro.sample("y", dist.Normal(line), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "args"),
    [
        (simplex, ()),
        (lkj, (POINTS,)),
        (plates, (ERRORS, EFFECTS)),
        (discrete, (np.array([0.1, 2.5, 1.0]),)),
        (deterministic, (np.array([0.5, -1.0]), np.array([1.0, -2.5]))),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_posteriors_agree_with_numpyro(key, model, args):
    kernel = numpyro.infer.NUTS(model)
    kernel = numpyro.infer.DiscreteHMCGibbs(kernel) if model is discrete else kernel
    peer = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=30_000, progress_bar=False)
    peer.run(key, *args)
    expected = {name: np.asarray(x, float) for name, x in peer.get_samples().items()}
    result = jaxmc.sample(key, **from_numpyro(model, *args))
    assert result.draws.keys() == expected.keys()
    for name, draws in expected.items():
        slack = 0.06 * draws.std(0) + 1e-4
        assert (abs(result.mean[name] - draws.mean(0)) < slack).all(), name
        assert (abs(result.std[name] - draws.std(0)) < slack).all(), name


@pytest.mark.slow
def test_awkward_supports_match_their_exact_means(key):
    def model():
        top = numpyro.sample("top", dist.Gamma(6.0, 2.0))
        numpyro.sample("below", dist.Uniform(0, top))
        numpyro.sample("wishart", dist.Wishart(6.0, scale_matrix=jnp.array([[1, 0.5], [0.5, 2]])))
        flat = numpyro.sample("flat", dist.ImproperUniform(dist.constraints.positive, (), ()))
        numpyro.factor("tilt", 3 * jnp.log(flat) - flat)
        numpyro.sample("contrasts", dist.ZeroSumNormal(1.0, (3,)))

    result = jaxmc.sample(key, **from_numpyro(model))
    exact = {"top": 3, "below": 1.5, "wishart": [[6, 3], [3, 12]], "flat": 4, "contrasts": 0}
    for name, mean in exact.items():
        assert (abs(result.mean[name] - np.array(mean)) < 0.04 * result.std[name]).all(), name
    np.testing.assert_allclose(result.std["contrasts"], (2 / 3) ** 0.5, rtol=0.04)


def density_at(arguments, **position):
    target = jaxmc.Target(arguments["log_density"], arguments["data"], arguments["constraints"])
    return float(target(jax.tree.map(jnp.asarray, position)))


def test_masks_scales_and_factors_enter_the_density():
    def model(y, seen):
        mu = numpyro.sample("mu", dist.Normal().mask(False))
        numpyro.factor("penalty", -abs(mu))
        with numpyro.handlers.mask(mask=seen), numpyro.handlers.scale(scale=2.0):
            numpyro.sample("y", dist.Normal(mu), obs=y)

    arguments = from_numpyro(model, np.array([1.0, 50.0]), np.array([True, False]))
    assert density_at(arguments, mu=0.5) == pytest.approx(2 * stats.norm.logpdf(0.5) - 0.5)


def test_pandas_arguments_travel_as_data():
    def model(table, y, scale):
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("y", dist.Normal(slope * table["x"], scale), obs=y)

    table = pd.DataFrame({"x": [1.0, 2.0], "y": [1.0, 2.0], "name": ["a", "b"]})
    arguments = from_numpyro(model, table, y=table["y"], scale=1.0)
    assert arguments["data"].keys() == {"table", "y"}
    arguments["data"]["y"] = np.array([2.0, 2.0])
    assert density_at(arguments, slope=1.0) == pytest.approx(stats.norm.logpdf([1, 1, 0]).sum())


def test_a_model_that_needs_its_arguments_values_gets_them():
    def model(group):
        means = numpyro.sample("means", dist.Normal().expand([len(np.unique(group))]))
        numpyro.sample("y", dist.Normal(means[group]), obs=np.zeros(3))

    arguments = from_numpyro(model, pd.Series([0, 1, 1]))
    expected = stats.norm.logpdf([1, 2, 1, 2, 2]).sum()
    assert density_at(arguments, means=np.array([1.0, 2.0])) == pytest.approx(expected)


def test_a_bound_from_the_data_follows_new_data():
    def model(top):
        numpyro.sample("x", dist.Uniform(0, top[0]))

    arguments = from_numpyro(model, np.array([2.0]))
    assert arguments["keep"](arguments["init"], {"top": jnp.array([8.0])})["x"] == 4


def test_sites_inside_a_scan_are_read():
    def model():
        def step(last, _):
            return numpyro.sample("x", dist.Normal(last)), None

        control_flow.scan(step, 0.0, None, length=3)

    expected = stats.norm.logpdf([1, 2, -1]).sum()
    assert density_at(from_numpyro(model), x=np.array([1.0, 3, 2])) == pytest.approx(expected)


def network(x, y, hidden):
    sizes = [1] + hidden + [1]  # noqa: RUF005
    for layer, shape in enumerate(itertools.pairwise(sizes)):
        x = x @ numpyro.sample(f"w{layer}", dist.Normal().expand(shape))
    numpyro.sample("y", dist.Normal(x[:, 0]), obs=y - y.mean())


@pytest.mark.parametrize("given", [np.array, list])
@pytest.mark.parametrize("is_nested", [False, True])
def test_lists_stay_lists_unless_the_model_needs_arrays(given, is_nested):
    inputs = {"x": given([[1.0], [2.0]]), "y": given([0.0, 2.0]), "hidden": [4, 3]}
    if is_nested:
        arguments = from_numpyro(lambda inputs: network(**inputs), inputs)
    else:
        arguments = from_numpyro(network, **inputs)
    assert [w.shape for w in arguments["init"].values()] == [(1, 4), (4, 3), (3, 1)]
    expected = stats.norm.logpdf([-1, 1] + [0] * 19).sum()
    assert density_at(arguments, **arguments["init"]) == pytest.approx(expected)


def test_lists_of_observations_work():
    arguments = from_numpyro(deterministic, [0.5, -1.0], [1.0, -2.5])
    expected = stats.norm.logpdf([0, 0.5]).sum() - np.log(4)
    assert density_at(arguments, slope=2.0) == pytest.approx(expected)


def test_arguments_are_read_as_data_is():
    x = pd.Series([0.5, -1.0])
    with pytest.raises(ValueError, match="same labels in different orders"):
        from_numpyro(deterministic, x, y=2 * x[::-1])

    def model(county):
        numpyro.sample("cells", dist.Normal().expand([np.max(county * 5) + 1]))

    assert from_numpyro(model, np.array([59], np.int8))["init"]["cells"].shape == (296,)


def imputing(family, y):
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", family(mu), obs=y, obs_mask=~jnp.isnan(y))


def imputing_in_a_scan(family, y):
    def step(mu, y):
        return mu, numpyro.sample("y", family(mu), obs=y, obs_mask=~jnp.isnan(y))

    control_flow.scan(step, numpyro.sample("mu", dist.Normal()), y)


@pytest.mark.parametrize("model", [imputing, imputing_in_a_scan])
@pytest.mark.parametrize("family", [dist.Normal, dist.LogNormal])
@pytest.mark.slow
def test_entries_that_obs_mask_leaves_unused_are_standard_normal(model, family):
    arguments = from_numpyro(model, family, np.array([1.0, np.nan]))
    for mu, unused, missing in [(0.5, 3.0, 1.0), (-1.0, -2.0, 0.5)]:
        observed = 1.0 if family is dist.Normal else 0.0
        expected = stats.norm.logpdf([mu, observed - mu, missing - mu]).sum() - unused**2 / 2
        found = density_at(arguments, mu=mu, y_unobserved=np.array([unused, missing]))
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_obs_mask_gives_the_exact_posterior(key):
    arguments = from_numpyro(imputing, dist.LogNormal, np.exp([1.0, np.nan, 2.0]))
    result = jaxmc.sample(key, **arguments)
    assert_moments(result.draws["mu"], 1, np.sqrt(1 / 3))
    assert_moments(np.log(result.draws["y"][..., 1]), 1, np.sqrt(4 / 3))


def above_the_data():
    top = numpyro.sample("top", dist.HalfNormal(1000).expand([20]))
    numpyro.factor("seen", jnp.where(top > 500, 0, -jnp.inf))


def far_from_zero():
    x = numpyro.sample("x", dist.Normal(1e6, 1))
    numpyro.sample("below", dist.Uniform(0, x - 9e5))


def zero_scale():
    scale = numpyro.sample("scale", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Normal(0, scale), obs=1.0)


def unlikely_count():
    count = numpyro.sample("count", dist.DiscreteUniform(0, 9))
    numpyro.factor("seen", jnp.where(count == 9, 0, -jnp.inf))


@pytest.mark.parametrize("model", [above_the_data, far_from_zero, zero_scale, unlikely_count])
@pytest.mark.slow
def test_an_infeasible_start_is_replaced(model):
    arguments = from_numpyro(model)
    assert np.isfinite(density_at(arguments, **arguments["init"]))


def directions():
    numpyro.sample("angle", dist.VonMises(3.1, 20.0))
    numpyro.sample("contrasts", dist.ZeroSumNormal(1.0, (3,)))
    numpyro.sample("table", dist.ZeroSumNormal(1.0, (2, 3)))
    axis = numpyro.sample("axis", dist.ImproperUniform(dist.constraints.sphere, (), (3,)))
    numpyro.factor("pull", 2 * axis[0])


@pytest.mark.slow
def test_circles_spheres_and_zero_sums_get_their_constraints():
    arguments = from_numpyro(directions)
    found = {name: str(constraint) for name, constraint in arguments["constraints"].items()}
    circle = f"circular({-np.pi}, {np.pi})"
    assert found == {"angle": circle, "contrasts": "sum_to_zero", "axis": "unit_vector"}
    assert np.isfinite(density_at(arguments, **arguments["init"]))


@pytest.mark.slow
def test_circles_spheres_and_zero_sums_match_their_exact_moments(key):
    def keep(p):
        return jnp.array([jnp.sin(p["angle"]), p["axis"][0], p["contrasts"][0] ** 2])

    result = jaxmc.sample(key, **from_numpyro(directions) | {"keep": keep})
    exact = [np.sin(3.1) * special.i1(20) / special.i0(20), 1 / np.tanh(2) - 1 / 2, 2 / 3]
    assert (abs(result.mean - np.array(exact)) < 0.05 * result.std).all()


def subsampled(*_):
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("x", dist.Normal())
    return 0.0, None


UNMAPPABLE = dist.ImproperUniform(dist.constraints.Constraint(), (), ())


def moving_range():
    numpyro.sample("k", dist.Binomial(numpyro.sample("n", dist.DiscreteUniform(1, 5)), 0.5))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled, "'rows' subsamples"),
        (lambda: control_flow.scan(subsampled, 0.0, None, length=3), "'rows' subsamples"),
        (lambda: control_flow.cond(True, subsampled, subsampled, None), "'rows' subsamples"),
        (moving_range, "'k' needs one fixed range"),
        (lambda: numpyro.sample("k", dist.Multinomial(3, jnp.ones(2) / 2)), "'k' needs one fixed"),
        (lambda: numpyro.sample("u", UNMAPPABLE), "'u' has the support"),
        (lambda: numpyro.sample("y", dist.Normal(), obs=1.0), "no latent site"),
    ],
)
def test_what_cannot_be_right_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        from_numpyro(model)


@pytest.mark.slow
def test_tfp_distributions_run_in_a_numpyro_model(key):
    tfd = pytest.importorskip("tensorflow_probability.substrates.jax").distributions

    def model():
        rate = numpyro.sample("rate", tfd.Gamma(5.0, 2.0))
        numpyro.sample("share", tfd.Beta(2.0, 6.0))
        numpyro.sample("weights", tfd.Dirichlet(jnp.array([1.0, 2, 5])))
        numpyro.sample("below", tfd.Uniform(0.0, rate))
        with numpyro.plate("row", 5):
            numpyro.sample("coin", tfd.Bernoulli(probs=0.3))
            numpyro.sample("noise", tfd.Normal(1.0, 2.0))
            numpyro.sample("counts", tfd.Poisson(rate), obs=jnp.array([4.0, 7, 5, 3, 6]))

    result = jaxmc.sample(key, **jaxmc.from_numpyro(model))
    exact = {"rate": 30 / 7, "share": 0.25, "below": 15 / 7, "coin": 0.3, "noise": 1}
    for name, mean in (exact | {"weights": np.array([1, 2, 5]) / 8}).items():
        assert_mean(result.draws[name], mean)
    assert_mean(result.predict(key)["counts"], 30 / 7)


@pytest.mark.slow
def test_a_reparameterized_angle_is_sampled_on_the_circle(key):
    @numpyro.handlers.reparam(config={"angle": numpyro.infer.reparam.CircularReparam()})
    def model():
        numpyro.sample("angle", numpyro.distributions.VonMises(3.0, 2.0))

    draws = jaxmc.sample(key, **jaxmc.from_numpyro(model)).draws
    assert abs(draws["angle_unwrapped"]).max() <= np.float32(np.pi)
    assert_mean(np.cos(draws["angle"] - 3), special.i1(2) / special.i0(2))
