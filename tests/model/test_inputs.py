"""Inputs as people type them give the same draws as clean ones, or an error that says why not."""

import dataclasses
import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats

import jaxmc
from tests.exact import COUNTS, poisson_rate
from tests.runs import POISSON, assert_same, ignoring_problems, poisson_run, start_python

pytestmark = ignoring_problems

X = np.array([0.5, -1.0, 2.0, 0.25])
Y = np.array([1, -2, 3, 0])
FRAME = pd.DataFrame({"x": X, "y": Y})


def regression(slope, data):
    return stats.norm.logpdf(data["y"], slope * data["x"]).sum()


def run(log_density, data, **options):
    options = {"kernel": jaxmc.random_walk(1.0), "num_chains": 16, "num_warmup": 0} | options
    return jaxmc.sample(jax.random.key(0), log_density, 0.0, data=data, num_draws=20, **options)


@pytest.mark.parametrize(
    "counts",
    [
        COUNTS.tolist(),
        list(COUNTS),
        COUNTS.astype(np.uint8),
        COUNTS.astype(">i4"),
        jnp.asarray(COUNTS),
        pd.Series(COUNTS, index=np.arange(50)[::-1]),
        pd.Series(COUNTS, dtype="Int64"),
        pd.Series(COUNTS, dtype="category"),
        pd.Series(COUNTS, dtype=object),
    ],
    ids=lambda counts: f"{type(counts).__name__} {getattr(counts, 'dtype', '')}",
)
@pytest.mark.slow
def test_data_of_any_array_type(counts):
    assert_same(poisson_run(data=counts), poisson_run())


@pytest.mark.parametrize(
    "data",
    [
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.to_records(index=False),
        FRAME.to_dict("list"),
        {"x": [decimal.Decimal(x) for x in X], "y": FRAME["y"]},
        FRAME.assign(
            name=["a", "b", None, "d"],
            group=pd.Categorical(list("uuvv")),
            day=pd.date_range("2020-01-01", periods=4),
            time=pd.date_range("2020-01-01", periods=4, tz="UTC"),
            flag=pd.array([True, None, False, True], "boolean"),
            gaps=pd.array([1, None, 2, 3], "Int64"),
        ),
    ],
    ids=["frame", "nullable", "records", "lists", "decimals", "unused columns"],
)
@pytest.mark.slow
def test_tables(data):
    assert_same(run(regression, data), run(regression, {"x": X, "y": Y}))


SHUFFLED = FRAME["y"].iloc[[2, 0, 3, 1]]


@pytest.mark.parametrize(
    "data",
    [
        {"x": FRAME["x"], "y": SHUFFLED},
        {"x": FRAME, "y": SHUFFLED},
        {"x": FRAME[["x"]], "y": [SHUFFLED.to_frame()]},
        {"x": pd.Series(X, list("aabb")), "y": pd.Series(Y, list("abab"))},
        {"x": FRAME.set_index(["x", "y"]), "y": FRAME.set_index(["x", "y"])[::-1]},
        {"x": FRAME["x"].to_xarray(), "y": SHUFFLED.to_xarray()},
    ],
    ids=["series", "frame and series", "frames", "repeated labels", "two levels", "xarray"],
)
def test_the_same_labels_in_different_orders_are_refused(data):
    with pytest.raises(ValueError, match=r"data\['x'\] and data\['y'\].* different orders"):
        run(regression, data)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (SHUFFLED, SHUFFLED.copy()),
        (FRAME["x"][1:], FRAME["y"][:-1]),
        (X, SHUFFLED),
        (FRAME["x"][1:2], FRAME["y"][:2]),
    ],
    ids=["one order", "lagged", "no labels", "two lengths"],
)
def test_other_series_are_paired_by_position(x, y):
    found = jaxmc.Target(regression, {"x": x, "y": y})(2.0)
    assert found == pytest.approx(regression(2.0, {"x": np.array(x), "y": np.array(y)}))


