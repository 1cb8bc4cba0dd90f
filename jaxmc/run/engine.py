"""The compiled programs of one run, called with host arrays and spread over the machine."""

import math
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmc.core.cache import compile_soon, in_background, num_cores
from jaxmc.core.pytrees import PyTree, on_host
from jaxmc.noise import Noise
from jaxmc.run import loops
from jaxmc.run.analysis import Analysis
from jaxmc.run.inspector import Inspector
from jaxmc.state.moments import LONGEST_SEGMENT, Chunk, Segment, Tally
from jaxmc.state.run import Model, Run, Settings
from jaxmc.tuning.clock import Clock

# Below this many chains a group no longer fills the vector lanes; above, it outgrows the cache.
_SMALLEST_GROUP, _LARGEST_GROUP = 16, 512
_CHUNK_BYTES = {"cpu": 2**21, "other": 2**28}


def _count(value: Any) -> Any:
    return np.asarray(value, np.int32)


def _with_chains(tree: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*x.shape[:-1], count), x.dtype), tree)


def group_size(settings: Settings, mesh: Mesh | None) -> int:
    """XLA runs a loop of small arrays on one core, so each core gets a group of chains."""
    chains, cores = settings.num_chains, num_cores()
    if mesh is not None or jax.default_backend() != "cpu":
        return chains
    groups = max(min(cores, chains // _SMALLEST_GROUP), 1)
    groups *= math.ceil(chains / groups / _LARGEST_GROUP)
    return math.ceil(chains / groups / settings.team) * settings.team


class Engine:
    def __init__(
        self, model: Model, analysis: Analysis, settings: Settings, noise: Noise, mesh: Mesh | None
    ) -> None:
        self.model, self.analysis, self.settings, self.mesh = model, analysis, settings, mesh
        job, self.kernel, self.start = analysis.inputs(model, noise)
        self.job = job if mesh or jax.default_backend() == "cpu" else jax.device_put(job)
        self.spread_job = replace(self.job, mesh=mesh)
        self.lanes = np.arange(settings.num_chains, dtype=np.uint32)
        self.is_tuned = analysis.begun[1] is not None
        self.group = group_size(settings, mesh)
        budget = _CHUNK_BYTES.get(jax.default_backend(), _CHUNK_BYTES["other"])
        draws = budget // (analysis.layout.per_draw.bytes() * self.group)
        self.chunk = min(1 << max(int(draws).bit_length() - 1, 0), LONGEST_SEGMENT)
        self.inspector = Inspector(model, analysis, settings, self.job)

    def _compile(self, fn: Any, *args: Any, mesh: Mesh | None = None, **fixed: Any) -> Future[Any]:
        return compile_soon(
            fn, args, self.analysis.digest + self.analysis.start_digest, mesh, **fixed
        )

    def compile_ahead(self, is_new: bool, warms_up: bool) -> None:
        """Start compiling everything, in the order that it is needed."""
        _ = is_new and self._begin, warms_up and self.is_tuned and self._warm, self._draw
        if is_new:
            self.inspector.compile_ahead()

    @cached_property
    def _begin(self) -> Future[Any]:
        return self._compile(
            loops.begin,
            self.job,
            self.kernel,
            self.start,
            self.lanes,
            warms_up=self.settings.num_warmup > 0,
        )

    def begin(self) -> tuple[Any, ...]:
        return on_host(self._begin.result()(self.job, self.kernel, self.start, self.lanes))

    @cached_property
    def _warm(self) -> Future[Any]:
        zero = _count(0)
        args = (
            self.spread_job,
            *self.analysis.begun[:3],
            self.lanes,
            zero,
            Clock(zero, zero),
            zero,
        )
        return self._compile(loops.warm, *args, mesh=self.mesh)

    def ready(self, is_warming: bool) -> None:
        (self._warm if is_warming and self.is_tuned else self._draw).result()

    def warm(self, run: Run, count: int, length: int) -> Run:
        """Take `count` steps of a round of warm-up that is `length` long."""
        if self.is_tuned:
            clock = Clock(_count(run.watch.step), _count(length))
            args = (run.kernel, run.tuning, run.states, self.lanes, _count(run.iteration), clock)
            program = self._warm.result()
            work = in_background(
                "sample", lambda: on_host(program(self.spread_job, *args, _count(count)))
            )
            kernel, tuning, states = work.result()
            run = replace(run, kernel=kernel, tuning=tuning, states=states)
        else:
            # With nothing to tune, the chains are independent and the sampling program serves.
            # This tally is thrown away, so it may skip the short segments that a tally starts with.
            passing = replace(run, tally=replace(run.tally, count=np.asarray(LONGEST_SEGMENT)))
            run = replace(run, states=self.draw(passing, count, None, thin=1).states)
        watch = replace(run.watch, step=run.watch.step + np.int32(count))
        return replace(run, iteration=np.asarray(run.iteration + count), watch=watch)

    def _draw_args(
        self, run: tuple[Any, ...], iteration: Any, count: int, thin: int, is_fresh: bool
    ) -> Any:
        thinning = _count(thin) if self.settings.thin > 1 else None
        return (
            self.spread_job,
            *run,
            _count(iteration),
            _count(count),
            thinning,
            np.asarray(is_fresh),
        )

    @cached_property
    def _draw(self) -> Future[Any]:
        layout, (kernel, _, states, _) = self.analysis.layout, self.analysis.begun
        chains = _with_chains((states, Segment.empty(layout, 1), self.lanes), self.group)
        args = self._draw_args((kernel, *chains), 0, 0, 1, True)
        capacity = self.chunk if self.settings.stores_draws else 0
        return self._compile(
            loops.draw, *args, mesh=self.mesh, shapes=layout.per_draw, capacity=capacity
        )

    def draw(self, run: Run, count: int, window: PyTree, thin: int) -> Run:
        """Take `count` draws into `window`, each group of chains in a thread of its own."""
        program, num_chains = self._draw.result(), self.settings.num_chains
        chunk = self.chunk if self.settings.stores_draws else LONGEST_SEGMENT

        chunks = list(run.tally.chunks(count, chunk))

        def work(first: int) -> tuple[Any, Tally]:
            # A last group that is short is filled with copies, so that one program serves all.
            lanes = np.arange(first, first + self.group, dtype=np.uint32) % num_chains
            size = min(self.group, num_chains - first)
            chains = (run.states, run.tally)
            states, tally = _map_chain_leaves(lambda x: x.take(lanes, -1), chains)

            def launch(states: Any, segment: Segment, chunk: Chunk) -> Any:
                iteration = run.iteration + chunk.offset * thin
                chains = (run.kernel, states, segment, lanes)
                return program(
                    *self._draw_args(chains, iteration, chunk.length, thin, chunk.is_fresh)
                )

            pending = launch(states, tally.segment, chunks[0])
            for current, following in zip(chunks, [*chunks[1:], None], strict=True):
                states, segment, stored = pending
                # The next chunk is queued before this one is read, so the device never idles.
                pending = following and launch(states, segment, following)
                draws = slice(current.offset, current.offset + current.length)
                for out, new in zip(*map(jax.tree.leaves, (window, stored)), strict=False):
                    out[first : first + size, draws] = np.asarray(new)[:size, : current.length]
                tally = tally.advance(segment, current.length)
            return on_host((states, tally))

        futures = [in_background("sample", work, i) for i in range(0, num_chains, self.group)]
        parts = [future.result() for future in futures]
        states, tally = _map_chain_leaves(lambda *x: _join(x)[..., :num_chains], *parts)
        return replace(
            run, states=states, tally=tally, iteration=np.asarray(run.iteration + count * thin)
        )

    def log_densities(self, positions: PyTree) -> np.ndarray:
        program = self._compile(loops.log_densities, self.job, positions).result()
        return np.asarray(program(self.job, positions))


def _map_chain_leaves(fn: Any, *trees: PyTree) -> PyTree:
    """Map over the leaves that have a chain axis; counts, which have none, come from the first."""
    return jax.tree.map(lambda *leaves: fn(*leaves) if leaves[0].ndim else leaves[0], *trees)


def _join(parts: tuple[Any, ...]) -> Any:
    return (jax.numpy if isinstance(parts[0], jax.Array) else np).concatenate(parts, -1)
