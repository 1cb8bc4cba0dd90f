"""The pure programs of a run. They name no kernel, and work under any transformation."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.chain_map import map_chains
from jaxmc.core.pytrees import PyTree, rows, select, take
from jaxmc.kernels.base import Check, Info, Kernel
from jaxmc.model.starts import Start
from jaxmc.state.moments import Segment, Shapes, stored_stats
from jaxmc.state.run import Job
from jaxmc.tuning.clock import Clock


def begin(
    job: Job, kernel: Kernel, start: Start, lanes: Array, *, warms_up: bool = True
) -> tuple[Kernel, Any, Any, Array]:
    """The prepared kernel, its tuner's memory, and the chains' states and log densities."""
    kernel, tuning = kernel.prepare(job.target, start.example(job.target), lanes.size)
    first = kernel.warming(Clock(jnp.int32(0), jnp.int32(1))) if warms_up else kernel

    def one(lane: Array) -> tuple[Any, Array]:
        noise = job.noise.fork("start").on_lane(lane)
        position, log_density = start.find(noise, job.target, job.discrete)
        known = None if job.target.function is None else log_density
        return first.enter(job.target, position, None, known), log_density

    states, log_densities = map_chains(one, lanes)
    return kernel, tuning, states, log_densities


def check(job: Job, kernel: Kernel, positions: PyTree, lanes: Array) -> tuple[Check, ...]:
    """Each check on the user's code, as the chain that fails it worst sees it."""

    def one(lane: Array, position: PyTree) -> list[Check]:
        noise = job.noise.fork("check").on_lane(lane)
        parts = enumerate(kernel.parts(job.target, position))
        checks = [part.kernel.check(noise.fork(i), part.target, part.position) for i, part in parts]
        return [check for check in checks if check is not None]

    return tuple(
        take(check, check.severity.argmax()) for check in map_chains(one, lanes, positions)
    )


def log_densities(job: Job, positions: PyTree) -> Array:
    return map_chains(job.target, positions)


def step(job: Job, kernel: Kernel, states: Any, lanes: Array, iteration: Array) -> tuple[Any, Info]:
    noise = job.noise.fork("step").at(iteration)
    return job.map(lambda lane, x: kernel.move(noise.on_lane(lane), job.target, x), lanes, states)


def warm(
    job: Job,
    kernel: Kernel,
    tuning: Any,
    states: Any,
    lanes: Array,
    iteration: Array,
    clock: Clock,
    count: Array,
) -> tuple[Kernel, Any, Any]:
    """Take `count` steps, tuning after each."""

    def once(index: Array, carry: tuple[Kernel, Any, Any]) -> tuple[Kernel, Any, Any]:
        kernel, tuning, states = carry
        now = replace(clock, step=clock.step + index)
        states, info = step(job, kernel.warming(now), states, lanes, iteration + index)
        if tuning is not None:
            kernel, tuning = kernel.tune(tuning, info.feedback, now)
        return kernel, tuning, states

    return lax.fori_loop(jnp.zeros_like(count), count, once, (kernel, tuning, states))


def draw(
    job: Job,
    kernel: Kernel,
    states: Any,
    segment: Segment,
    lanes: Array,
    iteration: Array,
    count: Array,
    thin: Array | None,
    is_fresh: Array | bool,
    *,
    shapes: Shapes,
    capacity: int,
) -> tuple[Any, Segment, PyTree]:
    """Take `count` draws, of `thin` steps each, with the frozen kernel.

    `count` is traced so that one compilation serves chunks of any length up to `capacity`. The
    draws and stats, whose `shapes` are given, come back led by (chain, draw). A capacity of zero
    stores none.
    """

    def tallied(states: Any) -> tuple[PyTree, Array]:
        kept = states.position if job.keep.value is None else job.map(job.kept, states.position)
        return kept, rows((kept, states.log_density))

    def once(states: Any, iteration: Array) -> tuple[Any, dict[str, Any], Array]:
        states, info = step(job, kernel, states, lanes, iteration)
        return states, stored_stats(info.stats, 1), rows((info.stats, jnp.zeros((0, lanes.size))))

    def advance(states: Any, index: Array) -> tuple[Any, dict[str, Any], Array]:
        if thin is None:
            return once(states, iteration + index)

        def further(offset: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            states, stats, numbers = once(carry[0], iteration + index * thin + offset)
            return states, stats, carry[2] + numbers / thin

        blank = jax.tree.map(lambda x: jnp.zeros(lanes.size, x.dtype), shapes.tree[1])
        start = (states, blank, jnp.zeros_like(segment.stats))
        return lax.fori_loop(jnp.zeros_like(thin), thin, further, start)

    def record(index: Array, carry: tuple[Any, Segment, PyTree]) -> tuple[Any, Segment, PyTree]:
        states, segment, stored = carry
        states, stats, stat_numbers = advance(states, index)
        kept, numbers = tallied(states)
        if capacity:
            put = partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
            stored = jax.tree.map(put, stored, (kept, stats))
        return states, segment.add(numbers, stat_numbers), stored

    origin = jnp.nan_to_num(tallied(states)[1], posinf=0, neginf=0)
    fresh = replace(jax.tree.map(jnp.zeros_like, segment), origin=origin)
    empty = jax.tree.map(
        lambda x: jnp.zeros((capacity, *x.shape, lanes.size), x.dtype), shapes.tree
    )
    start = (states, select(is_fresh, fresh, segment), empty)
    states, segment, stored = lax.fori_loop(jnp.zeros_like(count), count, record, start)
    return states, segment, jax.tree.map(lambda buffer: jnp.moveaxis(buffer, -1, 0), stored)
