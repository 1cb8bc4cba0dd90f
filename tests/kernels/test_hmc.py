from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy import special

import jaxmc
from jaxmc.checks import warmup
from jaxmc.state.run import Settings
from jaxmc.tuning.metric import LowRank, from_covariance
from tests.exact import SKEWED_PAIR, assert_moments, assert_skewed_pair, kinds, z_score

unconverged = pytest.mark.filterwarnings("ignore::jaxmc.SamplingWarning")


def gaussian(x, data):
    return -0.5 * ((data["whiten"] @ ((x - data["mean"]) / data["sd"])) ** 2).sum()


def gaussian_data(mean, sd, correlation=0.0):
    matrix = np.eye(3) + correlation * np.array([[0, 1, 0], [1, 0, 0], [0, 0, 0]])
    whiten = np.linalg.inv(np.linalg.cholesky(matrix))
    return {"mean": np.full(3, mean, float), "sd": np.full(3, sd, float), "whiten": whiten}


def test_default_is_hmc_and_right(key):
    result = jaxmc.sample(key, **SKEWED_PAIR)
    assert_skewed_pair(result)
    assert z_score(result.draws["scale"], 1.0) > 20  # The mean if the Jacobian were missing.
    stats = result.stats
    assert {stats[name].shape for name in ("acceptance", "diverging", "energy")} == {(128, 500)}
    assert 0.7 < stats["acceptance"].mean() < 0.99
    # Chains take the same number of steps, and that number is jittered.
    assert np.ptp(stats["num_gradients"], axis=0).max() == 0 < np.ptp(stats["num_gradients"])


def test_mala(key):
    result = jaxmc.sample(key, **SKEWED_PAIR, kernel=jaxmc.mala())
    assert_skewed_pair(result)
    assert (result.stats["num_gradients"] == 1).all()


def test_fixed_settings_stay_fixed(key):
    kernel = jaxmc.hmc(0.2, 1.5, [[0.4, 1.0], [1.0, 3.5]])
    result = jaxmc.sample(key, **SKEWED_PAIR, kernel=kernel)
    assert_skewed_pair(result)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), result.kernel, kernel)


def test_momentum_covariance_is_the_inverse_of_the_inverse_mass():
    inverse_mass = np.array([[1, 0.9], [0.9, 1]])
    metric = from_covariance(inverse_mass)
    # A whitened momentum z stands for the momentum p with pull(p) = z, and moves by color(z).
    momenta = np.linalg.inv(metric.pull(np.eye(2)))
    np.testing.assert_allclose(momenta @ momenta.T, np.linalg.inv(inverse_mass))
    np.testing.assert_allclose(metric.color(np.eye(2)), inverse_mass @ momenta, atol=1e-12)


@pytest.mark.parametrize(
    "data",
    [
        gaussian_data([5e3, -8e3, 2e3], 1),
        gaussian_data([0.1, 0, 3e5], [1e-4, 1, 1e5]),
        gaussian_data([30, -30, 0], [1, 1, 0.01], 0.9999),
    ],
    ids=["far start", "scales", "correlation"],
)
@pytest.mark.slow
def test_hard_gaussians(key, data):
    result = jaxmc.sample(key, gaussian, np.zeros(3), data=data)
    assert_moments(result.draws, data["mean"], data["sd"])
    assert result.stats["num_gradients"].mean() < 4


@unconverged
@pytest.mark.parametrize("num_warmup", [10, 30])
def test_very_short_warm_up_finds_a_tiny_scale(key, num_warmup):
    options = {"data": gaussian_data(0, 1e-3), "num_warmup": num_warmup, "num_draws": 100}
    kernel = jaxmc.sample(key, gaussian, np.zeros(3), **options).kernel
    steps = kernel.step_size * np.linalg.norm(kernel.metric.factor, axis=1)
    assert (steps > 2e-4).all() and (steps < 4e-3).all()


def test_kernel_is_constant_over_the_draws(key):
    options = {"data": gaussian_data(1, 2, 0.5), "num_warmup": 100}
    short, long = (
        jaxmc.sample(key, gaussian, np.zeros(3), num_draws=n, **options) for n in (100, 300)
    )
    jax.tree.map(np.testing.assert_array_equal, short.kernel, long.kernel)
    np.testing.assert_array_equal(short.draws, long.draws[:, :100])


@pytest.mark.slow
def test_one_diverging_chain_poisons_nothing(key):
    starts = np.random.default_rng(0).normal(size=(64, 2))
    starts[7] = 1e8
    result = jaxmc.sample(key, lambda x: -(x**4).sum(), jaxmc.per_chain(starts))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.kernel))
    assert_moments(result.draws, 0, 0.581368)


def test_nan_region(key):
    with pytest.warns(jaxmc.SamplingWarning, match="NaN"):
        result = jaxmc.sample(key, lambda x: -x + 0 * jnp.log(x), 1.0)
    assert kinds(result) == {"nan_proposals"}
    assert_moments(result.draws, 1, 1)


