"""The terms of a Python loop become arrays with the same values."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import stats

import jaxmc
from jaxmc.model.funnels import funnels_of
from jaxmc.rewrites import loops
from jaxmc.rewrites.loops import likeness
from tests.exact import assert_moments
from tests.rewrites.helpers import Pair

Y = np.random.default_rng(0).normal(1, 2, 100)


def start(count):
    return {f"x{i}": 0.0 for i in range(count)} | {"mu": 0.0, "tau": 1.0}


def sites(p):
    return [p[f"x{i}"] for i in range(len(p) - 2)]


def hierarchy(p, y):
    total = stats.norm.logpdf(p["mu"], 0, 5) + stats.expon.logpdf(p["tau"])
    for i, x in enumerate(sites(p)):
        total += stats.norm.logpdf(x, p["mu"], p["tau"]) + stats.norm.logpdf(y[i], x, 1 + i % 3)
    return total


def centred_series(p, y):
    x = [0.0, *sites(p)]
    steps = [stats.t.logpdf(b, 4, p["mu"] * a, p["tau"]) for a, b in pairwise(x)]
    return sum(steps) + sum(-jax.nn.softplus(y[i] * b) for i, b in enumerate(x[1:]))


def recurrence(p, y):
    level, total = 0.0, 0.0
    for i, shock in enumerate(sites(p)):
        level = p["mu"] * jnp.tanh(level) + p["tau"] * shock
        total += stats.norm.logpdf(shock) + stats.norm.logpdf(y[i], level)
    return total


def listed(p, y):
    means = jnp.array([jnp.exp(p["tau"] * x) / (1 + x**2) + jnp.sin(x) for x in sites(p)])
    return -((means - y[: len(means)]) ** 2).sum()


def blocks_of_rows(p, y):
    return sum(stats.cauchy.logpdf(y[i : i + 5], x, p["tau"]).sum() for i, x in enumerate(sites(p)))


@pytest.mark.parametrize("model", [hierarchy, centred_series, recurrence, listed, blocks_of_rows])
def test_a_longer_loop_adds_only_its_variables_to_the_trace(model):
    short, long = Pair(model, start(20), Y), Pair(model, start(40), Y)
    assert len(long.density.function.jaxpr.eqns) - len(short.density.function.jaxpr.eqns) <= 22
    short.assert_equal()


def second_order(p, y):
    levels = [0.0, 0.0]
    for shock in sites(p):
        levels.append(p["mu"] * levels[-1] - 0.3 * levels[-2] + shock)
    return sum(stats.norm.logpdf(y[i], x, p["tau"]) for i, x in enumerate(levels))


def changing_rule(p, y):
    level, total = 0.0, 0.0
    for i, shock in enumerate(sites(p)):
        level = (level - shock if i == 11 else level + shock) * p["tau"]
        total += stats.norm.logpdf(y[i], level)
    return total


def differing_powers(p, y):
    return sum(stats.norm.logpdf(y[i], x ** (2 + i % 2), p["tau"]) for i, x in enumerate(sites(p)))


def own_derivatives(p, y):
    def with_slope(slope):
        fn = jax.custom_jvp(jnp.tanh)
        fn.defjvp(lambda x, dx: (fn(*x), slope * dx[0]))
        return fn

    return sum(stats.norm.logpdf(y[i], with_slope(i)(x)) for i, x in enumerate(sites(p)))


def reused_total(p, y):
    total = 0.0
    for i, x in enumerate(sites(p)):
        total += stats.norm.logpdf(y[i], x + (0.01 * total if i == 9 else 0))
    return total


FOOLS = [second_order, changing_rule, differing_powers, own_derivatives, reused_total]


@pytest.mark.parametrize("model", FOOLS)
def test_passes_that_only_look_alike_keep_their_values(model, monkeypatch):
    monkeypatch.setattr(loops, "agree", lambda *densities: True)
    pair = Pair(model, start(20), Y)
    assert ("loop" in pair.said) == (model is not own_derivatives)
    pair.assert_equal()


@settings(max_examples=8)
@given(st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=25, max_size=30))
@pytest.mark.slow
def test_any_pattern_of_shared_values_is_kept(picks):
    def model(p, y):
        values, total = sites(p), 0.0
        for first, second, row in picks:
            values.append(jnp.sin(values[-1 - first]) * values[second] + y[row])
            total += stats.norm.logpdf(values[-1], values[-2], p["tau"])
        return total

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loops, "agree", lambda *densities: True)
        Pair(model, start(10), Y).assert_equal()


def test_a_wrong_analysis_shows_and_is_not_used(monkeypatch):
    def fooled(p, y):
        return differing_powers(p, y) + 1

    monkeypatch.setattr(likeness.Likeness, "_options", lambda self, eqn: ())
    assert "loop" not in Pair(fooled, start(20), Y).said
    monkeypatch.setattr(loops, "agree", lambda *densities: True)
    with pytest.raises(AssertionError):
        Pair(fooled, start(20), Y).assert_equal()


def test_the_sites_of_a_hierarchy_are_one_funnel():
    pair = Pair(hierarchy, start(20), Y)
    target = pair.target.replace(function=pair.density.function, operands=pair.density.operands)
    (funnel,) = funnels_of(target.replace(constraints={"tau": jaxmc.positive}), pair.start)
    assert len(funnel.leaf_names) == 20


@pytest.mark.slow
def test_a_centred_hierarchy_of_scalars_is_exact(key):
    count, constraints = 12, {"tau": jaxmc.positive}
    result = jaxmc.sample(key, hierarchy, start(count), data=Y, constraints=constraints)
    tau, noise = np.linspace(0, 15, 3001)[:, None] + 0.0025, 1 + np.arange(count) % 3
    variances = tau**2 + noise**2
    precision, pull = (1 / variances).sum(1) + 1 / 25, (Y[:count] / variances).sum(1)
    squares = (Y[:count] ** 2 / variances + np.log(variances)).sum(1) - pull**2 / precision
    weights = np.exp(-tau[:, 0] - (squares + np.log(precision)) / 2)
    mean = np.average(tau[:, 0], weights=weights)
    assert result.ok and result.reparameterized == ("x0 to x11",)
    assert_moments(
        result.draws["tau"], mean, np.average((tau[:, 0] - mean) ** 2, weights=weights) ** 0.5
    )
