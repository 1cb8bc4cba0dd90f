import functools
import json
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special, stats

from jaxmc import diagnostics
from jaxmc.diagnostics import Summary, batches, columns, formulas, primitives, summary

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DATA = Path(__file__).parents[1] / "data" / "diagnostics"
CHAINS = dict(np.load(DATA / "chains.npz"))
EXPECTED = json.loads((DATA / "expected.json").read_text())
MEASURES = {
    "rhat": diagnostics.rhat,
    "ess_bulk": diagnostics.ess_bulk,
    "ess_tail": diagnostics.ess_tail,
    "mcse_mean": diagnostics.mcse_mean,
    "mcse_sd": diagnostics.mcse_sd,
    "mcse_q05": functools.partial(diagnostics.mcse_quantile, prob=0.05),
    "nested_rhat_4": functools.partial(diagnostics.nested_rhat, num_superchains=4),
}
quick = settings(derandomize=True, deadline=None, max_examples=25, database=None)
seeds = st.integers(0, 2**32 - 1)


def autoregressive(shape, correlation=0.5, seed=0):
    """Stationary chains with standard normal marginals."""
    noise = np.random.default_rng(seed).standard_normal(shape)
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=1)


def measure(x, titles=tuple(MEASURES)):
    return {title: MEASURES[title](x) for title in titles}


def assert_matches_posterior(case, found, rtol=1e-4):
    for title, value in found.items():
        expected = EXPECTED[case][title]
        assert_allclose(value, np.nan if expected is None else expected, rtol=rtol, err_msg=title)


def assert_same(found, expected, rtol=1e-9):
    jax.tree.map(functools.partial(assert_allclose, rtol=rtol), found, expected)


class OnDisk:
    """An array that can only be read in slices, and remembers the largest."""

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype
        self.largest_read = 0

    def __getitem__(self, index):
        self.largest_read = max(self.largest_read, self.values[index].size)
        return self.values[index]


# Reference values


@pytest.mark.parametrize("case", EXPECTED)
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_matches_posterior(case, convert):
    draws = convert(CHAINS[case])
    assert_matches_posterior(case, measure(draws, EXPECTED[case]))
    row = summary(draws)["x"]
    assert_matches_posterior(case, {title: row[title] for title in row if title in MEASURES})


