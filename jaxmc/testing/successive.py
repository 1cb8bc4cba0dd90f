"""The joint distribution test by successive conditionals (Geweke 2004)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.arguments import require_count
from jaxmc.core.pytrees import PyTree
from jaxmc.kernels.base import Kernel
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.testing import comparisons
from jaxmc.testing.batches import batched
from jaxmc.testing.chains import Chains, changes, motionless
from jaxmc.testing.joint import Joint, as_table
from jaxmc.testing.outcome import Outcome, Stage, in_stages

# Chains that move together are one observation, and an error needs this many observations.
_FEWEST_GROUPS = 64


def geweke(
    key: Array,
    kernel: Any,
    log_density: Callable[..., Any] | None,
    draw: Callable[..., PyTree],
    likelihood: Callable[..., Any],
    *,
    data: PyTree = None,
    constraints: Any = None,
    statistics: Callable[..., PyTree] | None = None,
    num_steps: int = 100,
    num_replicates: int = 1024,
    level: float = 1e-5,
) -> Outcome:
    """Alternate a kernel with fresh data, and compare the chains with independent joint draws.

    Errors come from the scatter among independent chains, so they allow for any autocorrelation.
    The arguments are those of `invariance`: `draw(key)` is a draw from the prior, and
    `likelihood(position)` the distribution of the observations.
    """
    if likelihood is None:
        raise TypeError("geweke redraws the data, so it needs a likelihood. Or use invariance.")
    joint = Joint(Target(log_density, data, constraints), draw, likelihood, statistics)
    num_steps = require_count("num_steps", num_steps, 1)
    num_replicates = require_count("num_replicates", num_replicates, 100)
    chains = Chains(kernel, joint)

    def chain(noise: Noise, kernel: Kernel) -> tuple[PyTree, Array]:
        first, observed = chains.simulate(noise.fork("first"))

        def step(state: Any, index: Array) -> tuple[Any, Any]:
            now = noise.fork("step").at(index)
            observed = joint.observe(now.fork("observed"), state.position)
            target = joint.posterior(observed)
            state = kernel.enter(target, state.position, state)
            state = kernel.move(now.fork("move"), target, state)[0]
            exact = chains.simulate(now.fork("exact"))
            pair = jax.tree.map(lambda *x: jnp.stack(x), (state.position, observed), exact)
            return state, (jax.vmap(joint.measure)(*pair), changes(first, state.position))

        start = kernel.init(joint.posterior(observed), first)
        measured, moved = lax.scan(step, start, jnp.arange(num_steps))[1]
        return measured, moved.any(0)

    replicates = batched(key, lambda noise: chains.map(chain, noise), chains.size)

    def stage(count: int) -> Stage:
        measured, moved = replicates(max(count, _FEWEST_GROUPS * chains.group_size))
        names, table = as_table(measured, 3)
        by_group = table.reshape(-1, chains.group_size * num_steps, 2, len(names))
        found, exact = by_group.transpose(2, 0, 1, 3)
        p_values = comparisons.same_means(names, found, exact)
        return Stage(p_values, motionless(names, moved, exact), len(table))

    return in_stages("Geweke test", stage, num_replicates, level)
