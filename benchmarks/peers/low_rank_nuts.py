"""nutpie's NUTS with low-rank adaptation, calling the compiled JAX density."""

import jax
import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc

from benchmarks.models import Model
from benchmarks.models.unconstrained import Unconstrained
from benchmarks.scoring import Score, score_draws
from benchmarks.timing import NUM_CORES, time_once, time_warm

NUM_CHAINS, NUM_DRAWS = 4, 2500


def score(model: Model) -> Score:
    # nutpie works in float64, as does the JAX backend that it ships for PyMC models.
    with jax.enable_x64(True):
        free = Unconstrained(model.for_float64())
    init, value_and_grad = np.asarray(free.init), jax.jit(jax.value_and_grad(free.log_density))

    def evaluate(flat: np.ndarray) -> tuple[float, np.ndarray]:
        # The setting belongs to a thread, and nutpie calls from threads of its own.
        with jax.enable_x64(True):
            value, gradient = value_and_grad(flat)
        return float(value), np.asarray(gradient)

    def start(seed: int) -> np.ndarray:
        return init + np.random.default_rng(seed).uniform(-2, 2, init.size)

    compiled = from_pyfunc(
        init.size,
        lambda: evaluate,
        lambda *seeds: lambda flat: {"flat": np.array(flat)},
        [np.dtype(np.float64)],
        [init.shape],
        ["flat"],
        make_initial_point_fn=start,
    )

    def run() -> np.ndarray:
        trace = nutpie.sample(
            compiled,
            draws=NUM_DRAWS,
            chains=NUM_CHAINS,
            cores=min(NUM_CHAINS, NUM_CORES),
            adaptation="low_rank",
            seed=1,
            save_warmup=False,
            progress_bar=False,
        )
        return trace.posterior["flat"].values

    timed = time_warm(run, time_once(lambda: evaluate(init)).seconds)
    draws = Unconstrained(model).natural(timed.value)
    return score_draws(model, draws, timed, "all cores; a Python call per gradient")
