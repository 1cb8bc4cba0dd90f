"""Run a tile of fits at once: `jax.vmap` of a whole run, compiled once for all tiles.

All fits of a tile share the clock of warm-up, so a tuner's costly steps stay behind a branch. The
level of effort is an argument, so a further attempt compiles nothing. On a CPU a tile is small
enough to stay in the cache, and few fits wait for another's longer trajectories.
"""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxmc.core.cache import compile_soon, remembered, signature
from jaxmc.core.pytrees import PyTree, backend, on_host, rows, take
from jaxmc.kernels.base import Kernel
from jaxmc.kernels.default import default_kernel
from jaxmc.kernels.hamiltonian.adaptive import AdaptiveHmc, hmc
from jaxmc.kernels.leaping import MOST_DIMENSIONS, Leaping
from jaxmc.kernels.metropolis import dimension_of
from jaxmc.many.fits import Fits, with_rows
from jaxmc.many.policy import THINNING_GROWTH
from jaxmc.model.data import cast
from jaxmc.model.starts import Start
from jaxmc.noise import Noise
from jaxmc.run import inline, scouting, stages
from jaxmc.run.config import DEVICE_AXIS, Model, Request
from jaxmc.run.executor import Executor
from jaxmc.run.inspector import Inspector
from jaxmc.run.program import Program
from jaxmc.run.setup import Setup, set_up
from jaxmc.state.run import Run

#: Sixteen chains fill the widest vector lanes, and are as few as the checks of mixing can compare.
NUM_CHAINS, NUM_DRAWS = 16, 100
# A first attempt takes a kernel's usual number of draws, over this, as the steps for one draw.
_USUAL_DRAWS_PER_STEP = 500
# A tile waits for its longest trajectory. A fit that needs longer ones takes more of these instead.
_MOST_LEAPFROG_STEPS = 6
# One evaluation by a whole tile is about this much work, and a tile has at most so many fits.
_TILE_ON_CPU, _TILE_ELSEWHERE = (3e5, 16), (4e9, 4096)
_MOST_TILE_BYTES = 2**28


class _Shared(NamedTuple):
    """What all fits have in common."""

    program: Program
    kernel: Kernel
    start: Start


