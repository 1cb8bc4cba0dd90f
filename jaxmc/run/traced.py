"""A whole run as one pure function, for use under `jit` and `vmap`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxmc.core.jaxprs import open_closure, refusing_derivative
from jaxmc.core.pytrees import PyTree, select
from jaxmc.kernels.base import Kernel
from jaxmc.model.starts import Start
from jaxmc.run import loops, warmup
from jaxmc.run.analysis import Analysis
from jaxmc.run.result import Result
from jaxmc.state.moments import LONGEST_SEGMENT, Moments, Segment, Tally
from jaxmc.state.run import Job, Run, Settings, Watch
from jaxmc.tuning.clock import Clock

_refuse_gradients = refusing_derivative(
    "The draws of jaxmc.sample cannot be differentiated: accepting and rejecting is not smooth, "
    "so the gradient would be wrong. Use jaxmc.expectation for the derivative of a posterior "
    "mean, or jax.lax.stop_gradient on sample's inputs to treat the draws as constants."
)


def sample_traced(
    inputs: tuple[Job, Kernel, Start],
    analysis: Analysis,
    settings: Settings,
    num_draws: int,
) -> Result:
    opened, closed_over = open_closure(lambda: _sample(*inputs, analysis, settings, num_draws))
    if jax.default_backend() == "cpu":
        # One data set's chains already fill the vector lanes. Taken in turn, each stays in cache
        # and none waits for another's longer warm-up or trajectories.
        opened = sequential_vmap(opened)
    return opened(_refuse_gradients(closed_over))


def _sample(
    job: Job, kernel: Kernel, start: Start, analysis: Analysis, settings: Settings, num_draws: int
) -> Result:
    lanes = jnp.arange(settings.num_chains, dtype=jnp.uint32)
    prepared, tuning, states, log_densities = loops.begin(
        job, kernel, start, lanes, warms_up=settings.num_warmup > 0
    )
    checks = loops.check(job, kernel, states.position, lanes)
    is_valid = jnp.isfinite(log_densities).all()
    kernel, states, iteration, watch = _warm_up(
        job, prepared, tuning, states, lanes, settings, is_valid
    )
    states, tally, stored = _draw(
        job, kernel, states, lanes, iteration, analysis, settings, num_draws, is_valid
    )
    if states.log_density is not None:
        is_valid = is_valid & (states.log_density < jnp.inf).all()
    run = Run(
        noise=job.noise,
        kernel=kernel,
        tuning=None,
        states=states,
        iteration=iteration + num_draws * settings.thin,
        watch=watch,
        tally=tally,
        goal=tally.count,
        rounding=jnp.where(is_valid, 0.0, jnp.nan),
        checks=checks,
        identity={},
    )
    result = Result.of(run, settings, analysis.layout, stored)
    # Nothing can be raised here, so make sure that an invalid run cannot pass for an answer.
    spoil = lambda x: jnp.where(is_valid, x, jnp.nan) if x.dtype.kind == "f" else x  # noqa: E731
    draws, mean, std = jax.tree.map(spoil, (result.draws, result.mean, result.std))
    return replace(result, draws=draws, mean=mean, std=std)


def _warm_up(
    job: Job,
    kernel: Kernel,
    tuning: Any,
    states: Any,
    lanes: Array,
    settings: Settings,
    is_valid: Array,
) -> tuple[Kernel, Any, Array, Watch]:
    watch, iteration = warmup.first_watch(settings, states), jnp.int32(0)
    if settings.num_warmup == 0:
        return kernel, states, iteration, watch
    restarts_strays = tuning is not None or settings.team > 1

    def next_stage(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        stage, iteration, watch, kernel, tuning, states = carry
        stop = warmup.stage_ends(settings, watch)[stage]
        clock = Clock(watch.step, warmup.round_length(settings, watch))
        count = stop - watch.step
        kernel, tuning, states = loops.warm(
            job, kernel, tuning, states, lanes, iteration, clock, count
        )
        watch, states = warmup.end_stage(
            stage, settings, replace(watch, step=stop), states, restarts_strays
        )
        return (stage + 1) % warmup.NUM_STAGES, iteration + count, watch, kernel, tuning, states

    start = (jnp.int32(0), iteration, watch, kernel, tuning, states)
    _, iteration, watch, kernel, _, states = lax.while_loop(
        lambda carry: is_valid & ~carry[2].is_done, next_stage, start
    )
    return kernel, states, iteration, watch


def _draw(
    job: Job,
    kernel: Kernel,
    states: Any,
    lanes: Array,
    iteration: Array,
    analysis: Analysis,
    settings: Settings,
    num_draws: int,
    is_valid: Array,
) -> tuple[Any, Tally, PyTree]:
    layout = analysis.layout
    num_chunks = 2 * -(-num_draws // (2 * LONGEST_SEGMENT))
    length = -(-num_draws // num_chunks)
    thin = jnp.int32(settings.thin) if settings.thin > 1 else None
    blank = Segment.empty(layout, settings.num_chains)
    capacity = length if settings.stores_draws else 0
    draw = partial(loops.draw, job, kernel, shapes=layout.per_draw, capacity=capacity)

    def chunk(carry: tuple[Any, Moments, Moments], first: Array) -> tuple[Any, PyTree]:
        states, total, early = carry
        count, start = jnp.clip(num_draws - first, 0, length), iteration + first * settings.thin
        states, segment, stored = draw(states, blank, lanes, start, count * is_valid, thin, True)
        total = total.merge(Moments.of(segment, count))
        is_early = first < num_chunks // 2 * length
        return (states, total, select(is_early, total, early)), stored

    nothing = Moments.of(jax.tree.map(jnp.asarray, blank), jnp.int32(0))
    firsts = jnp.arange(num_chunks, dtype=jnp.int32) * length
    (states, total, early), stored = lax.scan(chunk, (states, nothing, nothing), firsts)

    def join(chunks: Array) -> Array:
        shape = (settings.num_chains, num_chunks * length, *chunks.shape[3:])
        return jnp.moveaxis(chunks, 0, 1).reshape(shape)[:, :num_draws]

    tally = Tally(total.count, blank, total, early, early)
    return states, tally, jax.tree.map(join, stored) if settings.stores_draws else None
