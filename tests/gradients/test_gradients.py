import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats
from scipy import special
from scipy import stats as exact

import jaxmc
from jaxmc.gradients import convergence
from tests.exact import COUNTS, POISSON_MEAN

slow = pytest.mark.slow
PRIOR = {"shape": 5.0, "rate": 2.0}
SLOPES = {"shape": 1 / 52, "rate": -POISSON_MEAN / 52}
POISSON = {"init": {"x": 3}, "constraints": {"x": jaxmc.positive}}
EXACT_DRAW = jaxmc.conditional(
    lambda p, d: jaxmc.dist.Gamma(d["shape"] + d["y"].sum(), d["rate"] + 50)
)


def poisson(p, data):
    prior = stats.gamma.logpdf(p["x"], data["shape"], scale=1 / data["rate"])
    return prior + stats.poisson.logpmf(data["y"], p["x"]).sum()


def posterior_mean(prior, key, **options):
    return jaxmc.expectation(
        key, lambda p, data: p["x"], poisson, **POISSON, data={**prior, "y": COUNTS}, **options
    )


def assert_slopes(found):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0.03), found, SLOPES)


@pytest.mark.parametrize(
    "kernel",
    [jaxmc.random_walk(), jaxmc.hmc(), jaxmc.slice_sampler(), jaxmc.gibbs({"x": EXACT_DRAW})],
    ids=["walk", "hmc", "slice", "gibbs"],
)
@pytest.mark.slow
def test_poisson_derivatives(key, kernel):
    value, slopes = jax.value_and_grad(posterior_mean)(PRIOR, key, kernel=kernel)
    np.testing.assert_allclose(value, POISSON_MEAN, rtol=1e-3)
    assert_slopes(slopes)


@pytest.mark.slow
def test_sensitivity_needs_no_new_sampling(key):
    result = jaxmc.sample(key, poisson, **POISSON, data={**PRIOR, "y": COUNTS})
    estimate = jaxmc.sensitivity(result, ["shape", "rate"])
    assert_slopes(estimate.value["x"])
    assert 0 < estimate.error["x"]["rate"] < 0.01 * abs(SLOPES["rate"])
    with pytest.raises(ValueError, match="Did you mean 'shape'"):
        jaxmc.sensitivity(result, "shap")


@pytest.mark.slow
def test_closures_step_functions_and_errors_under_jit_and_vmap(key):
    def by_chain(centre, key):
        def fn(x):
            return {"above": x > 0.5, "shifted": centre * x**2}

        options = {"kernel": jaxmc.random_walk(2.4), "num_warmup": 100, "num_draws": 200}
        return jaxmc.expectation(
            key, fn, lambda x: -0.5 * (x - centre) ** 2, 0.0, full_output=True, **options
        ).by_chain

    def estimates(key):
        both = jaxmc.Estimate(jax.jvp(lambda c: by_chain(c, key), (1.0,), (1.0,)))
        return both.value, both.error

    values, errors = jax.jit(jax.vmap(estimates))(jax.random.split(key, 200))
    truth = (
        {"above": exact.norm.cdf(0.5), "shifted": 2},
        {"above": exact.norm.pdf(0.5), "shifted": 4},
    )
    for value, error, wanted in zip(*map(jax.tree.leaves, (values, errors, truth)), strict=True):
        assert 0.89 <= (abs(value - wanted) < 1.96 * error).mean() <= 0.995


@pytest.mark.slow
def test_an_undeclared_edge_does_not_bias_the_control_variates(key):
    def mean(rate):
        log_density = lambda x, rate: jnp.where(x > 0, -rate * x**2, -jnp.inf)  # noqa: E731
        return jaxmc.expectation(
            key,
            lambda x: x,
            log_density,
            1.0,
            data=rate,
            kernel=jaxmc.random_walk(1.5),
            num_draws=4000,
        )

    # A half normal has mean 1 / sqrt(pi rate).
    np.testing.assert_allclose(
        jax.value_and_grad(mean)(1.0), np.array([1, -0.5]) / np.sqrt(np.pi), rtol=0.03
    )


def ring(spins):
    return (spins * jnp.roll(spins, 1, -1)).sum(-1)


