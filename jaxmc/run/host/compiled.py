"""Compile a run's pure functions once, and call them on every core or device."""

import contextlib
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxmc.core.cache import compile_soon, in_background, num_cores, remembered, signature
from jaxmc.core.in_numpy import prepare_soon
from jaxmc.core.jaxprs import is_opaque
from jaxmc.core.pytrees import AnyArray, PyTree, backend, on_host, shapes_of
from jaxmc.kernels.base import ChainState, Info, Kernel
from jaxmc.run import program as programs
from jaxmc.run.config import Model
from jaxmc.run.executor import Begun, Executor, T
from jaxmc.run.setup import Setup
from jaxmc.state.moments import LONGEST_SEGMENT, Chunk, RunningMoments, Segment
from jaxmc.state.run import Run, Settings
from jaxmc.storage.buffers import joined_draws

# Above this many chains a thread outgrows the cache.
_MOST_PER_THREAD = 512
_BUFFER_BYTES = {"cpu": 2**21, "other": 2**28}
# Starts that cannot be evaluated are scattered again, this many times closer.
_RETREAT = 8
# About how many places are tried for each start.
_START_ATTEMPTS = 3
# NumPy needs no compiling, and unoptimised code half as much, but they run 5 to 20 times as slowly.
# Up to this many numbers in a call of `sample`, that is a gain.
_BRIEF_WORK = 3e7
# Transposing reads a cache line from each row of a buffer. This many lines stay in the cache.
_ROWS_IN_CACHE = 256


