"""No value of a discrete variable, and no mode, is lost in silence."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxmc
from benchmarks.models import textbook
from jaxmc.kernels.gibbs.discrete import Enumerated
from tests.exact import assert_mean, kinds
from tests.runs import ignoring_problems

normal = stats.norm.logpdf
slow = pytest.mark.slow


def switched(p):
    """Both values of z explain the observation equally well."""
    return normal(p["x"], 12 * p["z"]) + normal(6.0, p["x"], 5)


SWITCHED = {
    "log_density": switched,
    "init": {"z": 0, "x": 0.0},
    "constraints": {"z": jaxmc.integers(0, 1)},
}


@pytest.mark.slow
def test_a_yes_or_no_variable_gets_its_probability(key):
    assert_mean(jaxmc.sample(key, **SWITCHED).draws["z"], 0.5)


@slow
def test_a_yes_or_no_site_of_numpyro_gets_its_probability(key):
    numpyro = pytest.importorskip("numpyro")
    d = numpyro.distributions

    def model():
        x = numpyro.sample("x", d.Normal(12.0 * numpyro.sample("z", d.Bernoulli(0.2))))
        numpyro.sample("y", d.Normal(x, 5), obs=6.0)

    assert_mean(jaxmc.sample(key, **jaxmc.from_numpyro(model)).draws["z"], 0.2)


@ignoring_problems
@pytest.mark.parametrize(
    "kernel",
    [
        jaxmc.gibbs(),
        pytest.param(jaxmc.gibbs({"z": jaxmc.discrete([0, 1]), "x": jaxmc.hmc()}), marks=slow),
    ],
    ids=["derived", "by hand"],
)
def test_a_sweep_that_cannot_switch_says_so(key, kernel):
    assert "chains_disagree" in kinds(jaxmc.sample(key, **SWITCHED, kernel=kernel))


@ignoring_problems
@slow
def test_a_discrete_variable_that_never_left_a_shared_start_is_reported(key):
    starts = jaxmc.per_chain({"z": np.zeros(128), "x": np.linspace(-1, 1, 128)})
    result = jaxmc.sample(key, **SWITCHED | {"init": starts}, kernel=jaxmc.gibbs())
    assert [x.kind for x in result.problems if "same z" in x.message] == ["constant"]


@slow
@pytest.mark.parametrize("kernel", [None, jaxmc.gibbs()], ids=["default", "gibbs"])
def test_the_best_of_three_predictors_is_found_from_another(key, kernel):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    data = {"X": np.stack([x + 0.5 * rng.normal(size=200), -x, rng.normal(size=200)])}
    data["y"] = 2 * x + rng.normal(size=200)

    def log_density(p, data):
        return normal(p["b"], 0, 5) + normal(data["y"], p["b"] * data["X"][p["k"]]).sum()

    options = {"data": data, "constraints": {"k": jaxmc.integers(0, 2)}, "kernel": kernel}
    result = jaxmc.sample(key, log_density, {"k": 0, "b": 2.0}, **options)
    assert (result.draws["k"] == 1).all()


def indicators(p):
    """Three flags that all interact, a scalar, and labels, each tied to one real number."""
    tilt = p["flags"].sum() ** 2 / 4 + p["k"] + p["labels"].sum()
    return (
        normal(p["x"], 0.4 * p["flags"].sum() + 0.3 * p["k"])
        + 0.3 * p["x"] * p["labels"].sum()
        - tilt / 3
    )


@slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_several_discrete_variables_are_summed_out_together(key, is_sound, monkeypatch):
    if not is_sound:
        exact = Enumerated.log_densities
        monkeypatch.setattr(Enumerated, "log_densities", lambda *args: 0.8 * exact(*args))
    init = {"flags": np.zeros(3), "k": 0, "labels": np.zeros(4), "x": 0.0}
    binary = jaxmc.integers(0, 1)
    constraints = {"flags": binary, "labels": binary, "k": jaxmc.integers(0, 2)}
    result = jaxmc.sample(key, lambda p: indicators(p) + is_sound, init, constraints=constraints)
    assert str(result.kernel).count("summed out") == 3

    table = np.array(list(itertools.product(*[range(2)] * 7, range(3))))
    grid = np.linspace(-8, 12, 401)

    def at(row, x):
        return indicators({"flags": row[:3], "labels": row[3:7], "k": row[7], "x": x})

    weights = jax.nn.softmax(jax.vmap(jax.vmap(at, (None, 0)), (0, None))(table, grid), None)
    draws = np.dstack([result.draws[name] for name in ("flags", "labels", "k", "x")])
    expected = np.append(weights.sum(1) @ table, weights.sum(0) @ grid)
    if is_sound:
        assert_mean(draws, expected)
    else:
        with pytest.raises(AssertionError):
            assert_mean(draws, expected)


@ignoring_problems
def test_a_cold_ising_model_is_reported(key):
    def log_density(z):
        spins = 2 * z - 1
        return 0.6 * (spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1))).sum()

    result = jaxmc.sample(key, log_density, np.zeros((12, 12)), constraints=jaxmc.integers(0, 1))
    assert "chains_disagree" in kinds(result) and not result.ok


@ignoring_problems
@slow
@pytest.mark.parametrize(("size", "has_loop"), [(10, False), (80, False), (10, True)])
def test_a_broad_mode_with_one_thin_direction_is_not_abandoned(key, size, has_loop):
    centre, thin = np.r_[3.0, -3.0, np.zeros(size - 2)], np.ones(size) / size**0.5

    def log_density(x):
        if has_loop:
            # No scout goes where a loop of unknown length might never end.
            x = jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1]), (0, x))[1]
        along = thin @ (x - centre)
        broad = normal(x - centre - along * thin).sum() + normal(along, 0, 0.01) - normal(0.0)
        return jnp.logaddexp(normal(x, 0, 0.01).sum(), broad)

    noise = np.random.default_rng(0).normal(size=(2, 64, size))
    starts = [0.01 * noise[0], centre + noise[1] - 0.99 * np.outer(noise[1] @ thin, thin)]
    result = jaxmc.sample(key, log_density, jaxmc.per_chain(np.concatenate(starts)))
    assert kinds(result) & {"other_mode", "lost_mode", "chains_disagree"}


@pytest.mark.parametrize(("shift", "sd"), [(0, 1), (0, 0.02), (40, 0.1)])
@pytest.mark.slow
def test_precise_data_hides_no_mode(key, shift, sd):
    def log_density(x, data):
        return normal(x, data[0], 10) + normal(25.0, (x - data[0]) ** 2, data[1])

    result = jaxmc.sample(key, log_density, shift + 5.0, data=(float(shift), float(sd)))
    assert_mean(result.draws > shift, 0.5)


@slow
def test_signs_that_flip_together_are_found_in_many_dimensions(key):
    def log_density(p):
        priors = normal(p["a"], 0, 3) + normal(p["b"], 0, 3) + normal(p["rest"]).sum()
        return priors + normal(p["a"] * p["b"], 9, 0.3) + normal(p["a"] - p["b"], 0, 0.1)

    result = jaxmc.sample(key, log_density, {"a": 3.0, "b": 3.0, "rest": np.zeros(100)})
    assert_mean(result.draws["a"] > 0, 0.5)


@slow
@pytest.mark.parametrize("has_label", [False, True])
def test_a_funnel_hides_no_mode(key, has_label):
    def log_density(p, data):
        schools = normal(p["mu"], 0, 5) + stats.cauchy.logpdf(p["tau"], 0, 5)
        schools += normal(p["theta"], p["mu"], p["tau"]).sum()
        schools += normal(data["y"], p["theta"], data["sigma"]).sum()
        if has_label:
            return schools + normal(p["x"], 20 * p["z"])
        return schools + jnp.logaddexp(normal(p["x"]), normal(p["x"], 20))

    init = {"mu": 0, "tau": 1, "theta": np.zeros(8), "x": 0} | ({"z": False} if has_label else {})
    options = {"data": textbook.eight_schools().data, "constraints": {"tau": jaxmc.positive}}
    result = jaxmc.sample(key, log_density, init, **options)
    assert result.reparameterized == ("theta",)
    assert_mean(result.draws["x"], 10)
    assert_mean(np.log(result.draws["tau"]), 0.802)


@slow
@pytest.mark.parametrize("means", [(0, 20, 200), (0, -30, 3000), (0, 20, 10)])
def test_a_small_third_mode_is_weighed(key, means):
    weights = np.array([0.485, 0.485, 0.03])

    def log_density(x, means):
        return jax.nn.logsumexp(jnp.log(weights) + normal(x, means, 0.7))

    result = jaxmc.sample(key, log_density, 0.0, data=np.array(means, float))
    assert_mean(result.draws, weights @ means)


@slow
def test_a_second_mode_is_found_beside_a_hundred_other_variables(key):
    def log_density(p):
        return jnp.logaddexp(normal(p["x"]), normal(p["x"], 20)) + normal(p["rest"], 1, 2).sum()

    result = jaxmc.sample(key, log_density, {"x": 0.0, "rest": np.zeros(100)})
    assert_mean(result.draws["x"], 10)


@ignoring_problems
@slow
def test_a_mirror_image_in_a_hundred_dimensions_is_weighed_or_reported(key):
    def log_density(x):
        return jnp.logaddexp(normal(x, 3).sum(), normal(x, -3).sum())

    result = jaxmc.sample(key, log_density, np.full(100, 3.0))
    assert not result.ok or abs((result.draws[..., 0] > 0).mean() - 0.5) < 0.05
