"""Reference answers from a long, careful NumPyro run, for models with no closed form."""

import dataclasses
import sys
import zlib
from pathlib import Path

import jax
import numpy as np

from benchmarks.models.model import Model
from benchmarks.models.unconstrained import Unconstrained

NUM_CHAINS = 4
LARGEST_DENSE_DIMENSION = 50
ALLOWED_STANDARD_ERRORS = 3


def with_reference(
    model: Model, folder: str | Path, num_draws: int = 10_000, target_acceptance: float = 0.95
) -> Model:
    """`model` with a reference. A missing one is computed once and then read from `folder`."""
    if not np.isnan(model.reference_mean).any():
        return model
    # The checksum keeps a cached answer from outliving the simulated data it belongs to.
    rounded = b"".join(np.float32(x).tobytes() for x in jax.tree.leaves(model.data))
    path = Path(folder) / f"{model.name}-{zlib.crc32(rounded):08x}.npz"
    if not path.exists():
        print(f"Computing the reference for {model.name}, once.", file=sys.stderr)
        reference = _describe(model.name, _long_run(model, num_draws, target_acceptance))
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **reference)
    with np.load(path) as stored:
        return dataclasses.replace(model, **stored)


def _long_run(model: Model, num_draws: int, target_acceptance: float) -> np.ndarray:
    from numpyro.infer import MCMC, NUTS

    model = model.for_float64()
    with jax.enable_x64(True):
        free = Unconstrained(model)
        kernel = NUTS(
            potential_fn=lambda flat: -free.log_density(flat),
            dense_mass=free.init.size <= LARGEST_DENSE_DIMENSION,
            target_accept_prob=target_acceptance,
        )
        mcmc = MCMC(
            kernel,
            num_warmup=1000,
            num_samples=num_draws,
            num_chains=NUM_CHAINS,
            chain_method="sequential",
            progress_bar=False,
        )
        start_key, run_key = jax.random.split(jax.random.key(0))
        # Close starts keep the few chains out of local modes that hold no mass.
        mcmc.run(run_key, init_params=free.starts(start_key, NUM_CHAINS, radius=0.1))
        divergences = int(mcmc.get_extra_fields()["diverging"].sum())
        print(f"  {divergences} divergences in {NUM_CHAINS * num_draws} draws", file=sys.stderr)
        return model.reported(free.natural(mcmc.get_samples(group_by_chain=True)))


def _describe(name: str, values: np.ndarray) -> dict[str, np.ndarray]:
    # NumPyro's own diagnostics keep the reference independent of the library under test.
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    if not (rhat := split_gelman_rubin(values).max()) < 1.02:
        raise RuntimeError(f"The reference run for {name} did not converge: R-hat is {rhat:.3f}.")
    mean, sd = values.mean((0, 1)), values.std((0, 1))
    squares = ((values - mean) / sd) ** 2
    mean_error = 1 / np.sqrt(np.abs(effective_sample_size(values)))
    sd_error = squares.std((0, 1)) / (2 * np.sqrt(np.abs(effective_sample_size(squares))))
    return {
        "reference_mean": mean,
        "reference_sd": sd,
        "mean_allowance": ALLOWED_STANDARD_ERRORS * mean_error,
        "sd_allowance": ALLOWED_STANDARD_ERRORS * sd_error,
    }