@pytest.mark.slow
def test_discrete_derivatives_match_enumeration(key):
    def log_density(spins, data):
        return data[0] * ring(spins) + data[1] * spins.sum(-1)

    def fn(spins, data=None):
        return jnp.stack([spins.mean(-1), spins[..., 0] * spins[..., 2]], -1)

    def sampled(data):
        options = {"data": data, "kernel": jaxmc.discrete([-1, 1]), "full_output": True}
        return jaxmc.expectation(key, fn, log_density, np.ones(5, int), **options).by_chain

    states, data = np.array(list(itertools.product([-1, 1], repeat=5))), jnp.array([0.4, 0.2])
    expected = jax.jacfwd(lambda data: jax.nn.softmax(log_density(states, data)) @ fn(states))(data)
    estimate = jaxmc.Estimate(jax.jacfwd(sampled)(data))
    assert (abs(estimate.value - expected) < 4.5 * estimate.error).all()
    assert (estimate.error < 0.03 * abs(expected)).all()


@slow
def test_fifty_dimensional_regression(key):
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(80, 50)), rng.normal(size=80)

    def sampled(precision, y):
        def log_density(beta):
            return -0.5 * (precision * beta @ beta + ((y - design @ beta) ** 2).sum())

        return jaxmc.expectation(key, lambda beta: beta, log_density, np.zeros(50))

    def closed(precision, y):
        return jnp.linalg.solve(design.T @ design + precision * jnp.eye(50), design.T @ y)

    found, expected = (jax.jit(jax.jacrev(fn, (0, 1)))(10.0, y) for fn in (sampled, closed))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=0.01 * abs(b).max()), found, expected
    )


@pytest.mark.slow
def test_refusals(key):
    walk = {"kernel": jaxmc.random_walk(1.0)}
    with pytest.raises(ValueError, match="log_density cannot be None"):
        jaxmc.expectation(key, lambda p: p["x"], None, {"x": 3}, kernel=EXACT_DRAW)
    with pytest.raises(TypeError, match="Second derivatives"):
        jax.hessian(posterior_mean)(PRIOR, key, kernel=jaxmc.random_walk())
    with pytest.raises(TypeError, match="bound depends"):
        jax.grad(
            lambda high: jaxmc.expectation(
                key, lambda x: x, lambda x: 0.0, 0.5, constraints=jaxmc.interval(0, high)
            )
        )(1.0)

    def uniform(x, high):
        return stats.uniform.logpdf(x, 0, high)

    with pytest.raises(ValueError, match="support of log_density"):
        jax.grad(lambda high: jaxmc.expectation(key, lambda x: x, uniform, 0.5, data=high, **walk))(
            1.0
        )
    with pytest.raises(ValueError, match="a jump in fn"):
        jax.grad(
            lambda edge: jaxmc.expectation(key, lambda x: x > edge, uniform, 0.5, data=1.0, **walk)
        )(0.5)


@pytest.mark.slow
def test_evidence_of_a_normal_hierarchical_model(key):
    def log_density(effects, data):
        prior = stats.norm.logpdf(effects, data["mean"], jnp.exp(data["log_sd"])).sum()
        return prior + stats.norm.logpdf(data["y"], effects).sum()

    y = np.random.default_rng(0).normal(2, 2, 20)
    fit = jaxmc.maximize_evidence(
        key, log_density, np.zeros(20), {"mean": 0, "log_sd": 0}, data={"y": y}
    )
    np.testing.assert_allclose(fit.params["mean"], y.mean(), atol=0.01)
    np.testing.assert_allclose(fit.params["log_sd"], np.log(y.var() - 1) / 2, atol=0.01)
    assert fit.history["mean"].shape == (500,)
    np.testing.assert_allclose(fit.posterior.mean, y - (y - y.mean()) / y.var(), atol=0.03)


@slow
def test_evidence_recovers_an_ising_coupling(key):
    """Rings of spins seen through noise. More chains estimate the prior's normaliser."""
    rng, states = np.random.default_rng(0), np.array(list(itertools.product([-1, 1], repeat=6)))
    truth = rng.choice(states, 40, p=special.softmax(0.5 * np.asarray(ring(states), float)))
    y = truth + 0.7 * rng.normal(size=truth.shape)

    def log_prior(spins, coupling):
        return coupling * ring(spins).sum()

    def log_density(spins, coupling):
        return log_prior(spins, coupling) + (y * spins).sum() / 0.7**2

    grid = np.linspace(0, 1, 1001)[:, None]
    priors = jax.nn.log_softmax(grid * ring(states))[:, None]
    best = grid[jax.nn.logsumexp(priors + y @ states.T / 0.7**2, -1).sum(1).argmax(), 0]
    options = {
        "kernel": jaxmc.discrete([-1, 1]),
        "num_chains": 16,
        "num_steps": 200,
        "steps_per_update": 1,
    }
    fit = jaxmc.maximize_evidence(
        key, log_density, np.ones(y.shape, int), 0.0, log_prior=log_prior, num_draws=500, **options
    )
    assert abs(fit.params - best) < 0.02 and abs(best - 0.5) < 0.15