@pytest.mark.slow
def test_tunes_as_a_block_as_it_does_alone(key):
    def log_density(p):
        return gaussian(p["x"], gaussian_data([1, 2, 3], [0.01, 1, 50], 0.9))

    init = {"x": np.zeros(3)}
    alone = jaxmc.sample(key, log_density, init).kernel
    result = jaxmc.sample(key, log_density, init, kernel=jaxmc.gibbs({"x": jaxmc.hmc()}))
    (block,) = result.kernel.kernels
    assert_moments(result.draws["x"], [1, 2, 3], [0.01, 1, 50])
    np.testing.assert_allclose(block.step_size, alone.step_size, rtol=0.25)
    scales = (np.linalg.norm(kernel.metric.factor, axis=1) for kernel in (block, alone))
    np.testing.assert_allclose(*scales, rtol=0.1)


@pytest.mark.slow
def test_a_block_learns_its_conditional_scale(key):
    def log_density(p):
        tied = stats.norm.logpdf(p["block"][0], p["other"], 0.14)
        return stats.norm.logpdf(p["other"]) + tied + stats.norm.logpdf(p["block"][1])

    kernel = jaxmc.gibbs({"block": jaxmc.hmc(), "other": jaxmc.random_walk()})
    result = jaxmc.sample(key, log_density, {"block": [0, 0], "other": 0}, kernel=kernel)
    assert_moments(result.draws["block"], 0, [np.hypot(1, 0.14), 1])
    scales = np.linalg.norm(result.kernel.kernels[0].metric.factor, axis=1)
    np.testing.assert_allclose(scales, [0.14, 1], rtol=0.2)


def two_widths(x, data):
    narrow = stats.norm.logpdf(x, -1, data["width"]).sum() + data["log_odds"]
    return jnp.logaddexp(narrow, stats.norm.logpdf(x, 8, 1).sum())


def starts_in_both(share):
    centres = np.where(np.arange(128) < share * 128, 8.0, -1.0)[:, None]
    return jaxmc.per_chain(centres + 1e-3 * np.random.default_rng(0).normal(size=(128, 10)))


@pytest.mark.slow
def test_restarts_spare_a_low_wide_mode_with_real_mass(key):
    # The wide mode has half the mass, though its density is lower by a factor of exp(69).
    with pytest.warns(jaxmc.SamplingWarning):
        data = {"width": 1e-3, "log_odds": 0.0}
        result = jaxmc.sample(
            key, two_widths, starts_in_both(0.25), data=data, num_warmup=150, num_draws=200
        )
    assert (result.draws[:32, -1].mean(-1) > 4).all()
    assert kinds(result) & {"chains_disagree", "improper"}


def test_chains_in_a_negligible_mode_are_restarted_and_counted(key):
    data = {"width": 0.5, "log_odds": 300.0}
    result = jaxmc.sample(key, two_widths, starts_in_both(0.25), data=data)
    assert_moments(result.draws, -1, 0.5)
    # A long early trajectory can carry a chain out before it is restarted.
    assert (result.stats["restarts"][:32] > 0).mean() > 0.5


@pytest.mark.parametrize(
    ("count", "width", "drop", "is_restarted"),
    [
        (2, 0.3, 15, True),
        (2, 10.0, 15, False),  # As low, but so wide that it has more mass than the rest.
        (2, 0.3, -5, False),  # As narrow, but high, as a funnel's neck is.
        (20, 0.3, 15, False),
    ],
)
def test_only_a_few_chains_left_where_it_is_low_and_steep_are_restarted(
    count, width, drop, is_restarted
):
    white, is_apart = np.random.default_rng(0).normal(size=(10, 128)), np.arange(128) < count
    widths = np.where(is_apart, width, 1)
    place, height = white * widths + 50 * is_apart, -0.5 * (white**2).sum(0) - drop * is_apart
    states = jaxmc.Point(place, height, np.zeros(128), place, -white / widths)
    settings = Settings(128, 1, 100, 1, 1, True, "float32", False)
    before = warmup.first_state(settings, states, True)
    after, _ = warmup.end_stage(
        np.int32(4), settings, before, states, warmup.Restarts(True, stragglers=True)
    )
    np.testing.assert_array_equal(after.restarts, is_apart & is_restarted)
    assert not warmup.end_stage(np.int32(4), settings, before, states, warmup.Restarts(True))[
        0
    ].restarts.any()


def test_chains_that_have_become_nan_are_restarted_and_never_copied():
    heights = np.array([np.nan, -1e4, *np.zeros(13), np.nan])
    states = jaxmc.State(np.arange(16.0) + 0 * heights, heights)
    settings = Settings(16, 1, 100, 1, 1, True, "float32", False)
    before = warmup.first_state(settings, states, True)
    _, states = warmup.end_stage(np.int32(0), settings, before, states, warmup.Restarts(True))
    assert (states.log_density == 0).all() and np.isfinite(states.position).all()


