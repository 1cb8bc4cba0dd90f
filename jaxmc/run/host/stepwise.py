"""Warm up a costly model one step at a time, with the program that will take its draws.

The model is then compiled once rather than twice, and warm-up has every core. The tuner is a
program of its own, which NumPy runs unless it is large.
"""

import math
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxmc.core import jaxprs
from jaxmc.core.cache import in_background
from jaxmc.core.fingerprints import Traced
from jaxmc.core.pytrees import AnyArray, PyTree, backend, on_host, take
from jaxmc.kernels.base import ChainState, Info, Kernel, parts
from jaxmc.kernels.custom import is_foreign
from jaxmc.kernels.repairs import Repairs
from jaxmc.run import program as programs
from jaxmc.run.host.compiled import HostExecutor, as_counters
from jaxmc.run.setup import Setup
from jaxmc.state.layout import Shapes, restricted
from jaxmc.state.moments import Segment
from jaxmc.state.run import Run
from jaxmc.tuning.metric import MOST_DENSE
from jaxmc.tuning.tuner import FROZEN, Clock

# The host adds about a millisecond to a step, which is too much for a cheaper density. It pays
# sooner where compiling is slow: with funnels to undo, or a metric that may grow and compile again.
_LEAST_WORK = 50_000
# A tuner that remembers more numbers than this is worth compiling.
_MOST_BRIEF_MEMORY = 6e5


class StepwiseExecutor(HostExecutor):
    least_per_thread = 4

    @staticmethod
    def suits(setup: Setup) -> bool:
        def is_own(kernel: Kernel) -> bool:
            # A user's kernel knows that warm-up is over only by having no progress at all.
            return not is_foreign(kernel) and all(map(is_own, parts(kernel)))

        program, target = setup.program, setup.program.target
        work = jaxprs.work(target.function.jaxpr) if isinstance(target.function, Traced) else 0
        is_large = Shapes.of(setup.position).size > MOST_DENSE
        compiles_slowly = is_large or Repairs.of(setup.kernel).funnels
        is_costly = work > _LEAST_WORK / (8 if compiles_slowly else 1)
        is_tuned = setup.kernel.tuner(target, setup.position).update is not None
        is_local = program.mesh is None and backend() == "cpu"
        return is_costly and is_tuned and is_local and is_own(setup.kernel)

    @cached_property
    def _drawing(self) -> programs.Program:
        frozen = np.asarray(FROZEN, self.settings.dtype)
        return programs.at_progress(jax.device_put(self.program), frozen)

    @cached_property
    def _last(self) -> Info:
        return jax.tree.map(lambda x: np.zeros((*x.shape, self.width), x.dtype), self._info)

    @cached_property
    def _warm_program(self) -> Future[Any]:
        kernel, memory, states, _ = self.begun
        info = jax.tree.map(lambda x: np.zeros((*x.shape, self.chains.size), x.dtype), self._info)
        args = (self.program, kernel, memory, states, info, Clock(*as_counters(0, 0)))
        repeats = 0 if Shapes.of(memory).size < _MOST_BRIEF_MEMORY else math.inf
        jit = partial(jax.jit, partial(programs.tune), donate_argnums=2)
        return self.compile("tune", jit, *args, repeats=repeats)

    def wait_for_program(self, is_warming: bool) -> None:
        self._draw_program.result()
        super().wait_for_program(is_warming)

    def _warm(self, run: Run, count: AnyArray, length: AnyArray) -> tuple[Run, PyTree]:
        draw, tune = self._draw_program.result(), self._warm_program.result()
        kernel, memory, size = run.kernel, jax.tree.map(np.copy, run.tuning), self.chains.size
        segment, last = jax.device_put((Segment.empty(self.layout, self.width), self._last))
        chains = [*map(self._share, range(0, size, self.width))]
        carried = [(take(run.states, (..., each)), self._take_buffers()) for each in chains]

        def step(index: int, kernel: Kernel, share: int) -> tuple[ChainState, Info]:
            progress = np.asarray((run.warmup.step + index + 1) / length, self.settings.dtype)
            program = programs.at_progress(self._drawing, progress)
            counters = as_counters(1, run.iteration + index, 1, 1)
            states, buffers = carried[share]
            args = (kernel, states, segment, chains[share], counters, buffers, last)
            states, _, buffers, info = draw(program, *args)
            carried[share] = states, buffers
            # Waiting for the values in each thread is what lets the shares run side by side.
            return jax.tree.map(np.asarray, (states, info))

        states, info = run.states, last
        for index in range(count):
            move = partial(step, index, kernel)
            others = [in_background("sample", move, share) for share in range(1, len(chains))]
            moved = [move(0), *(each.result() for each in others)]
            states, info = jax.tree.map(lambda *x: np.concatenate(x, -1)[..., :size], *moved)
            clock = Clock(*as_counters(run.warmup.step + index, length))
            kernel, memory = tune(self.program, kernel, memory, states, info, clock)
        self._spare_buffers += [buffers for _, buffers in carried]
        run = replace(run, kernel=on_host(kernel), tuning=on_host(memory), states=states)
        return run, restricted(info.stats, self._recorded or {})