@pytest.mark.parametrize(
    "county",
    [
        pd.Series(pd.Categorical.from_codes([59, 3], range(60)).codes),
        jnp.array([59, 3], jnp.uint8),
        np.array([59, 3], ">i2"),
        np.array([59, 3], ">f8"),
        np.array([59, 3], np.float16),
    ],
    ids=lambda county: str(county.dtype),
)
def test_data_is_read_alike_wherever_it_is_passed(county):
    def cell(position, county):
        return (county * 1001 + 4)[0]

    target = jaxmc.Target(cell, county)
    assert target(0.0) == jax.jit(lambda target: target(0.0))(target) == 59063
    np.testing.assert_array_equal(poisson_run().map_draws(cell, data=county), 59063)


@pytest.mark.slow
def test_whole_numbers_and_text_may_steer_the_model():
    def steered(slope, data):
        assert data["family"] == "normal"
        rows = jnp.arange(data["n"]) if data["all_rows"] else 0
        return regression(slope, {"x": data["x"][rows], "y": data["y"][rows]})

    data = {"x": X, "y": Y, "n": 4, "all_rows": True, "family": "normal"}
    expected = run(regression, FRAME).draws
    np.testing.assert_array_equal(run(steered, data).draws, expected)
    assert not np.array_equal(run(steered, data | {"n": 2}).draws, expected)


def test_data_may_be_an_object_of_any_class():
    @dataclasses.dataclass
    class Table:
        x: np.ndarray
        y: np.ndarray

    def log_density(slope, table):
        return regression(slope, vars(table))

    table = Table(X, Y)
    np.testing.assert_array_equal(run(log_density, table).draws, run(regression, FRAME).draws)
    table.y = Y + 100 * X
    assert run(log_density, table).draws[:, -1].mean() > 3


@pytest.mark.parametrize(
    "column", [[1.0, 2.0, None, 0.0], pd.array([1, 2, None, 0], "Int64")], ids=["float", "Int64"]
)
def test_a_missing_value_is_named(column):
    with pytest.raises(ValueError, match=r"data\['y'\] has 1 missing.*row 2"):
        run(regression, FRAME.assign(y=column).astype({"x": float}))


def test_a_missing_index_is_named():
    data = pd.DataFrame({"group": [0, 1, None]})
    with pytest.raises(TypeError, match=r"data\['group'\] has 1 missing"):
        run(lambda x, data: (x * jnp.ones(2))[data["group"]].sum(), data)


@pytest.mark.parametrize(
    "log_density",
    [
        regression,
        lambda x, data: (x - data["y"]).sum(),
        lambda x, data: jnp.log(data["y"]).sum(),
        lambda x, data: jnp.asarray(data["y"]).sum(),
        lambda x, data: jnp.ones(4)[data["y"]].sum(),
        lambda x, data: jnp.where(data["y"] == "a", x, 0).sum(),
        lambda x, data: jaxmc.dist.Normal(x, 1.0).log_prob(data["y"]).sum(),
        lambda x, data: data["y"].max(),
    ],
)
def test_a_text_column_is_named(log_density):
    with pytest.raises((TypeError, AttributeError), match=r"'y' holds text.*n/a"):
        run(log_density, FRAME.assign(y=["1", "2.5", "n/a", "0"]))


def test_large_whole_numbers_are_not_wrapped():
    data = {"x": X, "y": Y + 2**40}
    with pytest.raises(ValueError, match="y holds integers beyond 32 bits"):
        run(regression, data, dtype="float32")
    with pytest.raises(ValueError, match="y in the data holds integers beyond 32 bits"):
        jaxmc.Target(regression, data)(0.0)


def test_a_legacy_key_is_the_same_key_and_another_is_not():
    options = {"kernel": jaxmc.random_walk(), "num_chains": 16, "num_warmup": 60, "thin": 3}
    legacy = jaxmc.sample(
        jax.random.PRNGKey(0), **POISSON, init={"rate": 3.0}, num_draws=100, **options
    )
    assert_same(legacy, poisson_run())
    assert not np.isin(poisson_run(seed=1).draws["rate"][:, 0], legacy.draws["rate"][:, 0]).any()


