"""Every release must open and resume the runs that earlier ones saved.

Never write tests/data/run_format_1 again to make these pass: users have files like it. Teach
`jaxmc.run.codec` to read the old names, or raise `FORMAT` and add a run beside it.
"""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray

import jaxmc
from tests.exact import SKEWED_PAIR, assert_skewed_pair
from tests.runs import ignoring_problems

FORMAT_1 = Path(__file__).parent / "data" / "run_format_1"


def kernel():
    exact = jaxmc.conditional(lambda p: jaxmc.dist.Normal(2 * p["scale"], 0.7))
    return jaxmc.gibbs({"scale": jaxmc.hmc(), "x": exact})


def write_run(path):
    """How the stored run was made."""
    options = {"num_chains": 16, "num_warmup": 100, "num_draws": 50, "thin": 2}
    result = jaxmc.sample(jax.random.key(0), **SKEWED_PAIR, kernel=kernel(), **options)
    # It stands for a run from another release, whatever is installed.
    identity = result.run.identity | {"versions": np.zeros(32, np.uint8)}
    replace(result, run=replace(result.run, identity=identity)).save(path)


def test_format_1_opens_whole():
    result = jaxmc.load(FORMAT_1)
    assert (result.num_draws, result.num_warmup) == (50, 100)
    for name in ("scale", "x"):
        draws = np.asarray(result.draws[name], np.float64)
        assert draws.shape == (16, 50)
        assert result.mean[name] == pytest.approx(draws.mean(), rel=1e-5)
        assert result.std[name] == pytest.approx(draws.std(ddof=1), rel=1e-5)
        np.testing.assert_array_equal(result.last[name], draws[:, -1])
    assert result.draws["x"][3, 7] == pytest.approx(2.1073256)
    assert result.mean["scale"] == pytest.approx(1.5997890)
    assert result.stats["scale"]["acceptance"][3, 7] == pytest.approx(0.9801670)
    assert result.stats["restarts"].shape == (16,)
    assert all(isinstance(part, jaxmc.Kernel) for part in result.kernel.kernels)
    assert "scale" in str(result.summary())


def test_format_1_opens_in_xarray():
    tree = xarray.open_datatree(FORMAT_1, engine="zarr", consolidated=False)
    acceptance = jaxmc.load(FORMAT_1).stats["scale"]["acceptance"]
    np.testing.assert_array_equal(tree["sample_stats"]["scale.acceptance"], acceptance)


@ignoring_problems
def test_format_1_resumes():
    stored = jaxmc.load(FORMAT_1)
    result = jaxmc.resume(stored, **SKEWED_PAIR, kernel=kernel(), num_draws=5000)
    np.testing.assert_array_equal(result.draws["x"][:, :50], stored.draws["x"])
    assert_skewed_pair(result)
    halved = SKEWED_PAIR | {"log_density": lambda p: SKEWED_PAIR["log_density"](p) / 2}
    with pytest.raises(ValueError, match="different log_density"):
        jaxmc.resume(stored, **halved, kernel=kernel(), num_draws=10)