class HostExecutor(Executor):
    """Takes and returns NumPy arrays. One that `records` keeps a trace of warm-up."""

    # Below this many chains a thread no longer fills the vector lanes.
    least_per_thread = 16

    def __init__(
        self, model: Model, setup: Setup, settings: Settings, records: bool = False
    ) -> None:
        super().__init__(model, setup, settings)
        self.records = records
        self.mesh, self._is_on_cpu = setup.program.mesh, backend() == "cpu"
        self._key = (signature((*self._inputs, self.chains)), self.mesh, settings.num_warmup > 0)
        self._spare_buffers: list[PyTree] = []

    @cached_property
    def width(self) -> int:
        """XLA runs a loop of small arrays on one core, so each core gets some of the chains."""
        chains, group = self.settings.num_chains, self.settings.group_size
        if self.mesh is not None or not self._is_on_cpu:
            return chains
        shares = max(min(num_cores(), chains // self.least_per_thread), 1)
        shares *= math.ceil(chains / shares / _MOST_PER_THREAD)
        return math.ceil(chains / shares / group) * group

    @cached_property
    def _drawing(self) -> programs.Program:
        """Its data goes to the devices once, not with every launch."""
        if self.mesh is not None:
            return jax.device_put(self.program, NamedSharding(self.mesh, PartitionSpec()))
        return self.program if self._is_on_cpu else jax.device_put(self.program)

    def remember(self, name: str, make: Callable[[], T]) -> T:
        return remembered((name, type(self).__name__, self._key, self.width), make)

    def compile(
        self,
        name: Any,
        jit: Callable[[], Any],
        *args: PyTree,
        repeats: float,
        must_compile: bool = False,
    ) -> Future[Any]:
        """`repeats` is about how many times the program evaluates the model in one call."""
        is_brief = self.work * repeats < _BRIEF_WORK
        prepare: Any = partial(compile_soon, is_brief=is_brief, num_chains=self.width)
        if self._suits_numpy(repeats) and not must_compile:
            prepare = prepare_soon
        return remembered((name, must_compile, signature(args)), lambda: prepare(jit(), *args))

    def _suits_numpy(self, repeats: float) -> bool:
        # A loop of unknown length, such as a solver's, may run far too many operations for it.
        traces = self.program.traces
        has_loop = self.remember("opaque", lambda: any(is_opaque(each.jaxpr) for each in traces))
        return self._is_on_cpu and self.work * repeats < _BRIEF_WORK and not has_loop

    @property
    def begins_in_numpy(self) -> bool:
        return self._suits_numpy(_START_ATTEMPTS * self.chains.size)

    def _jit(self, fn: Callable[..., Any], **options: Any) -> Any:
        if self.mesh is not None:
            # Every process needs the whole of every output, to make the same decisions.
            options |= dict.fromkeys(
                ("in_shardings", "out_shardings"), NamedSharding(self.mesh, PartitionSpec())
            )
        return jax.jit(fn, **options)

    def begin_program(self, must_compile: bool = False) -> Future[Any]:
        name, args = ("begin", self._key), (*self._inputs, self.chains, self.reach)
        options: Any = {"repeats": _START_ATTEMPTS * self.chains.size, "must_compile": must_compile}
        return self.compile(name, lambda: self._begin, *args, **options)

    @cached_property
    def _warm_program(self) -> Future[Any]:
        args = (self.program, *self.begun[:3], self.chains, as_counters(0, 0, 0, 0), self._recorded)
        return self.compile(
            "warm", lambda: self._jit(partial(programs.warm)), *args, repeats=math.inf
        )

    @property
    def _recorded(self) -> PyTree:
        stats = self.layout.per_draw.tree[1] if self.records else None
        return jax.tree.map(lambda x: np.zeros(self.chains.size, x.dtype), stats)

    @property
    def _last(self) -> Info | None:
        """Room for the last step's report in a call of the draw program, if it is wanted."""
        return None

    @property
    def _padding(self) -> int:
        # Rows that are a power of two apart evict each other, which slows transposing threefold.
        return 16 if self._is_on_cpu and self.mesh is None else 0

    @cached_property
    def _capacity(self) -> int:
        budget = _BUFFER_BYTES["cpu" if self._is_on_cpu else "other"]
        draws = budget // (self.layout.per_draw.bytes() * self.width)
        fitting = min(1 << max(int(draws).bit_length() - 1, 0), LONGEST_SEGMENT)
        return fitting if self.settings.stores_draws else LONGEST_SEGMENT

    @cached_property
    def _draw_program(self) -> Future[Any]:
        def share(leaf: AnyArray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*leaf.shape[:-1], self.width), leaf.dtype)

        chains = jax.tree.map(share, (self.begun[2], Segment.empty(self.layout, 1), self.chains))
        buffers = self._buffers(self._capacity, self._padding)
        args = (self._drawing, self.begun[0], *chains, as_counters(0, 0, 0, 0), buffers, self._last)
        jit = partial(self._jit, self._draw, donate_argnums=6)
        return self.compile(
            ("draw", self.settings.thin > 1, self.layout.stats), jit, *args, repeats=math.inf
        )

    @property
    def _has_warm_program(self) -> bool:
        return self.is_tuned or self.records

    def compile_ahead(self, is_warming: bool) -> None:
        _ = self._draw_program, is_warming and self._has_warm_program and self._warm_program

    def adopt(self, kernel: Kernel) -> None:
        """Go on with a kernel whose arrays may have other shapes than it began with."""
        if signature(kernel) != signature(self.begun[0]):
            self.begun = (shapes_of(kernel), *self.begun[1:])
            for name in ("_warm_program", "_draw_program"):
                vars(self).pop(name, None)

    def wait_for_program(self, is_warming: bool) -> None:
        (
            self._warm_program if is_warming and self._has_warm_program else self._draw_program
        ).result()

    def begin(self, must_compile: bool = False) -> Begun:
        chains = np.arange(self.chains.size, dtype=np.uint32)
        begin = partial(self.begin_program(must_compile).result(), *self._inputs, chains)
        # A runtime check in the model, such as an ODE solver's, may fail far from the given start.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return on_host(begin(self.reach))
        return on_host(begin(self.reach / _RETREAT))

    def warm(self, run: Run, count: AnyArray, length: AnyArray) -> Run:
        if not self.records:
            return self._warm(run, count, length)[0]
        moved, steps = run, [run.trace] if run.trace else []
        for index in range(count):
            clock = replace(run.warmup, step=run.warmup.step + index)
            moved = replace(moved, iteration=run.iteration + index, warmup=clock)
            moved, stats = self._warm(moved, np.int32(1), length)
            args = (self._inputs[0], moved.states.position)
            keep = self.compile("kept", lambda: jax.jit(partial(programs.kept)), *args, repeats=0)
            kept = keep.result()(*args)
            steps.append(jax.tree.map(lambda x: np.moveaxis(x, -1, 0)[:, None], (kept, stats)))
        trace = joined_draws(*steps) if steps else None
        return replace(moved, iteration=run.iteration, warmup=run.warmup, trace=trace)

    def _warm(self, run: Run, count: AnyArray, length: AnyArray) -> tuple[Run, PyTree]:
        """The run after some steps, and the stats of the last if they are recorded."""
        if not self._has_warm_program:
            # With nothing to tune, the chains are independent and the sampling program serves.
            # These moments are thrown away, so they may skip the short first segments.
            passing = replace(run, moments=replace(run.moments, count=np.asarray(LONGEST_SEGMENT)))
            return replace(run, states=self.draw(passing, int(count), None, thin=1).states), None
        program, chains = self._warm_program.result(), np.arange(self.chains.size, dtype=np.uint32)
        counters = as_counters(count, run.iteration, run.warmup.step, length)
        args = (self._drawing, run.kernel, run.tuning, run.states, chains, counters, self._recorded)
        # In a worker, so that Ctrl-C reaches this thread at once.
        warmed = in_background("sample", lambda: on_host(program(*args)))
        kernel, tuning, states, stats = warmed.result()
        return replace(run, kernel=kernel, tuning=tuning, states=states), stats

    def draw(self, run: Run, count: int, window: PyTree, thin: int) -> Run:
        """Take `count` draws into `window`, each share of the chains in a thread of its own."""
        program, num_chains = self._draw_program.result(), self.settings.num_chains
        chunks = list(run.moments.chunks(count, self._capacity))

        def work(first: int) -> tuple[ChainState, RunningMoments]:
            chains, size = self._share(first), min(self.width, num_chains - first)
            states, moments = _by_chain(lambda x: x.take(chains, -1), (run.states, run.moments))

            def launch(states: ChainState, segment: Segment, chunk: Chunk) -> Any:
                iteration = run.iteration + chunk.offset * thin
                counters = as_counters(chunk.length, iteration, thin, chunk.is_fresh)
                args = (run.kernel, states, segment, chains, counters, self._take_buffers())
                return program(self._drawing, *args, self._last)

            pending = launch(states, moments.segment, chunks[0])
            for current, following in zip(chunks, [*chunks[1:], None], strict=True):
                states, segment, stored, _ = pending
                # The next chunk is queued before this one is read, so the device never idles.
                pending = following and launch(states, segment, following)
                draws = slice(current.offset, current.offset + current.length)
                for out, buffer in zip(*map(jax.tree.leaves, (window, stored)), strict=False):
                    _copy_draws(buffer, out[first : first + size, draws])
                moments = moments.advance(segment, current.length)
                self._spare_buffers.append(stored)
            return on_host((states, moments))

        futures = [in_background("sample", work, i) for i in range(0, num_chains, self.width)]
        parts = [future.result() for future in futures]
        states, moments = _by_chain(lambda *x: _join(x)[..., :num_chains], *parts)
        iteration = np.asarray(run.iteration + count * thin)
        return replace(run, states=states, moments=moments, iteration=iteration)

    def _share(self, first: int) -> np.ndarray:
        # A last share that is short is filled with copies, so that one program serves all.
        return np.arange(first, first + self.width, dtype=np.uint32) % self.settings.num_chains

    def _take_buffers(self) -> PyTree:
        """Buffers are handed back to the program, since fresh memory is slow to touch."""
        try:
            return self._spare_buffers.pop()
        except IndexError:
            return jax.tree.map(
                lambda x: np.empty(x.shape, x.dtype), self._buffers(self._capacity, self._padding)
            )


def _copy_draws(buffer: jax.Array, out: np.ndarray) -> None:
    """Fill `out`, which is led by (chain, draw), from the start of a buffer."""
    if backend() != "cpu" and buffer.is_fully_addressable:
        # Only what was filled crosses the bus. Powers of two keep the slicing programs few.
        buffer = buffer[: 1 << (out.shape[1] - 1).bit_length()]
    source = np.moveaxis(np.asarray(buffer)[: out.shape[1], ..., : len(out)], -1, 0)
    step = max(_ROWS_IN_CACHE // max(math.prod(out.shape[2:]), 1), 1)
    for start in range(0, out.shape[1], step):
        out[:, start : start + step] = source[:, start : start + step]


def as_counters(*values: AnyArray) -> list[Any]:
    return [np.asarray(value, np.int32) for value in values]


def _by_chain(fn: Callable[..., AnyArray], *trees: PyTree) -> PyTree:
    """Map over the leaves that have a chain axis; counts, which have none, come from the first."""
    return jax.tree.map(lambda *leaves: fn(*leaves) if leaves[0].ndim else leaves[0], *trees)


def _join(parts: tuple[AnyArray, ...]) -> AnyArray:
    return (jnp if isinstance(parts[0], jax.Array) else np).concatenate(parts, -1)