@slow
def test_an_optimiser_that_has_not_arrived_says_so(key):
    with pytest.warns(jaxmc.SamplingWarning, match="had not stopped moving"):
        jaxmc.maximize_evidence(
            key,
            lambda x, m: -((x - m) ** 2) - (x - 9) ** 2,
            0.0,
            0.0,
            optax.sgd(1e-3),
            num_steps=50,
            kernel=jaxmc.random_walk(1.0),
        )


@slow
def test_training_a_network_through_the_sampler(key):
    rng = np.random.default_rng(0)
    features, y = np.linspace(-1, 1, 8), rng.normal(size=8)
    wanted = (y + np.sin(2 * features)) / 2  # The posterior mean if the prior's is sin(2 x).

    def loss(weights, key, warm_start):
        centre = jnp.tanh(features[:, None] * weights[0] + weights[1]) @ weights[2]

        def log_density(x):
            return -0.5 * (((x - centre) ** 2).sum() + ((y - x) ** 2).sum())

        options = {"num_chains": 32, "num_draws": 30, "warm_start": warm_start, "full_output": True}
        estimate = jaxmc.expectation(key, lambda x: x, log_density, np.zeros(8), **options)
        return ((estimate.value - wanted) ** 2).mean(), estimate.warm_start

    def train(carry, key):
        weights, memory, warm_start = carry
        (value, warm_start), slopes = jax.value_and_grad(loss, has_aux=True)(
            weights, key, warm_start
        )
        updates, memory = optimizer.update(slopes, memory)
        return (optax.apply_updates(weights, updates), memory, warm_start), value

    optimizer, weights = optax.adam(0.03), jnp.asarray(rng.normal(size=(3, 8)))
    start = (weights, optimizer.init(weights), jax.jit(loss)(weights, key, None)[1])
    losses = jax.lax.scan(train, start, jax.random.split(key, 800))[1]
    assert losses[0] > 0.05 and losses[-1] < 1e-4


@pytest.mark.parametrize("size", [1, 6])
@slow
def test_a_density_with_only_a_reverse_rule(key, size):
    @jax.custom_vjp
    def log(x):
        return jnp.log(x)

    log.defvjp(lambda x: (jnp.log(x), x), lambda x, cotangent: (cotangent / x,))

    def mean(shapes):
        def gamma(x):
            return log(x ** (shapes.sum() - 1)) - 2 * x

        return jaxmc.expectation(key, lambda x: x, gamma, 1.0, constraints=jaxmc.positive)

    np.testing.assert_allclose(jax.grad(mean)(jnp.full(size, 5 / size)), 0.5, rtol=0.03)


@slow
def test_a_slow_noisy_climb_is_reported(key, monkeypatch):
    # Whether the history shows this climb is a matter of luck, so the draws alone must show it.
    monkeypatch.setattr(convergence, "_still_moving", lambda history: ())

    def log_density(x, mean):
        return stats.norm.logpdf(x, mean, 0.02) + stats.norm.logpdf(5.0, x, 3.0)

    with pytest.warns(jaxmc.SamplingWarning, match="still rising"):
        assert jaxmc.maximize_evidence(key, log_density, 0.0, 0.0).params < 4
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda: jaxmc.maximize_evidence(key, log_density, 0.0, 0.0).params)()


@pytest.mark.slow
def test_sensitivity_needs_the_model_that_was_sampled(key):
    def log_density(p, data):
        return poisson(p, {**data, "y": data["y"][data["rows"]]})

    data = {**PRIOR, "y": COUNTS, "rows": np.arange(50)}
    live = jaxmc.sample(key, log_density, data=data, **POISSON)
    bare = jax.tree.map(lambda leaf: leaf, live)
    found = jaxmc.sensitivity(bare, "shape", log_density=log_density, data=data)
    np.testing.assert_allclose(found.value["x"]["shape"], SLOPES["shape"], rtol=0.03)
    for result, model in [(bare, {"log_density": log_density}), (live, {})]:
        with pytest.raises(ValueError, match="different log_density or data"):
            jaxmc.sensitivity(result, "shape", data={**data, "shape": 50.0}, **model)
    with pytest.raises(ValueError, match="does not hold its model"):
        jaxmc.sensitivity(bare, "shape")
    with pytest.raises(TypeError, match=r"'rows'.*wrt="):
        jaxmc.sensitivity(live)
    with pytest.raises(ValueError, match=r"result\[index\]"):
        jaxmc.sensitivity(jax.tree.map(lambda leaf: leaf[None], live), "shape")