@pytest.mark.parametrize(
    ("cases", "x64"),
    [
        (("cauchy", "shifted_chain", "wider_chain"), True),
        (("odd_length",), True),
        (("ties",), False),
        pytest.param(("many_short",), False, marks=pytest.mark.slow),
        pytest.param(("ties",), True, marks=pytest.mark.slow),
        pytest.param(("independent", "sticky"), True, marks=pytest.mark.slow),
        pytest.param(("antithetic",), True, marks=pytest.mark.slow),
        pytest.param(("one_chain",), True, marks=pytest.mark.slow),
        pytest.param(("many_short",), True, marks=pytest.mark.slow),
        pytest.param(("constant",), True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_matches_posterior_under_jit_and_vmap(cases, x64):
    titles = tuple(EXPECTED[cases[0]])
    draws = np.stack([CHAINS[case] for case in cases])
    draws = np.concatenate([draws, np.full_like(draws[:1], 0.1), draws[:1]])
    draws[-1, 0, 3] = np.nan
    with jax.enable_x64(x64):
        found = jax.device_get(jax.jit(jax.vmap(lambda x: measure(x, titles)))(draws))
    for index, case in enumerate(cases):
        assert_matches_posterior(case, {title: found[title][index] for title in titles})
    assert np.isnan([found[title][-2:] for title in titles]).all()


@pytest.mark.parametrize(
    ("target", "name", "fault", "case"),
    [
        (columns.Columns, "folded_scores", columns.Columns.scores, "wider_chain"),
        (formulas, "_variance", lambda values: values.var(-1), "sticky"),
        (formulas, "split_chains", lambda values: values, "odd_length"),
    ],
)
def test_reference_values_catch_a_planted_fault(monkeypatch, target, name, fault, case):
    monkeypatch.setattr(target, name, fault)
    with pytest.raises(AssertionError):
        assert_matches_posterior(case, measure(CHAINS[case], EXPECTED[case]))


def test_ess_and_autocorrelation_of_a_known_process():
    draws = autoregressive((64, 2000), 0.8)
    assert_allclose(diagnostics.ess_bulk(draws), draws.size * 0.2 / 1.8, rtol=0.1)
    assert_allclose(diagnostics.autocorrelation(draws, 5), 0.8 ** np.arange(6), atol=0.02)


def test_autocorrelation_by_hand():
    expected = [1, 0.25, -0.3, -0.45]
    assert_allclose(diagnostics.autocorrelation([1, 2, 3, 4], max_lag=10), expected)
    traced = jax.jit(diagnostics.autocorrelation)(jnp.array([[1, 2, 3, 4], [14, 13, 12, 11]]))
    assert_allclose(traced, expected, rtol=1e-5)


def test_nested_rhat_with_one_draw_per_chain():
    # The superchain means 1 and 5 have variance 8, and each superchain has variance 2.
    assert_allclose(diagnostics.nested_rhat([[0], [2], [4], [6]], 2), np.sqrt(5))


def test_traced_beta_quantile_holds_at_any_sample_size():
    ess = np.geomspace(1, 1e7, 15)
    a, b = 0.05 * ess + 1, 0.95 * ess + 1
    found = jax.jit(primitives.beta_quantile)(a, b, 0.84)
    assert (abs(found - special.betaincinv(a, b, 0.84)) < 2e-3 * stats.beta.std(a, b)).all()


def test_quantile_may_be_traced():
    found = jax.jit(lambda prob: diagnostics.mcse_quantile(CHAINS["sticky"], prob))(0.05)
    assert_matches_posterior("sticky", {"mcse_q05": found})


# Properties


@quick
@given(st.lists(st.integers(-3, 3), min_size=2, max_size=40))
def test_tied_draws_share_their_mean_rank(row):
    rows = np.array([row, row[::-1]], float)
    expected = special.ndtri((stats.rankdata(rows, axis=1) - 3 / 8) / (len(row) + 1 / 4))
    assert_allclose(primitives.normal_scores(*primitives.sort_rows(rows)), expected, atol=1e-12)


@quick
@given(seeds, st.integers(12, 60), st.integers(-600, 600))
def test_units_do_not_matter(seed, num_draws, power):
    draws = autoregressive((4, num_draws), seed=seed)
    scaled = measure(draws * 2.0**power)
    for title, value in measure(draws).items():
        assert_allclose(scaled[title] / (2.0**power if "mcse" in title else 1), value, rtol=1e-9)


@quick
@given(seeds, st.integers(12, 60), st.permutations(range(5)))
def test_rank_measures_ignore_chain_order_and_monotone_maps(seed, num_draws, order):
    draws = autoregressive((5, num_draws), seed=seed)
    titles = ("ess_bulk", "ess_tail")
    assert_same(measure(np.exp(draws[order]), titles), measure(draws, titles))


# Inputs


def test_trees_keep_their_structure_and_each_scalar_its_own_answer():
    draws = {"w": autoregressive((4, 30, 2, 3)), "b": (np.ones((4, 30, 0)), CHAINS["sticky"])}
    found = diagnostics.rhat(SimpleNamespace(draws=draws))
    assert jax.tree.map(np.shape, found) == {"w": (2, 3), "b": ((0,), ())}
    assert_allclose(found["w"][1, 2], diagnostics.rhat(draws["w"][:, :, 1, 2]))
    correlation = diagnostics.autocorrelation(draws, 4)["w"]
    assert_allclose(correlation[:, 1, 0], diagnostics.autocorrelation(draws["w"][:, :, 1, 0], 4))


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.int32, np.bool_, jnp.bfloat16])
def test_lists_integers_and_booleans(convert):
    assert_matches_posterior("ties", measure(convert(CHAINS["ties"])))


def test_one_dimension_is_one_chain():
    assert_matches_posterior("one_chain", measure(CHAINS["one_chain"][0], EXPECTED["one_chain"]))


@pytest.mark.parametrize("columns_per_read", [1, 3, 9, 25])
def test_arrays_on_disk_are_read_in_bounded_batches(monkeypatch, columns_per_read):
    values = autoregressive((4, 20, 3, 5, 4))
    expected = summary(values).columns
    monkeypatch.setattr(batches, "NUMBERS_PER_READ", 80 * columns_per_read)
    monkeypatch.setattr(batches, "NUMBERS_PER_TASK", 80 * 2)
    stored = OnDisk(values)
    assert_same(summary(SimpleNamespace(draws=stored)).columns, expected)
    assert stored.largest_read <= 80 * columns_per_read


def test_float64_keeps_its_precision_while_jax_is_in_float32():
    with jax.enable_x64(False):
        found = measure(1e8 + CHAINS["sticky"], EXPECTED["sticky"])
    assert_matches_posterior("sticky", found)


def test_float32_moments_accumulate_in_float64():
    draws = (1e4 + 3e-3 * autoregressive((64, 500))).astype(np.float32)
    row = summary(draws)["x"]
    assert_allclose(row["mean"], draws.astype(float).mean(), rtol=1e-13)
    assert_allclose(row["sd"], draws.astype(float).std(ddof=1), rtol=1e-9)
    assert_allclose(jax.jit(diagnostics.mcse_mean)(draws), row["mcse_mean"], rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: summary(SimpleNamespace(draws=None)), 'keep="moments"'),
        (lambda: summary({}), "no draws"),
        (lambda: summary({"mu": 3.0}), r"mu has shape \(\)"),
        (lambda: summary(np.ones((4, 0))), "at least one chain and one draw"),
        (lambda: summary([[1, 2], [3]]), "differ in length"),
        (lambda: summary({"mu": "text"}), "mu is a str"),
        (lambda: summary(np.ones(4, complex)), "complex128"),
        (lambda: jax.jit(summary)(np.ones(4)), "cannot run under"),
        (lambda: diagnostics.nested_rhat(np.ones((6, 9)), 4), "6 chains"),
        (lambda: diagnostics.nested_rhat(np.ones((6, 9)), 1), "at least 2"),
        (lambda: jax.jit(diagnostics.nested_rhat)(np.ones((6, 9)), 2), "static_argnames"),
        (lambda: diagnostics.mcse_quantile(np.ones(9), 5), "between 0 and 1"),
        (lambda: diagnostics.mcse_quantile(np.ones(9), [0.1, 0.9]), "one number"),
        (lambda: diagnostics.autocorrelation(np.ones(9), -1), "max_lag"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


# Draws that mislead


@pytest.mark.parametrize(
    ("bad", "note"), [(0.1, "constant"), (np.nan, "NaN or infinite"), (np.inf, "NaN or infinite")]
)
def test_constant_and_non_finite_draws_give_nan_and_a_note(bad, note):
    draws = autoregressive((8, 50, 2))
    draws[:, slice(None) if note == "constant" else 7, 1] = bad
    for value in measure(draws).values():
        assert_array_equal(np.isnan(value), [False, True])
    (found,) = summary(draws).notes
    assert note in found and "x[1]" in found


@pytest.mark.parametrize("num_draws", [1, 2, 3, 8, 11])
def test_very_short_chains_have_no_ess(num_draws):
    draws = autoregressive((256, num_draws))
    found = measure(draws)
    assert np.isnan([found[title] for title in found if "rhat" not in title]).all()
    assert np.isnan(found["rhat"]) == (num_draws < 4)
    assert found["nested_rhat_4"] < 1.05
    (note,) = summary(draws).notes
    assert "too short" in note


def test_chains_come_first_even_when_they_outnumber_draws():
    draws = autoregressive((200, 50), 0) + 3 * np.random.default_rng(1).standard_normal((200, 1))
    assert diagnostics.rhat(draws) > 2.5
    assert diagnostics.rhat(draws.T) < 1.01


def test_chains_stuck_at_two_values_have_infinite_rhat():
    assert diagnostics.rhat([[0] * 20, [1] * 20]) == np.inf


@pytest.mark.parametrize("convert", [np.float32, np.int32])
def test_copied_and_frozen_chains_are_reported(convert):
    healthy = convert(3 * autoregressive((256, 200)))
    (note,) = summary(np.tile(healthy[0], (256, 1))).notes
    assert "Chains 1, 2, 3, 4, 5 and 250 more duplicated" in note

    frozen = healthy.copy()
    frozen[[3, 77, 200]] = healthy[0, 0]
    (note,) = summary({"a": healthy, "b": frozen}).notes
    assert "Chains 3, 77, 200 never moved in b," in note


def test_healthy_chains_get_no_note():
    normal = autoregressive((1024, 20))
    assert summary({"real": normal, "coin": normal > 0, "rare": normal > 2.5}).notes == ()


# The table


def test_rows_and_columns():
    draws = {"beta": autoregressive((4, 51, 2)), "sd": np.arange(101.0)}
    table = summary(draws)
    assert table.names == ("beta[0]", "beta[1]", "sd")
    assert " ".join(table.columns) == "mean sd 5% 50% 95% mcse_mean ess_bulk ess_tail rhat"
    assert_allclose([table.row("sd")[title] for title in ("5%", "50%", "95%")], [5, 50, 95])
    assert_allclose(table["beta[1]"]["95%"], np.quantile(draws["beta"][..., 1], 0.95))
    assert_allclose(table["ess_bulk"][:2], diagnostics.ess_bulk(draws)["beta"])
    assert table.to_pandas().loc["beta[1]"].to_dict() == table["beta[1]"]
    with pytest.raises(KeyError, match=r"beta\[0\], beta\[1\]"):
        table["gamma"]


def test_notes_of_a_result_are_its_problems():
    result = SimpleNamespace(draws=CHAINS["sticky"], problems=())
    assert str(summary(result)).endswith("\n\nNo problems found.")
    result.problems = (SimpleNamespace(kind="ess", message="ESS < 100."),)
    assert summary(result).notes == ("ESS < 100.",)
    assert "<p>ESS &lt; 100.</p>" in summary(result)._repr_html_()


def test_digits_follow_the_spread():
    figures = {
        "mean": np.array([10000.00012, -0.0001, 2.5e-9, 7]),
        "sd": np.array([3e-4, 0.9999, 1.25e-10, 0]),
        "ess": np.array([51200.4, 80, 9, np.nan]),
    }
    assert str(Summary(("far", "unit", "tiny", "fixed"), figures)).splitlines() == [
        "               mean        sd     ess",
        "far    10000.000120  0.000300  51,200",
        "unit           0.00      1.00      80",
        "tiny      2.500e-09  1.25e-10       9",
        "fixed             7         0     nan",
    ]


def test_long_tables_show_the_worst_rows():
    rhat, ess = np.full(5000, 1.001), np.full(5000, 900.0)
    rhat[100:2000], rhat[3210], ess[4321] = np.nan, 1.7, 12
    table = Summary([f"w[{i}]" for i in range(5000)], {"ess_bulk": ess, "rhat": rhat})
    assert len(str(table).splitlines()) == 33
    for text in (str(table), table._repr_html_()):
        for part in ("w[0]", "w[100]", "w[3210]", "w[4321]", "4,970 of 5,000 rows are left out"):
            assert part in text


def test_a_list_of_vectors_is_a_list_of_chains():
    chains = np.random.default_rng(0).normal(size=(2, 200)) + np.array([[0], [5]])
    assert diagnostics.rhat(list(chains)) == diagnostics.rhat(chains) > 1.5


def test_masked_draws_count_as_missing():
    draws = np.ma.masked_greater(np.random.default_rng(0).normal(size=(4, 50)), 2)
    assert np.isnan(diagnostics.rhat(draws))
