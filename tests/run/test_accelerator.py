"""The code that a GPU takes, run on a CPU or lowered for CUDA."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc
from benchmarks.models import gibbs, joints, spectra
from jaxmc.core.pytrees import backend, shapes_of
from jaxmc.many import tiles
from jaxmc.many.fits import Fits
from jaxmc.run import compiled, config
from tests.exact import SKEWED_PAIR, assert_skewed_pair

KERNELS = {
    "hmc": jaxmc.hmc(),
    "low rank": jaxmc.hmc(metric="low_rank"),
    "mala": jaxmc.mala(),
    "walk": jaxmc.random_walk(),
    "slice": jaxmc.slice_sampler(),
    "ensemble": jaxmc.ensemble(8),
    "tempered": jaxmc.tempered(jaxmc.random_walk(), num_levels=3),
    "mixture": jaxmc.mixture([jaxmc.random_walk(), jaxmc.repeat(jaxmc.mala(), 2)]),
}
CALLS = {name: SKEWED_PAIR | {"kernel": kernel} for name, kernel in KERNELS.items()} | {
    "by hand": gibbs.coal_mining(),
    "derived": joints.derived(gibbs.pumps()),
    "labels": joints.mixture(is_summed=False, size=20),
    "colours": joints.ising(is_by_hand=False, side=4),
    "walk of integers": {
        "log_density": lambda n: -abs(n),
        "init": 0,
        "kernel": jaxmc.integer_walk(),
    },
    "hastings": {
        "log_density": lambda x: -(x**2),
        "init": 0.0,
        "kernel": jaxmc.metropolis_hastings(lambda x: jaxmc.dist.Normal(x)),
    },
    "elliptical": {
        "log_density": lambda x: -(x**2),
        "init": 0.0,
        "kernel": jaxmc.elliptical_slice(lambda x: jaxmc.dist.Normal()),
    },
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def for_cuda(fn, *args):
    return jax.export.export(jax.jit(fn), platforms=["cuda"])(*args).mlir_module()


@pytest.mark.slow
def test_a_default_run_has_many_chains_and_copies_only_what_it_filled(
    key, as_on_a_gpu, monkeypatch
):
    copied = []
    fetch = compiled._fetched

    def noted(tree):
        copied.extend(leaf.shape for leaf in jax.tree.leaves(tree))
        return fetch(tree)

    monkeypatch.setattr(compiled, "_fetched", noted)
    result = jaxmc.sample(key, **SKEWED_PAIR, num_draws=40)
    assert result.settings.num_chains == 2048
    assert max(shape[0] for shape in copied if len(shape) == 3) <= 64
    assert_skewed_pair(result)


def test_the_default_chains_keep_their_draws_to_a_gigabyte(key, as_on_a_gpu):
    def run(key):
        keep = lambda x: x + jnp.zeros(30_000)  # noqa: E731
        return jaxmc.sample(key, lambda x: -(x**2), 0.0, keep=keep).draws

    draws = jax.eval_shape(run, key)
    assert draws.size * draws.dtype.itemsize <= 1e9 and draws.shape[1] >= 100


def test_the_backend_is_that_of_the_devices_in_use(key, as_on_a_gpu):
    seen = []

    def log_density(x):
        seen.append(backend())
        return -(x**2)

    jaxmc.sample(key, log_density, 0.0, kernel=jaxmc.random_walk(2.0), devices=jax.devices()[:2])
    assert backend() == "gpu" and set(seen) == {"cpu"}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_every_kernel_lowers_for_cuda(key, as_on_a_gpu, name):
    module = for_cuda(
        lambda key: jaxmc.sample(key, **CALLS[name], num_chains=16, num_draws=4).mean, key
    )
    assert "stablehlo.while" in module and "lapack" not in module


@pytest.mark.slow
def test_the_gradient_of_a_jitted_expectation_keeps_every_bit(key, as_on_a_gpu):
    @jax.jit
    def mean(matrix):
        def log_density(x):
            return -jnp.sum((matrix @ x - 1) ** 2)

        return jaxmc.expectation(key, lambda x: x @ x, log_density, np.zeros(3), num_chains=16)

    products = re.findall(r"stablehlo.dot_general.*", for_cuda(jax.grad(mean), jnp.eye(3)))
    assert products and all("HIGHEST" in product for product in products)


@pytest.mark.slow
def test_the_steps_of_many_fits_and_of_persistent_chains_lower_for_cuda(
    key, as_on_a_gpu, monkeypatch
):
    modules = []

    def lower_only(jitted, *args, **options):
        modules.append(for_cuda(jitted, *shapes_of(args)))
        return SimpleNamespace(shapes=jax.eval_shape(jitted, *shapes_of(args)))

    monkeypatch.setattr(tiles, "compile_soon", lower_only)
    call = spectra.arguments(64)
    model = config.read_model(
        call["log_density"], call["init"], None, call["data"], call["constraints"], None
    )
    tiles.Tiles(Fits.of(model), config.read_key(key), config.Request()).compile()
    init, step = jaxmc.persistent(call["log_density"], 1, constraints=call["constraints"])
    modules.append(
        for_cuda(
            jax.vmap(lambda y: step(key, init(key, call["init"], y), y).position), call["data"]
        )
    )
    assert len(modules) == 4
    assert not [module for module in modules if re.search("lapack|callback", module)]
