"""The No-U-Turn sampler, local steps, and a metric of the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from jaxmc.kernels.hamiltonian import local_steps, tree
from tests.exact import assert_moments


def log_density(x):
    """A log-gamma number, and another whose mean and scale depend on it."""
    return 2 * x[0] - jnp.exp(x[0]) - ((x[1] - x[0]) * jnp.exp(x[0])) ** 2 / 2 + x[0]


def draw(key):
    first, second = jax.random.split(key)
    gamma = jax.random.gamma(first, 2.0)
    return jnp.stack([jnp.log(gamma), jnp.log(gamma) + jax.random.normal(second) / gamma])


def is_invariant(key, kernel):
    return jaxmc.testing.invariance(key, kernel, log_density, draw).passed


def test_nuts_is_invariant(key):
    assert is_invariant(key, jaxmc.nuts(0.35, [1.0, 0.5], max_depth=5))


@pytest.mark.slow
def test_a_tree_that_ignores_the_turns_of_its_subtrees_is_caught(key, monkeypatch):
    turns = tree._turns_back
    monkeypatch.setattr(tree, "_turns_back", lambda *x: turns(*x) & (x[0].ndim == 1))
    assert not is_invariant(key, jaxmc.nuts(0.1, [1.0, 0.5], max_depth=7))


@pytest.mark.slow
def test_nuts_tunes_itself_and_is_right_in_a_funnel(key):
    def funnel(p):
        return -(p["v"] ** 2) / 2 - ((p["x"] / jnp.exp(p["v"])) ** 2).sum() / 2 - 5 * p["v"]

    result = jaxmc.sample(key, funnel, {"v": 0.0, "x": np.zeros(5)}, kernel=jaxmc.nuts())
    assert result.ok and result.reparameterized == ("x",)
    assert_moments(result.draws["v"], 0, 1)
    depth, steps = result.stats["tree_depth"], result.stats["num_gradients"]
    assert (steps >= 2**depth - 1).all() and (steps < 2 ** (depth + 1)).all() and depth.max() > 1


@pytest.mark.slow
def test_nuts_runs_under_jit_and_in_a_sweep_and_is_stored(key, tmp_path):
    def split(p):
        return -(p["a"] ** 2) / 2 - (p["b"] - 3 * p["a"]) ** 2 / 18

    init, sweep = {"a": 0.0, "b": 0.0}, jaxmc.gibbs({"a": jaxmc.nuts(), "b": jaxmc.slice_sampler()})
    inline = jax.jit(lambda key: jaxmc.sample(key, split, init, kernel=jaxmc.nuts()))(key)
    for result in (inline, jaxmc.sample(key, split, init, kernel=sweep)):
        assert_moments(result.draws["b"], 0, 18**0.5)
    inline.save(tmp_path / "run")
    assert jaxmc.resume(jaxmc.load(tmp_path / "run"), split, num_draws=5).num_draws == 505


def test_a_depth_that_cannot_be_reached_is_refused():
    with pytest.raises(ValueError, match="max_depth must be at most 20"):
        jaxmc.nuts(max_depth=1000)


@pytest.mark.slow
def test_local_steps_are_invariant_only_with_their_correction(key, monkeypatch):
    def kernel():
        return jaxmc.hmc(0.4, 1.5, 1.0, local_steps=True)

    assert is_invariant(key, kernel())
    monkeypatch.setattr(local_steps, "log_probability", lambda shrinkage, strain: 0 * strain)
    assert not is_invariant(key, kernel())


SIDE = 16
WAVES = np.fft.fftfreq(SIDE) * SIDE
AMPLITUDES = 1 / (1 + WAVES[:, None] ** 2 + WAVES**2)


def filtered(vector, gains):
    return jnp.fft.ifft2(gains * jnp.fft.fft2(vector.reshape(SIDE, SIDE))).real.ravel()


@jaxmc.pytree
class Fourier(jaxmc.tuning.Metric):
    amplitudes: jax.Array

    def color(self, white):
        return filtered(white, self.amplitudes)

    def whiten(self, step):
        return filtered(step, 1 / self.amplitudes)


def field(x):
    return -(filtered(x, 1 / AMPLITUDES) ** 2).sum() / 2


@pytest.mark.parametrize("kernel", [jaxmc.hmc, jaxmc.nuts])
@pytest.mark.slow
def test_a_metric_of_the_user_s_own_whitens_a_field(key, kernel):
    init = np.zeros((SIDE, SIDE))
    result = jaxmc.sample(key, field, init, kernel=kernel(metric=Fourier(AMPLITUDES)))
    assert result.ok and isinstance(result.kernel.metric, Fourier)
    assert result.stats["num_gradients"].mean() < 20
    assert_moments(result.draws[..., 0, :3], 0, np.mean(AMPLITUDES**2) ** 0.5)


def test_a_metric_that_cannot_be_used_is_refused_with_its_mend(key):
    class Plain(jaxmc.tuning.Metric):
        pass

    with pytest.raises(TypeError, match=r"Declare Plain with @jaxmc\.pytree"):
        jaxmc.hmc(metric=Plain())
    with pytest.raises(TypeError, match="Plain must define color"):
        jaxmc.hmc(metric=jaxmc.pytree(Plain)())
    with pytest.raises(ValueError, match="a real vector of all 2 unconstrained numbers"):
        jaxmc.sample(key, log_density, np.zeros(2), kernel=jaxmc.hmc(metric=Fourier(AMPLITUDES)))