@pytest.mark.parametrize("key", [0, None, jax.random.split(jax.random.key(0), 4)], ids=type)
def test_a_key_must_be_one_key(key):
    with pytest.raises(TypeError, match="one JAX key"):
        jaxmc.sample(key, **POISSON, init={"rate": 3.0})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_chains", 0),
        ("num_chains", 2.5),
        ("num_warmup", -1),
        ("num_draws", 0),
        ("num_draws", "100"),
        ("thin", 0),
        ("thin", None),
        ("target_ess", -1),
        ("max_seconds", float("nan")),
        ("dtype", "float16"),
        ("dtype", "double precision"),
        ("keep", "mean"),
        ("kernel", "hmc"),
        ("kernel", jaxmc.hmc),
        ("devices", 0),
        ("devices", True),
        ("devices", "gpu"),
        ("checkpoint", True),
        ("log_density", 3.0),
    ],
)
def test_an_option_that_makes_no_sense_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        poisson_run(**{name: value})


def test_steps_beyond_the_counter_are_refused():
    with pytest.raises(ValueError, match=r"2\*\*31 steps"):
        poisson_run(num_draws=10**9, keep="moments")
    with pytest.raises(ValueError, match=r"2\*\*31 steps"):
        jaxmc.resume(poisson_run(keep="moments"), num_draws=(2**31 - 100) // 3)


def test_a_misspelt_constraint_is_named():
    with pytest.raises(ValueError, match=r"'rat'.*Did you mean 'rate'"):
        poisson_run(constraints={"rat": jaxmc.positive})
    with pytest.raises(TypeError, match="not a constraint"):
        poisson_run(constraints={"rate": "positive"})


def test_a_density_must_be_one_number():
    with pytest.raises(ValueError, match=r"shape \(4,\).*\.sum\(\)"):
        run(lambda slope, data: slope * data["x"], FRAME)
    with pytest.raises(TypeError, match="returned None"):
        run(lambda slope, data: None, FRAME)
    wrapped = run(lambda slope, data: regression(slope, data)[None], FRAME)
    np.testing.assert_array_equal(wrapped.draws, run(regression, FRAME).draws)


def test_a_density_that_is_infinite_in_a_region_is_an_error():
    with pytest.raises(ValueError, match=r"\+inf where chain \d+ went \(x = "):
        run(lambda x: jnp.where(x > 3, jnp.inf, -((x - 2) ** 2)), None, dtype="float32")


def test_a_density_without_a_gradient_points_to_kernels_that_need_none():
    def opaque(x):
        return -jax.pure_callback(np.square, x, x, vmap_method="expand_dims")

    with pytest.raises((TypeError, ValueError), match=r"random_walk|slice_sampler"):
        run(opaque, None, kernel=None)


def test_forgetting_the_data_is_explained():
    with pytest.raises(TypeError, match="data"):
        run(lambda slope: -(slope**2), FRAME)
    with pytest.raises(TypeError, match="data="):
        poisson_run(log_density=poisson_rate, data=None)


def test_the_progress_bar_is_shown_only_if_asked_for_off_a_terminal(capsys):
    poisson_run()
    assert capsys.readouterr() == ("", "")
    poisson_run(progress=True)
    assert "360/360" in capsys.readouterr().err


def test_importing_changes_no_setting_and_loads_no_heavy_package():
    code = """
import os, sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values), dict(os.environ)
import jaxmc, jaxmc.diagnostics, jaxmc.interop, jaxmc.plot, jaxmc.testing
print([name for name, value in before[0].items() if jax.config.values[name] != value])
print(before[1] == dict(os.environ), xla_bridge.backends_are_initialized())
heavy = "zarr", "pandas", "matplotlib", "numpyro", "arviz", "scipy.stats"
print([name for name in heavy if name in sys.modules])
"""
    with start_python(code) as process:
        assert process.stdout.read().splitlines() == ["[]", "True False", "[]"]
