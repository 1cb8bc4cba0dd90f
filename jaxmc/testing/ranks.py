"""Simulation-based calibration (Talts et al. 2018; Modrák et al. 2023)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.arguments import require_count
from jaxmc.core.pytrees import PyTree
from jaxmc.model.data import unwrap
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.run.sample import sample
from jaxmc.testing import comparisons
from jaxmc.testing.batches import batched
from jaxmc.testing.joint import Joint, as_table
from jaxmc.testing.outcome import Outcome, Stage, in_stages

_BATCH = 32


def calibration(
    key: Array,
    kernel: Any,
    log_density: Callable[..., Any] | None,
    draw: Callable[..., PyTree],
    likelihood: Callable[..., Any],
    *,
    data: PyTree = None,
    constraints: Any = None,
    statistics: Callable[..., PyTree] | None = None,
    num_chains: int = 64,
    num_warmup: int | None = None,
    num_draws: int = 50,
    num_replicates: int = 256,
    level: float = 1e-5,
) -> Outcome:
    """Test that the position behind simulated data ranks uniformly among `sample`'s draws.

    Each replicate is a whole run, with chains started from the prior, so this also tests warm-up
    and convergence. The rank is among the last draw of each chain, which makes thinning needless.
    The arguments are those of `invariance` and `sample`; `kernel` may be None for the default.
    The outcome has the `ranks`.
    """
    if likelihood is None:
        raise TypeError("calibration simulates data, so it needs a likelihood. Or use invariance.")
    joint = Joint(Target(log_density, data, constraints), draw, likelihood, statistics)
    num_replicates = require_count("num_replicates", num_replicates, _BATCH)

    def replicate(noise: Noise) -> PyTree:
        truth, observed = joint.simulate(noise)
        result = sample(
            noise.fork("sample").key(),
            log_density,
            joint.position,
            kernel=kernel,
            data=unwrap(joint.posterior(observed).data),
            constraints=constraints,
            num_chains=num_chains,
            num_warmup=num_warmup,
            num_draws=num_draws,
        )
        positions = jax.tree.map(
            lambda x, draws: jnp.concatenate([x[None].astype(draws.dtype), draws[:, -1]]),
            truth,
            result.draws,
        )
        measured = jax.vmap(lambda position: joint.measure(position, observed))(positions)
        ties = noise.fork("ties")
        return {name: _fraction(ties.fork(name), values) for name, values in measured.items()}

    def batch(noise: Noise) -> PyTree:
        return jax.vmap(lambda index: replicate(noise.at(index)))(jnp.arange(_BATCH))

    replicates = batched(key, batch, _BATCH)

    def stage(count: int) -> Stage:
        names, fractions = as_table(replicates(count), 1)
        ranks = dict(zip(names, fractions.T, strict=True))
        return Stage(comparisons.uniform(names, fractions), (), len(fractions), ranks)

    return in_stages("Calibration test", stage, num_replicates, level)


def _fraction(noise: Noise, values: Array) -> Array:
    """The first value's rank, spread at random over its ties so as to be uniform on (0, 1)."""
    below, tied = (values < values[0]).sum(0), (values == values[0]).sum(0)
    fraction = (below + tied * noise.uniform(values.shape[1:])) / len(values)
    return jnp.where(jnp.isnan(values).any(0), jnp.nan, fraction)
