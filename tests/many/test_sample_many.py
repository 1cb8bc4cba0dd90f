"""Many fits at once: each is right or flagged, and none depends on another."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jaxmc
from benchmarks.models import spectra
from jaxmc.kernels.leaping import Leaping
from jaxmc.many import driver
from jaxmc.many.folder import Folder
from jaxmc.many.policy import Attempt, next_attempt
from jaxmc.model.findings import Problem, Remedy
from tests.exact import SKEWED_PAIR, assert_moments, kinds, poisson_rate, z_score
from tests.runs import ignoring_problems

COUNTS = np.random.default_rng(0).poisson(np.geomspace(0.2, 200, 4)[:, None], (4, 5))
RATES = {"log_density": poisson_rate, "init": {"rate": 3}, "constraints": {"rate": jaxmc.positive}}


def assert_rates(result, counts):
    shape = 5 + counts.sum(1)
    assert_moments(np.moveaxis(result.draws["rate"], 0, 2), shape / 7, shape**0.5 / 7)


def assert_same(one, other):
    jax.tree.map(np.testing.assert_array_equal, *((x.draws, x.stats, x.mean) for x in (one, other)))
    assert one.problems == other.problems


def test_a_few_fits_are_right_and_each_is_a_result(key):
    result = jaxmc.sample_many(key, **RATES, data=[row for row in COUNTS])
    assert_rates(result, COUNTS)
    assert result.ok.tolist() == [True] * 4 and result.stats["acceptance"].shape == (4, 16, 100)
    np.testing.assert_array_equal(result[-1].draws["rate"], result.draws["rate"][3])
    assert result[2].mean["rate"] == result.mean["rate"][2]
    table = result.summary().to_pandas()
    np.testing.assert_array_equal(table["rate sd"], result.std["rate"])
    assert table["ok"].all() and table["ess_bulk"].iloc[1] == result[1].summary()["ess_bulk"]


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (None, TypeError, "needs data="),
        ({"x": np.ones(3), "y": np.ones((4, 3))}, ValueError, "'x': 3, 'y': 4"),
        ([np.ones(3), np.ones(4)], ValueError, "Pad"),
        pytest.param(
            np.full((2, 5), np.nan), ValueError, "No fit.*missing", marks=pytest.mark.slow
        ),
    ],
    ids=["none", "shared", "ragged", "all missing"],
)
def test_bad_data_is_refused(key, data, error, words):
    with pytest.raises(error, match=words):
        jaxmc.sample_many(key, **RATES, data=data)


@pytest.mark.parametrize(
    ("last", "problem", "expected"),
    [
        (Attempt(), Problem("low_ess", "", remedy=Remedy.MORE_DRAWS), Attempt(level=1)),
        (Attempt(), Problem("precision", "", remedy=Remedy.FLOAT64), Attempt(is_double=True)),
        (Attempt(level=2), Problem("other_mode", ""), Attempt(is_alone=True, level=2)),
        (Attempt(is_alone=True), Problem("other_mode", ""), None),
        (Attempt(), Problem("heavy_tails", ""), None),
        (Attempt(), Problem("bad_index", ""), None),
    ],
)
def test_only_what_can_be_mended_is_tried_again(last, problem, expected):
    assert next_attempt(last, [problem], may_use_float64=True) == expected


@pytest.mark.slow
def test_leaps_keep_the_target_and_a_wrong_ratio_is_caught(key, monkeypatch):
    class Planted(Leaping):
        def _propose(self, noise, old, uniforms):
            new, hastings = super()._propose(noise, old, uniforms)
            return new, 0.8 * hastings

    def padded(p):
        return SKEWED_PAIR["log_density"](p) - (p["rest"] ** 2).sum() / 2

    call = SKEWED_PAIR | {"log_density": padded, "init": SKEWED_PAIR["init"] | {"rest": [0, 0]}}
    fixed = jaxmc.hmc(0.05, 0.05, np.ones(4))
    mixture = np.array([[0, 0, 0.3, 3], [0] * 4]), np.array([[0.7, 0.7, 0.4, 1], [2] * 4])
    errors = []
    for kind in (Leaping, jaxmc.pytree(Planted)):
        draws = jaxmc.sample(key, **call, kernel=kind(fixed, *mixture), num_draws=3000).draws
        errors.append(z_score((draws["scale"] - 1.5) ** 2, 0.75))
    assert errors[0] < 4.5 < errors[1]


@pytest.mark.slow
@ignoring_problems
class TestSpectra:
    """All of these share one compiled tile."""

    call = spectra.arguments(400)

    def test_nearly_all_are_ok_and_right(self, key):
        result = jaxmc.sample_many(key, **self.call)
        is_wrong = spectra.are_wrong(result.draws["centre"], self.call["data"])
        assert result.ok.mean() > 0.95 and (is_wrong & result.ok).mean() < 0.01
        # A replaced result has no cached verdict, so this is that of one fit.
        assert [replace(fit).ok for fit in result] == result.ok.tolist()
        further = jaxmc.resume(result[0], num_draws=20)
        np.testing.assert_array_equal(further.draws["centre"][:, :100], result.draws["centre"][0])

    def test_a_missing_value_spoils_no_other_fit(self, key):
        data = self.call["data"][:40].copy()
        whole = jaxmc.sample_many(key, **self.call | {"data": data})
        data[:17, 3] = np.nan
        with pytest.warns(jaxmc.SamplingWarning, match="17 of 40 fits are not ok"):
            holed = jaxmc.sample_many(key, **self.call | {"data": data})
        np.testing.assert_array_equal(holed.draws["centre"][17:], whole.draws["centre"][17:])
        assert np.isnan(holed.mean["centre"][:17]).all() and np.isnan(holed[0].mean["centre"])
        assert "missing" in holed[5].problems[0].message and holed.problems[5].batch == (5,)

    def test_an_interrupted_call_goes_on_from_its_checkpoint(self, key, tmp_path, monkeypatch):
        call = self.call | {"data": self.call["data"][:100]}
        monkeypatch.setattr(driver, "_TILES_PER_CORE", 1)
        monkeypatch.setattr(driver, "num_cores", lambda: 2)
        whole, write, written = jaxmc.sample_many(key, **call), Folder.write, []

        def write_once(folder, groups):
            written.append(sum(len(group.indices) for group in groups))
            if len(written) == 2:
                raise KeyboardInterrupt
            write(folder, groups)

        monkeypatch.setattr(Folder, "write", write_once)
        with pytest.raises(KeyboardInterrupt):
            jaxmc.sample_many(key, **call, checkpoint=tmp_path / "run")
        assert jaxmc.interrupted().ok[:32].all() and kinds(jaxmc.interrupted()[32]) == {"no_draws"}
        assert_same(jaxmc.load(tmp_path / "run"), jaxmc.interrupted())
        assert_same(jaxmc.sample_many(key, **call, checkpoint=tmp_path / "run"), whole)
        assert sum(written[2:]) == 100 - 32
        for change in ({"data": call["data"] + np.eye(100, 24)[::-1]}, {"num_draws": 50}):
            with pytest.raises(ValueError, match="made with a different"):
                jaxmc.sample_many(key, **call | change, checkpoint=tmp_path / "run")
        whole.save(tmp_path / "saved")
        assert_same(loaded := jaxmc.load(tmp_path / "saved"), whole)
        assert repr(loaded[7].summary()) == repr(whole[7].summary())
        with pytest.raises(FileExistsError):
            whole.save(tmp_path / "run")


@pytest.mark.slow
def test_only_the_fits_that_need_it_get_float64_or_other_modes(key):
    def log_density(x, data):
        centres = (data["y"].mean() + gap * np.eye(10)[0] for gap in (0, 2))
        near, far = (stats.norm.logpdf(x, centre, 0.1).sum() for centre in centres)
        return jnp.logaddexp(near, far + data["log_odds"])

    y, log_odds = np.tile([-1.0, 1], (24, 1)), np.full(24, -1e4)
    y[3], log_odds[5] = y[3] + 1e7 + 0.3, np.log(3)
    start = lambda key, data: data["y"].mean() + jax.random.normal(key, (10,)) / 10  # noqa: E731
    result = jaxmc.sample_many(key, log_density, start, {"y": y, "log_odds": log_odds})
    assert [fit.settings.dtype == "float64" for fit in result] == [i == 3 for i in range(24)]
    assert_moments(result.draws[3], 1e7 + 0.3, 0.1)
    assert_moments(result.draws[5, ..., 0], 1.5, 0.76**0.5)
    assert_moments(result.draws[6], 0, 0.1)


@pytest.mark.slow
def test_a_numpyro_model_with_a_sweep_on_several_devices(key):
    import numpyro
    import numpyro.distributions as dist

    def model(exposure, y=None):
        rate = numpyro.sample("rate", dist.Gamma(5, 2))
        numpyro.deterministic("wait", 1 / rate)
        numpyro.sample("y", dist.Poisson(rate * exposure), obs=y)

    counts = np.tile(COUNTS, (3, 1))
    call = jaxmc.from_numpyro(model, np.ones(5), y=counts[0])
    call["data"]["y"] = counts
    result = jaxmc.sample_many(key, **call, kernel=jaxmc.gibbs(), devices=2)
    assert_rates(result, counts)
    np.testing.assert_allclose(result.draws["wait"], 1 / result.draws["rate"], rtol=1e-5)
    np.testing.assert_array_equal(result[3].to_arviz().observed_data["y"], counts[3])


@pytest.mark.slow
def test_a_pymc_model_with_only_its_moments_kept(key):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 5, 2), observed=pm.Data("counts", COUNTS[0]))
    call, counts = jaxmc.from_pymc(model), np.tile(COUNTS, (6, 1))
    result = jaxmc.sample_many(key, **call | {"keep": "moments"}, data={"counts": counts})
    assert result.draws is None and result.ok.all()
    assert (abs(result.mean["rate"] - (5 + counts.sum(1)) / 7) < 0.15 * result.std["rate"]).all()
    with pytest.raises(ValueError, match=r"'y'.*counts"):
        jaxmc.sample_many(key, **call, data={"y": counts})
