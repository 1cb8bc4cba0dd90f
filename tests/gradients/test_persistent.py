"""Chains in a loop of the caller's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxmc
from tests.exact import SKEWED_PAIR, assert_mean, assert_moments, z_score

WIDTHS = np.array([0.1, 1, 10])
# The log of a Gamma(2, 1) variable.
MEAN, SD = 1 - np.euler_gamma, (np.pi**2 / 6 - 1) ** 0.5


def log_gamma(x, scale):
    return (2 * x / (scale * WIDTHS) - jnp.exp(x / (scale * WIDTHS))).sum()


def follow(sampler, key, init, data):
    """The position, led by (step, chain), and the flag after each step."""

    def step(state, inputs):
        state = sampler.step(inputs[0], state, inputs[1])
        return state, (state.position, state.is_behind)

    return lax.scan(
        step, sampler.init(key, init, data[0]), (jax.random.split(key, len(data)), data)
    )[1]


def test_one_chain_follows_a_shrinking_target_and_says_when_it_is_behind(key):
    scales = np.r_[
        np.ones(200), np.geomspace(1, 0.01, 2000), np.full(1200, 0.01), np.full(300, 2e-3)
    ]
    run = lambda key: follow(jaxmc.persistent(log_gamma, 1), key, np.zeros(3), jnp.array(scales))  # noqa: E731
    positions, is_behind = jax.jit(jax.vmap(run))(jax.random.split(key, 64))
    standard = positions[:, :, 0] / (scales[:, None] * WIDTHS)
    # A chain is one step late, and the target shrinks by 0.2% in a step.
    assert abs(standard[:, 200:2200].mean() - MEAN) < 0.02
    assert abs(standard[:, 200:2200].std() / SD - 1) < 0.02
    assert_moments(standard[:, 2400:3400], MEAN, SD)
    assert z_score(standard[:, 2400:3400], MEAN + 0.02) > 4.5
    assert is_behind[:, 0].all() and is_behind[:, 200:3400].mean() < 0.01
    assert is_behind[:, 3400:3430].any(1).mean() > 0.7 and is_behind[:, -1].mean() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "num_chains"),
    [
        (None, 32),
        (jaxmc.slice_sampler(), 16),
        (jaxmc.gibbs(), 16),
        (jaxmc.ensemble(8), 64),
        (jaxmc.tempered(jaxmc.random_walk(), num_levels=3), 32),
    ],
    ids=["default", "slice", "gibbs", "ensemble", "tempered"],
)
def test_every_kernel_reaches_a_skewed_target(key, kernel, num_chains):
    def log_density(p, _):
        return SKEWED_PAIR["log_density"](p)

    sampler = jaxmc.persistent(log_density, num_chains, kernel, SKEWED_PAIR["constraints"])
    positions, is_behind = jax.jit(
        lambda: follow(sampler, key, SKEWED_PAIR["init"], jnp.ones(3000))
    )()
    assert_moments(positions["x"][600:].T, 3.0, 3.49**0.5)
    assert not is_behind[600:].any()


@pytest.mark.slow
def test_many_chains_search_again_after_the_target_leaps(key):
    sampler = jaxmc.persistent(lambda x, sd: -((x / sd) ** 2).sum() / 2)
    sds = jnp.repeat(jnp.array([1, 0.01]), 300)
    positions, is_behind = jax.jit(lambda: follow(sampler, key, np.ones(3), sds))()
    assert is_behind[300] and not is_behind[299] and not is_behind[-1]
    assert_moments(positions[400:].swapaxes(0, 1), 0, 0.01)


@pytest.mark.slow
def test_probabilistic_pca_reaches_the_exact_optimum(key):
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(256, 2)) @ rng.normal(size=(2, 6)) + 0.5 * rng.normal(size=(256, 6))

    def log_density(z, data):
        (weights, log_sd), x = data
        return -z @ z / 2 - (((x - weights @ z) / jnp.exp(log_sd)) ** 2).sum() / 2 - 6 * log_sd

    sampler, optimizer = (
        jaxmc.persistent(log_density, 1),
        optax.adam(optax.cosine_decay_schedule(0.05, 3000)),
    )

    def loss(params, states):
        return -jax.vmap(lambda state, x: sampler.mean_log_density(state, (params, x)))(
            states, xs
        ).mean()

    def update(carry, key):
        params, memory, states = carry
        keys = jax.random.split(key, 256)
        states = jax.vmap(lambda k, s, x: sampler.step(k, s, (params, x)))(keys, states, xs)
        change, memory = optimizer.update(jax.grad(loss)(params, states), memory)
        return (optax.apply_updates(params, change), memory, states), None

    params = jnp.array(rng.normal(size=(6, 2))) / 10, jnp.zeros(())
    states = jax.vmap(lambda x: sampler.init(key, np.zeros(2), (params, x)))(xs)
    start = params, optimizer.init(params), states
    weights, log_sd = lax.scan(update, start, jax.random.split(key, 3000))[0][0]
    values, vectors = np.linalg.eigh(xs.T @ xs / 256)
    best = vectors * np.r_[[values[:4].mean()] * 4, values[4:]] @ vectors.T
    found = weights @ weights.T + np.exp(2 * log_sd) * np.eye(6)
    ratios = np.linalg.eigvals(np.linalg.solve(found, best)).real
    # The log evidence of all the data is this far below its top. Half a unit is one standard error.
    assert 256 * (ratios - 1 - np.log(ratios)).sum() / 2 < 0.25


@pytest.mark.slow
def test_the_gradient_of_an_expectation_is_unbiased_with_two_chains(key):
    sampler = jaxmc.persistent(log_gamma, 2, num_steps=200)

    def slopes(key):
        def mean(scale, differentiate_fn):
            state = sampler.step(key, sampler.init(key, np.zeros(3), scale), scale)
            fn = lambda x, scale: scale * x[1]  # noqa: E731
            return sampler.expectation(fn, state, scale, differentiate_fn=differentiate_fn)

        return jnp.stack([jax.grad(mean)(1.0, flag) for flag in (True, False)])

    found = jax.jit(jax.vmap(slopes))(jax.random.split(key, 8000))[:, None]
    assert_mean(found, np.array([2 * MEAN, MEAN]))
    assert z_score(found[..., 1], MEAN / 2) > 4.5


def test_it_unpacks_runs_outside_jit_and_names_misuse(key):
    init, step = sampler = jaxmc.persistent(log_gamma, 1)
    state = step(key, init(key, [0, 0, 0], 1), 1)
    assert state.position.shape == (1, 3) and state.count == 1
    with pytest.raises(ValueError, match="num_chains of 2"):
        sampler.expectation(lambda x: x, state, 1)
    with pytest.raises(TypeError, match="key, then the state"):
        step(state, key, 1)
    with pytest.raises(ValueError, match="log_density is"):
        init(key, [0, 0, 0], np.nan)
