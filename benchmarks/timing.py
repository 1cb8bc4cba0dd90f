"""The one way in which anything here is timed."""

import os
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax

MOST_CALLS = 3
ENOUGH_SECONDS = 1.5
NUM_TURNS = 21

NUM_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Timed(NamedTuple):
    value: Any
    seconds: float
    compile_seconds: float = 0.0


def time_once(run: Callable[[], Any]) -> Timed:
    start = time.perf_counter()
    value = jax.block_until_ready(run())
    return Timed(value, time.perf_counter() - start)


def time_warm(run: Callable[[], Any], compile_seconds: float = 0.0) -> Timed:
    """The best of a few calls to something already compiled; a long call is made only once."""
    durations: list[float] = []
    while len(durations) < MOST_CALLS and sum(durations) < ENOUGH_SECONDS:
        value = None  # Frees the previous result, which may be large, before the next is made.
        value, seconds, _ = time_once(run)
        durations.append(seconds)
    return Timed(value, min(durations), compile_seconds)


def time_second_call(run: Callable[[], Any]) -> Timed:
    """Time later calls; whatever the first took beyond them counts as compiling."""
    first_seconds = time_once(run).seconds
    timed = time_warm(run)
    return timed._replace(compile_seconds=max(first_seconds - timed.seconds, 0.0))


def compile_ahead(function: Callable, *arguments: Any) -> Timed:
    """Compile without running, which saves a slow peer from being run twice."""
    return time_once(lambda: jax.jit(function).lower(*arguments).compile())


def time_jitted(function: Callable, *arguments: Any) -> Timed:
    compiled, compile_seconds, _ = compile_ahead(function, *arguments)
    return time_warm(lambda: compiled(*arguments), compile_seconds)


def time_in_turns(functions: Iterable[Callable], *arguments: Any) -> list[Timed]:
    """The median call of each, taken in turns, for calls so short that drift would decide."""
    compiled = [compile_ahead(function, *arguments) for function in functions]
    turns = [[time_once(partial(c.value, *arguments)) for c in compiled] for _ in range(NUM_TURNS)]
    return [
        Timed(calls[0].value, statistics.median(call.seconds for call in calls), built.seconds)
        for built, calls in zip(compiled, zip(*turns, strict=True), strict=True)
    ]


def across_cores(run: Callable[[Any], Any], items: Iterable) -> list:
    """Map over host threads. JAX releases the interpreter lock, so they run in parallel."""
    with ThreadPoolExecutor(NUM_CORES) as pool:
        return list(pool.map(lambda item: jax.block_until_ready(run(item)), items))