def test_a_lost_mode_is_forgotten_once_the_best_chains_climb_far_above_it():
    settings = Settings(8, 1, 100, 1, 1, True, "float32", False)
    states = jaxmc.State(np.arange(8.0), np.zeros(8))
    lost = replace(warmup.first_state(settings, states, True), lost_to_mode=np.arange(8) < 3)
    for rise, expected in ((3.0, 3), (30.0, 0)):
        risen = jaxmc.State(states.position, states.log_density + rise)
        after, _ = warmup.end_stage(np.int32(4), settings, lost, risen, warmup.Restarts(True))
        assert after.lost_to_mode.sum() == expected


def test_losing_a_mode_of_doubtful_mass_is_reported(key):
    with pytest.warns(jaxmc.SamplingWarning, match="tempered"):
        data = {"width": 1.0, "log_odds": 30.0}
        result = jaxmc.sample(key, two_widths, starts_in_both(0.5), data=data)
    assert kinds(result) == {"lost_mode"}


@pytest.mark.slow
def test_low_rank_metric_finds_a_few_wide_and_narrow_directions(key):
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(400, 4)))[0]
    widths = np.array([30, 10, 0.1, 0.05])

    def log_density(x):
        return -0.5 * (x @ x + ((x @ directions) ** 2 * (widths**-2 - 1)).sum())

    result = jaxmc.sample(key, log_density, np.zeros(400), keep=lambda x: x @ directions)
    assert isinstance(result.kernel.metric, LowRank)
    assert_moments(result.draws, 0, widths)
    assert result.stats["num_gradients"].mean() < 40  # A diagonal metric needs several hundred.


def test_bad_settings():
    with pytest.raises(ValueError, match="step_size must be positive"):
        jaxmc.hmc(-0.1)
    with pytest.raises(ValueError, match="positive definite"):
        jaxmc.hmc(inverse_mass_matrix=[[1, 2], [2, 1]])


@pytest.mark.slow
@unconverged
@pytest.mark.parametrize("refinement", [2, 1], ids=["as built", "with no finer steps"])
def test_chains_do_not_stick_in_a_curved_tail(refinement, monkeypatch):
    """Without the finely stepped trajectories, the error in the sd of y is 3.7%, not 2.6%."""
    monkeypatch.setattr("jaxmc.kernels.hamiltonian.hmc._REFINEMENT", refinement)

    def banana(p):
        # The constant keeps each case from finding the other's compiled program.
        return refinement - p["x"] ** 2 / 8 - (p["y"] - p["x"] ** 2 / 2) ** 2 / 2

    run = jax.jit(lambda key: jaxmc.sample(key, banana, {"x": 0, "y": 0}, num_draws=400).std["y"])
    sds = np.array([run(key) for key in jax.random.split(jax.random.key(0), 900)])
    assert (np.mean((sds / 3 - 1) ** 2) ** 0.5 < 0.031) == (refinement > 1)


@pytest.mark.slow
@unconverged
def test_a_curved_tail_is_not_taken_for_a_neck(key):
    """It holds a chain up for a dozen steps in a third of all runs, and does no harm."""
    results = [jaxmc.sample(k, **SKEWED_PAIR, num_draws=400) for k in jax.random.split(key, 50)]
    assert sum("sticky_chains" in kinds(each) for each in results) <= 3


@pytest.mark.slow
@unconverged
def test_a_mild_funnel_that_hardly_diverges_is_repaired_or_else_reported(key):
    successes = np.array([6, 6, 7, 8, 8, 9, 9, 10, 10, 11, 11, 12, 12, 13, 14, 15, 16, 17, 19, 21])

    def log_density(p):
        effects = stats.logistic.logpdf(p["a"], -1, p["scale"]).sum() - p["scale"]
        return effects + (successes * p["a"] - 40 * jax.nn.softplus(p["a"])).sum()

    logs, quantiles = np.linspace(-12, 1, 800), special.logit(np.linspace(0, 1, 2002)[1:-1])
    a = -1 + np.exp(logs)[:, None, None] * quantiles
    evidence = special.logsumexp(successes[:, None] * a - 40 * np.logaddexp(0, a), -1).sum(-1)
    weights = special.softmax(evidence + logs - np.exp(logs))
    exact = np.sqrt(weights @ (logs - weights @ logs) ** 2)

    model = {"init": {"scale": 1.0, "a": np.zeros(20)}, "constraints": {"scale": jaxmc.positive}}
    keys = jax.random.split(key, 12)
    repaired = jaxmc.sample(key, log_density, **model)
    assert repaired.reparameterized == ("a",) and not repaired.problems
    assert_moments(np.log(repaired.draws["scale"]), weights @ logs, exact)
    model |= {"reparameterize": False, "num_draws": 500}
    results = [jaxmc.sample(each, log_density, **model) for each in keys]
    errors = np.array([np.log(each.draws["scale"]).std() / exact - 1 for each in results])
    assert any(kinds(each) == {"sticky_chains"} for each in results)
    assert all(
        each.problems for each, error in zip(results, errors, strict=True) if abs(error) > 0.12
    )
