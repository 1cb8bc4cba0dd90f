"""The exact two-sample test of invariance (Gandy and Scott 2020)."""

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


def invariance(
    key: Array,
    kernel: Any,
    log_density: Callable[..., Any] | None,
    draw: Callable[..., PyTree],
    likelihood: Callable[..., Any] | None = None,
    *,
    data: PyTree = None,
    constraints: Any = None,
    statistics: Callable[..., PyTree] | None = None,
    draw_tempered: Callable[..., PyTree] | None = None,
    num_steps: int = 10,
    num_replicates: int = 8192,
    level: float = 1e-5,
) -> Outcome:
    """Test that exact draws are still exact after some steps of a kernel, and that it moves.

    The kernel need not mix, and is not tuned: pass `result.kernel` to test a tuned one. Each
    number of the position, the log density and the log likelihood are compared with fresh exact
    draws, alone and in pairs.

    Args:
        key: One JAX key.
        kernel: Any kernel; your own needs only `init` and `step`.
        log_density: As for `sample`, like `data` and `constraints`.
        draw: `draw(key)` is an exact draw from the target, or with a `likelihood` from the prior.
        likelihood: `likelihood(position)` is the distribution of the observations, which then
            become each replicate's data. If `data` is a dict, return a dict of distributions for
            the entries to replace.
        statistics: A function of the position that returns further arrays to compare.
        draw_tempered: For `tempered` alone. `draw_tempered(key, beta)` is an exact draw from the
            density proportional to `target ** beta * reference ** (1 - beta)`.
        num_steps: The steps that each replicate takes.
        num_replicates: The size of the first stage. Doubt leads to more stages, 4 times as large.
        level: The most probability with which a right kernel fails.
    """
    joint = Joint(Target(log_density, data, constraints), draw, likelihood, statistics)
    num_steps = require_count("num_steps", num_steps, 1)
    num_replicates = require_count("num_replicates", num_replicates, 100)
    chains = Chains(kernel, joint, draw_tempered)

    def chain(noise: Noise, kernel: Kernel) -> tuple[PyTree, Array]:
        pair = jax.vmap(lambda i: chains.simulate(noise.fork("exact").at(i)))(jnp.arange(2))
        position, observed = jax.tree.map(lambda x: x[0], pair)
        target = joint.posterior(observed)

        def step(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
            # `move` trusts the state's cached values, as `sample` does; `step` would mend them.
            state = kernel.move(noise.fork("step").at(index), target, carry[0])[0]
            return state, carry[1] | changes(position, state.position)

        start = chains.start(noise.fork("start"), kernel, target, position)
        state, moved = lax.fori_loop(0, num_steps, step, (start, changes(position, position)))
        # One piece of code measures both, so that rounding cannot split values that should tie.
        positions = jax.tree.map(lambda x, y: jnp.stack([x, y[1]]), state.position, pair[0])
        return jax.vmap(joint.measure)(positions, pair[1]), moved

    replicates = batched(key, lambda noise: chains.map(chain, noise), chains.size)

    def stage(count: int) -> Stage:
        measured, moved = replicates(count)
        names, table = as_table(measured, 2)
        found, exact = table.swapaxes(0, 1)
        p_values = comparisons.same_law(names, found, exact)
        return Stage(p_values, motionless(names, moved, exact), len(table))

    return in_stages("Invariance test", stage, num_replicates, level)
