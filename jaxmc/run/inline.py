"""A whole run as part of the caller's trace, for `sample` under `jit`, `vmap` or `grad`.

Shapes are fixed there, so it takes its budget's usual draws in one precision, and only reports
what the host would have mended or raised.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxmc.checks.states import invalid_density
from jaxmc.core.jaxprs import open_closure, refusing_derivative
from jaxmc.core.pytrees import AnyArray, PyTree, backend, precision, select
from jaxmc.model.findings import Check
from jaxmc.noise import Noise
from jaxmc.run import scouting, stages, steps
from jaxmc.run.config import Model, Request, on_devices
from jaxmc.run.executor import Executor
from jaxmc.run.inspector import Inspector
from jaxmc.run.result import Result
from jaxmc.run.setup import set_up
from jaxmc.run.sizing import budget_for
from jaxmc.run.steps import Carry, Chains, Span
from jaxmc.state.moments import LONGEST_SEGMENT, Moments, RunningMoments
from jaxmc.state.run import Run
from jaxmc.storage.buffers import require_fits

_refuse_gradients = refusing_derivative(
    "The draws of jaxmc.sample cannot be differentiated: accepting and rejecting is not smooth, "
    "so the gradient would be wrong. Use jaxmc.expectation for the derivative of a posterior "
    "mean, or jax.lax.stop_gradient on sample's inputs to treat the draws as constants."
)


def sample_inline(model: Model, noise: Noise, request: Request) -> Result:
    for name in ("checkpoint", "target_ess", "max_seconds", "save_warmup"):
        if getattr(request, name) not in (None, False):
            raise ValueError(
                f"{name}= needs the host, so it cannot be used under jit, vmap or grad."
            )
    with on_devices(request.mesh), precision(request.is_double):
        setup = set_up(model, noise, request.num_chains, request)
        settings = request.settings(model, setup.spec, setup.num_chains)
        executor = Executor(setup, settings)
        executor.require_memory()
        budget = budget_for(request, setup.spec, executor.layout, settings, setup.work)
        num_draws = budget.usual or budget.first
        if settings.stores_draws:
            require_fits(executor.layout.per_draw, settings.num_chains, num_draws)
        opened, closed_over = open_closure(partial(_whole_run, executor, model, num_draws))
        if backend() == "cpu":
            # One data set's chains already fill the vector lanes. Taken in turn, each stays in
            # cache and none waits for another's longer warm-up or trajectories.
            opened = sequential_vmap(opened)
        return opened(_refuse_gradients(closed_over))


def _whole_run(executor: Executor, model: Model, num_draws: int) -> Result:
    positions, log_densities = executor.find_starts()
    run = stages.start(executor, positions, log_densities, num_draws)
    can_start = jnp.isfinite(log_densities).all()
    if executor.settings.num_warmup:
        run = warmed(executor, run, lambda run: can_start & ~run.warmup.is_done)
    run, stored = drawn(executor, run, num_draws, executor.settings.thin, can_start)
    is_valid = (invalidity := validity(run, can_start)).severity == 0
    run = Inspector(executor, model).inspect(run)
    run = scouting.with_sightings(executor, run, scouting.scout(executor, run, None))
    run = replace(run, tuning=None, checks=(*run.checks, invalidity))
    result = Result.of(run, executor.settings, executor.layout, stored)

    # Nothing can be raised here, so make sure that an invalid run cannot pass for an answer.
    def spoil(leaf: Array) -> Array:
        return jnp.where(is_valid, leaf, jnp.nan) if leaf.dtype.kind == "f" else leaf

    draws, mean, std = jax.tree.map(spoil, (result.draws, result.mean, result.std))
    return replace(result, draws=draws, mean=mean, std=std)


def warmed(executor: Executor, run: Run, goes_on: Callable[[Run], AnyArray]) -> Run:
    """The run after as many stages of warm-up as `goes_on` asks for."""
    # The running moments are not needed yet, and would be copied at every stage.
    warming = jax.tree.map(jnp.asarray, replace(run, moments=None))  # type: ignore[arg-type]
    stage = partial(stages.advance, executor, most=np.iinfo(np.int32).max)
    return replace(lax.while_loop(goes_on, stage, warming), moments=run.moments)


def validity(run: Run, could_start: AnyArray = np.True_) -> Check:
    """A check that fails if a chain had no valid start, or has found an infinite density."""
    densities = run.states.log_density
    is_finite = np.True_ if densities is None else (densities < jnp.inf).all()
    return invalid_density(~(could_start & is_finite))


def drawn(
    executor: Executor, run: Run, num_draws: int, thin: AnyArray, is_valid: AnyArray = True
) -> tuple[Run, PyTree]:
    """The run after its only draws, and those that are stored. An invalid run takes none."""
    plan, blank = executor.plan, run.moments.segment
    num_chunks = 2 * -(-num_draws // (2 * LONGEST_SEGMENT))
    length = -(-num_draws // num_chunks)
    shapes = plan.carry_shapes(executor.settings.num_chains, length)
    take = partial(steps.take_steps, plan, executor.program, executor.during(run.kernel))

    def chunk(carry: tuple[Chains, Moments, Moments], first: AnyArray) -> Any:
        chains, total, early = carry
        count = jnp.clip(num_draws - first, 0, length)
        span = Span.of(count * is_valid, run.iteration + first * thin, thin)
        buffers = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes.stored)
        start = Carry(chains, plan.segment.pack(blank.afresh()), buffers)
        chains, segment, stored = take(span, executor.numbers, start)
        total = total.merge(Moments.of(plan.segment.unpack(segment), count))
        return (chains, total, select(first < num_chunks // 2 * length, total, early)), stored

    nothing = Moments.of(jax.tree.map(jnp.asarray, blank), jnp.int32(0))
    firsts = jnp.arange(num_chunks, dtype=np.int32) * length
    start = (plan.pack(run.states), nothing, nothing)
    (chains, total, early), stored = lax.scan(chunk, start, firsts)
    moments = RunningMoments(total.count, blank, total, early, early)
    iteration, states = run.iteration + num_draws * thin, plan.states(chains)
    run = replace(run, states=states, moments=moments, iteration=iteration, goal=total.count)
    if stored is None:
        return run, None
    joined = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:num_draws], stored)
    return run, jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), plan.stored.unpack(joined, 1))