class Tiles:
    """The compiled programs for one precision, which must be the current one."""

    def __init__(self, fits: Fits, noise: Noise, request: Request) -> None:
        # Each fit has other data, so none of it can be worked into the density.
        model = replace(fits.model_of(0), fixes_data=False)
        self.model = model = _with_leaps(model)
        setup = set_up(model, noise, request.num_chains or NUM_CHAINS)
        self.setup, self._fits, self._mesh = setup, fits, request.mesh
        self.num_draws = request.num_draws or NUM_DRAWS
        self._first_thin = max(setup.spec.num_draws // _USUAL_DRAWS_PER_STEP, 1) * request.thin
        settings = replace(request, mesh=None).settings(model, setup.spec, setup.num_chains)
        # Draws are kept for the verdict, and a thinned program serves any `thin`.
        self.settings = replace(settings, max_rounds=1, thin=2, stores_draws=True)
        self.layout = Executor(setup, self.settings).layout
        self.size = self._fitting_size(request.num_devices)
        self._shared = _Shared(setup.program, setup.kernel, setup.start)
        self._programs: list[Future[Any]] = []

    def thin(self, level: Any) -> Any:
        return self._first_thin * THINNING_GROWTH**level

    def _fitting_size(self, num_devices: int) -> int:
        chains = self.settings.num_chains
        work, most = _TILE_ON_CPU if backend() == "cpu" else _TILE_ELSEWHERE
        draw_bytes = self.layout.per_draw.bytes() * chains * self.num_draws
        size = min(work / (self.setup.work * chains), most, _MOST_TILE_BYTES / draw_bytes)
        size = min(size, 2 * math.ceil(self._fits.count / num_devices) - 1)
        return num_devices * 2 ** max(math.floor(math.log2(size)), 0)

    def compile(self) -> None:
        """Begin compiling the three programs, each while the next is traced."""
        if self._programs:
            return
        inputs = self._inputs(np.zeros(1, int), 0)
        for stage in (Tiles._start, Tiles._sample, Tiles._inspect):
            earlier = self._programs[-1].shapes if self._programs else None  # type: ignore[attr-defined]
            self._programs.append(self._compiled(stage, *inputs, earlier))

    def _compiled(self, stage: Callable[..., Any], *args: PyTree) -> Future[Any]:
        mapped = jax.vmap(partial(self._of_one_fit, stage), (None, None, 0, 0, 0))
        options: dict[str, Any] = {}
        if self._mesh is not None:
            everywhere, by_fit = PartitionSpec(), PartitionSpec(DEVICE_AXIS)
            specs = (everywhere, everywhere, by_fit, by_fit, by_fit)
            mapped = jax.shard_map(
                mapped, mesh=self._mesh, in_specs=specs, out_specs=by_fit, check_vma=False
            )
            options["in_shardings"] = tuple(NamedSharding(self._mesh, spec) for spec in specs)
        fixed = (self.settings, self.num_draws, self._first_thin, self._fits.is_stacked, self._mesh)
        make = partial(compile_soon, jax.jit(mapped, **options), *args, num_chains=NUM_CHAINS)
        return remembered((stage, fixed, signature(args)), make)

    def _inputs(self, indices: np.ndarray, level: int) -> tuple[Any, ...]:
        # A tile that is short is filled with copies, so that one program serves all.
        indices = np.resize(indices, self.size)
        rows = cast(self._fits.rows(indices))
        return self._shared, np.int32(level), indices.astype(np.uint32), rows

    def run(self, indices: np.ndarray, level: int) -> tuple[np.ndarray, Run | None, PyTree]:
        """Which of these fits have valid starts, and their runs and draws, led by the fit."""
        find_starts, sample, inspect = (program.result() for program in self._programs)
        starts = on_host(find_starts(*self._inputs(indices, level), None))
        is_valid = np.isfinite(starts[1]).all(1)[: len(indices)]
        if not is_valid.any():
            return is_valid, None, None
        # Steps that are never accepted would shrink without end, and hold up the whole tile.
        starts = take(starts, np.resize(np.flatnonzero(is_valid), self.size))
        inputs = self._inputs(indices[is_valid], level)
        run, stored = sampled = sample(*inputs, starts)
        run = replace(run, checks=(*inspect(*inputs, sampled), *run.checks))
        return is_valid, *take(on_host((run, stored)), slice(is_valid.sum()))

    # The rest is traced, for one fit.

    def _of_one_fit(
        self,
        stage: Callable[..., Any],
        shared: _Shared,
        level: Array,
        index: Array,
        own: list[Array],
        earlier: PyTree,
    ) -> Any:
        data = with_rows(shared.program.target.data, self._fits.is_stacked, own)
        target = shared.program.target.replace(data=data)
        program = replace(
            shared.program, target=target, noise=noise_of(shared.program.noise, index, level)
        )
        setup: Setup = replace(
            self.setup, program=program, kernel=shared.kernel, start=shared.start
        )
        return stage(self, Executor(setup, self.settings), level, earlier)

    def _start(self, executor: Executor, level: Array, earlier: None) -> tuple[PyTree, Array]:
        return executor.find_starts()

    def _sample(self, executor: Executor, level: Array, starts: Any) -> tuple[Run, PyTree]:
        positions, log_densities = starts
        run = stages.start(executor, positions, log_densities, self.num_draws)
        if self.settings.num_warmup:
            run = replace(run, warmup=replace(run.warmup, round=level))
            run = inline.warmed(executor, run, lambda run: run.warmup.round == level)
        run, stored = inline.drawn(executor, run, self.num_draws, self.thin(level))
        return replace(run, tuning=None), stored

    def _inspect(self, executor: Executor, level: Array, sampled: Any) -> tuple[Any, ...]:
        run, (draws, _) = replace(sampled[0], checks=()), sampled[1]
        setup = executor.setup
        target = self.model.target.replace(data=setup.program.target.data)
        run = Inspector(executor, replace(self.model, target=target)).inspect(run)
        if sightings := scouting.scout(executor, run, None):
            summits = rows(setup.program.map(setup.program.kept, sightings.positions))
            pooled = jax.tree.map(lambda x: jnp.moveaxis(lax.collapse(x, 0, 2), 0, -1), draws)
            sightings = sightings.with_visits(summits, rows(pooled))
        return (*scouting.with_sightings(executor, run, sightings).checks, inline.validity(run))


def noise_of(noise: Noise, index: Any, level: Any) -> Noise:
    """The noise of one attempt at one fit, which depends on no other fit."""
    return replace(noise).at(index).at(level)


def _with_leaps(model: Model) -> Model:
    """The model with the default kernel for a tile, if it is small and has no kernel of its own."""
    if model.kernel is not None:
        return model
    example = model.start.example(model.target)
    is_plain = isinstance(default_kernel(model.target, example), AdaptiveHmc)
    if not is_plain or dimension_of(model.target, example) > MOST_DIMENSIONS:
        return model
    return replace(model, kernel=Leaping(hmc(max_steps=_MOST_LEAPFROG_STEPS, local_steps=True)))
