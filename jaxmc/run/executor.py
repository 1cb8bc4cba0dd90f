"""Call a run's pure functions: inline under a transformation, or compiled and spread out."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxmc.checks import probes
from jaxmc.core import jaxprs
from jaxmc.core.cache import compile_soon, in_background, num_cores, remembered, signature
from jaxmc.core.chain_map import CHAIN_AXIS, map_chains, one_chain
from jaxmc.core.pytrees import AnyArray, PyTree, on_host, precision, select, shapes_of, take
from jaxmc.kernels.base import ChainState, Kernel
from jaxmc.model.constraints import Circular
from jaxmc.model.data import cast
from jaxmc.model.findings import Check
from jaxmc.run import program as programs
from jaxmc.run.config import Model
from jaxmc.run.program import Setup
from jaxmc.state.layout import Layout, Shapes
from jaxmc.state.moments import LONGEST_SEGMENT, Chunk, Moments, RunningMoments, Segment
from jaxmc.state.run import Run, Settings
from jaxmc.storage.buffers import require_memory
from jaxmc.tuning.tuner import Memory

# Below this many chains a thread no longer fills the vector lanes; above, it outgrows the cache.
_LEAST_PER_THREAD, _MOST_PER_THREAD = 16, 512
_BUFFER_BYTES = {"cpu": 2**21, "other": 2**28}
# A state is held by the host and by a program's input, output and proposal.
_STATE_COPIES = 4
# For each number of each chain: a segment's three sums, and two float64 moments for three periods.
_MOMENT_BYTES = 3 * 4 + 6 * 8
_CHECKED_CHAINS = 128
# Indices that come from the data are the same for every chain. Those of discrete variables vary.
_INDEXED_CHAINS = {False: 2, True: 32}
# Unoptimised code is about 20 times as slow. A program that computes fewer numbers than this in a
# call of `sample` loses milliseconds by it, and compiles in half the time.
_BRIEF_WORK = 5e5


class Executor:
    """Runs everything inline, as part of the caller's trace."""

    def __init__(self, model: Model, setup: Setup, settings: Settings) -> None:
        self.model, self.setup, self.settings, self.program = model, setup, settings, setup.program
        self.is_tuned = setup.kernel.tuner(self.program.target, setup.position).update is not None
        self.chains = jax.ShapeDtypeStruct((settings.num_chains,), np.uint32)

    @cached_property
    def _begin(self) -> Callable[..., Any]:
        return partial(programs.begin, warms_up=self.settings.num_warmup > 0)

    @cached_property
    def begun(self) -> tuple[Kernel, Memory, ChainState, AnyArray]:
        """The shapes of what `begin` returns."""
        return shapes_of(jax.eval_shape(self._begin, *self._inputs, self.chains))

    def require_memory(self) -> None:
        """Refuse chains whose states alone cannot fit."""
        chains, states = self.settings.num_chains, Shapes.of(self.begun[1:3])
        moments = _MOMENT_BYTES * Shapes.of(self.setup.position).size * chains
        mend = "Use fewer chains, and more draws of each."
        require_memory(_STATE_COPIES * states.bytes() + moments, f"{chains:,} chains", mend)

    @property
    def _inputs(self) -> tuple[PyTree, ...]:
        return replace(self.program, mesh=None), self.setup.kernel, self.setup.start

    @property
    def width(self) -> int:
        """How many chains one program moves."""
        return self.settings.num_chains

    @cached_property
    def layout(self) -> Layout:
        program, (kernel, _, states, _) = self.program, self.begun
        counters = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.uint32)
        options = {"axis_env": [(CHAIN_AXIS, self.width)], "return_shape": True}
        _, (_, info) = jaxprs.trace(
            programs.move, program, kernel, *counters, one_chain(states), **options
        )
        kept = program.keep.shapes if program.keep else self.setup.position
        constraints = program.target.constraints_of(self.setup.position)
        sources = program.keep.forwarded() if program.keep else range(len(constraints))
        circles = tuple(
            (index, circle.low, circle.high)
            for index, source in enumerate(sources)
            if source < len(constraints) and isinstance(circle := constraints[source], Circular)
        )
        return Layout(
            Shapes.of(kept), Shapes.of(info.stats), states.log_density is not None, circles
        )

    @cached_property
    def double(self) -> Setup | None:
        """The model in float64, or None if it fixes float32 somewhere or calls back in it."""
        if self.settings.dtype == "float64":
            return self.setup
        with precision(True):
            try:
                setup = programs.set_up(self.model, self.program.noise, self.settings.num_chains)
            except (TypeError, ValueError):
                return None
        # A callback's thread has 64-bit types turned off.
        return None if any(jaxprs.calls_back(x.jaxpr, 8) for x in setup.program.traces) else setup

    def call(self, fn: Callable[..., Any], *args: PyTree) -> Any:
        """One of the functions that only inspect a run."""
        return fn(*args)

    def call_each(self, fn: Callable[..., Any], setup: Setup, cases: list[Any]) -> list[Any]:
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *cases)
        outputs = lax.map(lambda case: fn(setup.program, *case), stacked)
        return [take(outputs, index) for index in range(len(cases))]

    def when(self, condition: AnyArray, fn: Callable[[Run], Run], run: Run) -> Run:
        return lax.cond(condition, fn, lambda run: run, run)

    def begin(self) -> tuple[Kernel, Memory, ChainState, AnyArray]:
        return self._begin(*self._inputs, jnp.arange(self.chains.size, dtype=np.uint32))

    def warm(self, run: Run, count: AnyArray, length: AnyArray) -> Run:
        """The kernel, memory and states after `count` steps of a round that is `length` long."""
        counters = jnp.array([count, run.iteration, run.warmup.step, length], np.int32)
        chains = jnp.arange(self.chains.size, dtype=np.uint32)
        kernel, tuning, states = programs.warm(
            self.program, run.kernel, run.tuning, run.states, chains, counters
        )
        return replace(run, kernel=kernel, tuning=tuning, states=states)

    def draw_all(self, run: Run, num_draws: int, is_valid: AnyArray) -> tuple[Run, PyTree]:
        """The run after its only draws, and those that are stored. An invalid run takes none."""
        settings, blank = self.settings, run.moments.segment
        num_chunks = 2 * -(-num_draws // (2 * LONGEST_SEGMENT))
        length, chains = -(-num_draws // num_chunks), jnp.arange(self.chains.size, dtype=np.uint32)

        def chunk(carry: tuple[ChainState, Moments, Moments], first: AnyArray) -> Any:
            states, total, early = carry
            count, start = (
                jnp.clip(num_draws - first, 0, length),
                run.iteration + first * settings.thin,
            )
            counters = jnp.array([count * is_valid, start, settings.thin, 1], np.int32)
            buffers = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._buffers(length))
            states, segment, stored = self._draw(
                self.program, run.kernel, states, blank, chains, counters, buffers
            )
            total = total.merge(Moments.of(segment, count))
            return (states, total, select(first < num_chunks // 2 * length, total, early)), stored

        nothing = Moments.of(jax.tree.map(jnp.asarray, blank), jnp.int32(0))
        firsts = jnp.arange(num_chunks, dtype=np.int32) * length
        (states, total, early), stored = lax.scan(chunk, (run.states, nothing, nothing), firsts)
        joined = jax.tree.map(lambda x: x.reshape(num_chunks * length, *x.shape[2:]), stored)
        moments = RunningMoments(total.count, blank, total, early, early)
        iteration = run.iteration + num_draws * settings.thin
        run = replace(run, states=states, moments=moments, iteration=iteration, goal=total.count)
        return run, jax.tree.map(lambda x: jnp.moveaxis(x[:num_draws], -1, 0), joined)

    @property
    def _draw(self) -> Callable[..., Any]:
        return partial(programs.draw, layout=self.layout, is_thinned=self.settings.thin > 1)

    def _buffers(self, length: int) -> PyTree:
        def buffer(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((length, *leaf.shape, self.width), leaf.dtype)

        return (
            jax.tree.map(buffer, self.layout.per_draw.tree) if self.settings.stores_draws else None
        )

    def check_kernel(self, positions: PyTree, num_draws: AnyArray) -> list[Check]:
        """In float64 if it can be, since a check subtracts large log densities."""
        if not self.setup.spec.checks:
            return []
        setup, count = self.double or self.setup, _CHECKED_CHAINS
        positions = positions if setup.spec.group_size > 1 else take(positions, np.s_[..., :count])
        with precision(self.double is not None):
            args = (setup.program, setup.kernel, cast(positions), num_draws.astype(np.int32))
            return self._narrowed(self.call(programs.check_kernel, *args))

    def check_indices(self, positions: PyTree) -> list[Check]:
        if not self._uses_indices:
            return []
        some = take(positions, np.s_[..., : _INDEXED_CHAINS[any(self.program.discrete)]])
        return self.call(programs.check_indices, *self._inputs[:2], some)

    @cached_property
    def _uses_indices(self) -> bool:
        return programs.uses_indices(self.program)

    def probe(self, cases: list[tuple[PyTree, float]]) -> list[probes.Heights]:
        typed = [(x, np.asarray(reach, self.settings.dtype)) for x, reach in cases]
        return self.call_each(_probe, self.setup, typed)

    @property
    def exact(self) -> probes.Exact:
        if (setup := self.double) is None or setup is self.setup:
            return None

        def evaluate(cases: list[tuple[PyTree, AnyArray]]) -> list[probes.Heights]:
            with precision(True):
                wide = [(cast(x), probes.between_floats(points)) for x, points in cases]
                return self._narrowed(self.call_each(_evaluate, setup, wide))

        return evaluate

    def _narrowed(self, tree: PyTree) -> PyTree:
        """Float64 results as a trace in the run's own precision can use them."""
        return jax.tree.map(
            lambda x: x.astype(self.settings.dtype) if x.dtype.kind == "f" else x, tree
        )


def _probe(program: programs.Program, positions: PyTree, reach: AnyArray) -> probes.Heights:
    return probes.probe(program.target, program.discrete, positions, reach)


def _evaluate(program: programs.Program, positions: PyTree, points: AnyArray) -> probes.Heights:
    return probes.evaluate(program.target, program.discrete, positions, points)


def log_densities(program: programs.Program, positions: PyTree) -> AnyArray:
    return map_chains(program.target, positions)


class HostExecutor(Executor):
    """Compiles each function once, and calls it with NumPy arrays on every core or device."""

    def __init__(self, model: Model, setup: Setup, settings: Settings) -> None:
        super().__init__(model, setup, settings)
        self.mesh, self._is_on_cpu = setup.program.mesh, jax.default_backend() == "cpu"
        if self.mesh is None and not self._is_on_cpu:
            self.program = jax.device_put(self.program)
        self._key = (signature((*self._inputs, self.chains)), self.mesh, settings.num_warmup > 0)
        self._spare_buffers: list[PyTree] = []
        self._work = sum(jaxprs.work(each.jaxpr) for each in self.program.traces)

    @cached_property
    def width(self) -> int:
        """XLA runs a loop of small arrays on one core, so each core gets some of the chains."""
        chains, group = self.settings.num_chains, self.settings.group_size
        if self.mesh is not None or not self._is_on_cpu:
            return chains
        shares = max(min(num_cores(), chains // _LEAST_PER_THREAD), 1)
        shares *= math.ceil(chains / shares / _MOST_PER_THREAD)
        return math.ceil(chains / shares / group) * group

    @cached_property
    def _begin(self) -> Any:
        return remembered(("begin", self._key), lambda: jax.jit(Executor._begin.func(self)))

    @cached_property
    def begun(self) -> tuple[Kernel, Memory, ChainState, AnyArray]:
        inputs = shapes_of((*self._inputs, self.chains))
        return remembered(("begun", self._key), lambda: shapes_of(self._begin.eval_shape(*inputs)))

    @cached_property
    def layout(self) -> Layout:
        return remembered(("layout", self._key, self.width), lambda: Executor.layout.func(self))

    def _compile(
        self, name: Any, jit: Callable[[], Any], *args: PyTree, repeats: float
    ) -> Future[Any]:
        """`repeats` is about how many times the program evaluates the model in one call."""
        is_brief = self._work * repeats < _BRIEF_WORK
        key = (name, signature(args))
        return remembered(key, lambda: compile_soon(jit(), *args, is_brief=is_brief))

    def _jit(self, fn: Callable[..., Any], **options: Any) -> Any:
        # Every process needs the whole of every output, to make the same decisions.
        whole = self.mesh and NamedSharding(self.mesh, PartitionSpec())
        return jax.jit(
            fn, **options, **({"in_shardings": whole, "out_shardings": whole} if whole else {})
        )

    @cached_property
    def _begin_program(self) -> Future[Any]:
        name, args = ("begin", self._key), (*self._inputs, self.chains)
        return self._compile(name, lambda: self._begin, *args, repeats=3 * self.chains.size)

    @cached_property
    def _warm_program(self) -> Future[Any]:
        args = (self.program, *self.begun[:3], self.chains, _counters(0, 0, 0, 0))
        return self._compile(
            "warm", lambda: self._jit(partial(programs.warm)), *args, repeats=math.inf
        )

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
        buffers = self._buffers(self._capacity)
        args = (self.program, self.begun[0], *chains, _counters(0, 0, 0, 0), buffers)
        jit = partial(self._jit, self._draw, donate_argnums=6)
        return self._compile(("draw", self.settings.thin > 1), jit, *args, repeats=math.inf)

    def compile_ahead(self, is_new: bool, is_warming: bool) -> None:
        """Start compiling the large programs, the slowest first."""
        _ = is_warming and self.is_tuned and self._warm_program
        _ = is_new and self._begin_program, self._draw_program

    def wait_for_program(self, is_warming: bool) -> None:
        (self._warm_program if is_warming and self.is_tuned else self._draw_program).result()

    def call(self, fn: Callable[..., Any], program: PyTree, *args: PyTree) -> Any:
        args = (replace(program, mesh=None), *args)
        repeats = 1000 if fn is programs.check_kernel else 8 * probes.NUM_PROBED
        compiled = self._compile(fn, lambda: jax.jit(partial(fn)), *args, repeats=repeats)
        return on_host(compiled.result()(*args))

    def call_each(self, fn: Callable[..., Any], setup: Setup, cases: list[Any]) -> list[Any]:
        return [self.call(fn, setup.program, *case) for case in cases]

    def _narrowed(self, tree: PyTree) -> PyTree:
        return tree

    def when(self, condition: AnyArray, fn: Callable[[Run], Run], run: Run) -> Run:
        return fn(run) if condition else run

    def begin(self) -> tuple[Kernel, Memory, ChainState, AnyArray]:
        chains = np.arange(self.chains.size, dtype=np.uint32)
        return on_host(self._begin_program.result()(*self._inputs, chains))

    def warm(self, run: Run, count: AnyArray, length: AnyArray) -> Run:
        if not self.is_tuned:
            # With nothing to tune, the chains are independent and the sampling program serves.
            # These moments are thrown away, so they may skip the short first segments.
            passing = replace(run, moments=replace(run.moments, count=np.asarray(LONGEST_SEGMENT)))
            return replace(run, states=self.draw(passing, int(count), None, thin=1).states)
        program, chains = self._warm_program.result(), np.arange(self.chains.size, dtype=np.uint32)
        counters = _counters(count, run.iteration, run.warmup.step, length)
        args = (self.program, run.kernel, run.tuning, run.states, chains, counters)
        # In a worker, so that Ctrl-C reaches this thread at once.
        kernel, tuning, states = in_background("sample", lambda: on_host(program(*args))).result()
        return replace(run, kernel=kernel, tuning=tuning, states=states)

    def draw(self, run: Run, count: int, window: PyTree, thin: int) -> Run:
        """Take `count` draws into `window`, each share of the chains in a thread of its own."""
        program, num_chains = self._draw_program.result(), self.settings.num_chains
        chunks = list(run.moments.chunks(count, self._capacity))

        def work(first: int) -> tuple[ChainState, RunningMoments]:
            # A last share that is short is filled with copies, so that one program serves all.
            chains = np.arange(first, first + self.width, dtype=np.uint32) % num_chains
            size = min(self.width, num_chains - first)
            states, moments = _by_chain(lambda x: x.take(chains, -1), (run.states, run.moments))

            def launch(states: ChainState, segment: Segment, chunk: Chunk) -> Any:
                iteration = run.iteration + chunk.offset * thin
                counters = _counters(chunk.length, iteration, thin, chunk.is_fresh)
                args = (run.kernel, states, segment, chains, counters, self._take_buffers())
                return program(self.program, *args)

            pending = launch(states, moments.segment, chunks[0])
            for current, following in zip(chunks, [*chunks[1:], None], strict=True):
                states, segment, stored = pending
                # The next chunk is queued before this one is read, so the device never idles.
                pending = following and launch(states, segment, following)
                draws = slice(current.offset, current.offset + current.length)
                for out, buffer in zip(*map(jax.tree.leaves, (window, stored)), strict=False):
                    out[first : first + size, draws] = _by_draw(buffer, current.length)[:size]
                moments = moments.advance(segment, current.length)
                self._spare_buffers.append(stored)
            return on_host((states, moments))

        futures = [in_background("sample", work, i) for i in range(0, num_chains, self.width)]
        parts = [future.result() for future in futures]
        states, moments = _by_chain(lambda *x: _join(x)[..., :num_chains], *parts)
        iteration = np.asarray(run.iteration + count * thin)
        return replace(run, states=states, moments=moments, iteration=iteration)

    def _take_buffers(self) -> PyTree:
        """Buffers are handed back to the program, since fresh memory is slow to touch."""
        try:
            return self._spare_buffers.pop()
        except IndexError:
            return jax.tree.map(lambda x: np.empty(x.shape, x.dtype), self._buffers(self._capacity))


def _by_draw(buffer: jax.Array, count: int) -> np.ndarray:
    """The first draws of a buffer, led by (chain, draw)."""
    # JAX's transfer transposes several times as fast as NumPy does, and compiles nothing.
    view = np.moveaxis(np.asarray(buffer)[:count], -1, 0)
    return np.asarray(jax.device_put(view, jax.local_devices(backend="cpu")[0]))


def _counters(*values: Any) -> np.ndarray:
    return np.array(values, np.int32)


def _by_chain(fn: Callable[..., AnyArray], *trees: PyTree) -> PyTree:
    """Map over the leaves that have a chain axis; counts, which have none, come from the first."""
    return jax.tree.map(lambda *leaves: fn(*leaves) if leaves[0].ndim else leaves[0], *trees)


def _join(parts: tuple[AnyArray, ...]) -> AnyArray:
    return (jnp if isinstance(parts[0], jax.Array) else np).concatenate(parts, -1)
