"""One call to `sample` or `resume` outside any transformation: precision, checkpoint, Ctrl-C."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmc.checks.problems import SamplingWarning
from jaxmc.core.cache import precision
from jaxmc.core.pytrees import PyTree, on_host
from jaxmc.model.data import overflows
from jaxmc.noise import Noise
from jaxmc.run.analysis import Analysis, analyse
from jaxmc.run.driver import Driver, NeedsFloat64
from jaxmc.run.engine import Engine
from jaxmc.run.goal import Goal
from jaxmc.run.identity import densities_agree, hash_tree, identify, require_same, witness
from jaxmc.run.request import Request
from jaxmc.run.result import Result
from jaxmc.state.run import Model, Run, Settings
from jaxmc.storage import store as storage
from jaxmc.storage.buffers import MemorySink, as_returned, require_fits

_interrupted: list[Result] = []


class TracedClosure(ValueError):
    """The model cannot run on the host."""


def interrupted() -> Result | None:
    """The result so far of the last run that Ctrl-C stopped, ready for `resume`; else None.

    It is also the `result` attribute of that `KeyboardInterrupt`.
    """
    return _interrupted[0] if _interrupted else None


def warn(result: Result) -> Result:
    for problem in result.problems:
        warnings.warn(SamplingWarning(problem), stacklevel=3)
    return result


class Call:
    def __init__(self, model: Model, noise: Noise, request: Request) -> None:
        self.model, self.noise, self.request = model, noise, request
        self._store: storage.Checkpoint | None = None
        self._driver: Driver | None = None

    def sample(self) -> Result:
        return self._guarded(self._sample)

    def resume(self, result: Result, has_own_kernel: bool) -> Result:
        """`has_own_kernel` says that the model's kernel was taken from the result."""
        return self._guarded(lambda: self._resume(result, has_own_kernel))

    def _guarded(self, work: Callable[[], None]) -> Result:
        _interrupted.clear()
        if self.request.checkpoint is not None and self.request.mesh and jax.process_count() > 1:
            raise ValueError(
                "checkpoint= works within one process. Across hosts, sample in stretches: save "
                "from process 0, and load and resume in all of them."
            )
        with contextlib.ExitStack() as stack:
            if self.request.checkpoint is not None:
                self._store = stack.enter_context(storage.Checkpoint(self.request.checkpoint))
            try:
                work()
            except KeyboardInterrupt as interrupt:
                if self._driver and self._driver.run:
                    _interrupted.append(self._result())
                    interrupt.add_note("The draws so far are in jaxmc.interrupted().")
                interrupt.result = interrupted()  # type: ignore[attr-defined]
                raise
            return self._result()

    def _result(self) -> Result:
        assert self._driver and self._driver.run
        run, sink, engine = self._driver.run, self._driver.sink, self._driver.engine
        if self._store:
            self._store.commit(run, True)
        engine.analysis.remember(self.model)
        stored = as_returned(sink.contents(int(run.tally.count))) if sink else None
        kept = replace(run, tuning=None) if run.watch.is_done else run
        result = Result.of(kept, engine.settings, engine.analysis.layout, stored, self.model)
        if (verdict := self._driver.verdict) and verdict.run is run:
            result._adopt(verdict)
        return result

    def _sample(self) -> None:
        request, saved = self.request, self._store.read() if self._store else None
        is_double = jax.enable_x64.value if request.is_double is None else request.is_double
        may_upgrade = request.is_double is None and not is_double
        with precision(is_double):
            too_large = overflows(self.model.target.data)
        if too_large and not may_upgrade:
            raise ValueError(
                f"{too_large[0]} holds integers beyond 32 bits. Use dtype=None or float64."
            )
        if may_upgrade and (too_large or (saved and saved.settings.dtype == "float64")):
            is_double, may_upgrade = True, False
        try:
            self._attempt(is_double, may_upgrade, saved)
        except NeedsFloat64:
            self._driver = None
        else:
            return
        try:
            with precision(True):
                analyse(self.model, request.num_chains, request.num_devices)
            is_double = True
        except TypeError:
            pass  # The model fixes float32 somewhere, so all that can be done is to report it.
        self._attempt(is_double, False, None)

    def _attempt(self, is_double: bool, may_upgrade: bool, saved: storage.Saved | None) -> None:
        request = self.request
        with precision(is_double):
            analysis = analyse(self.model, request.num_chains, request.num_devices)
            if analysis.closes_over_tracers:
                raise TracedClosure("The model closes over a value from a JAX transformation.")
            settings = request.settings(self.model, analysis)
            identity = identify(self.model, analysis)
            goal = request.goal(analysis)
            run = None
            if saved:
                where = f"The checkpoint at {request.checkpoint}"
                _require_same_call(saved, settings, self.noise, goal.most_draws, where)
                require_same(saved.run.identity, identity, set(), where)
                run = _refill(saved.run, analysis)
                is_fixed = goal.num_draws == goal.most_draws
                run = replace(run, goal=np.asarray(goal.num_draws)) if is_fixed else run
            driver = self._new_driver(analysis, settings, goal, None, may_upgrade)
            driver.engine.compile_ahead(run is None, settings.num_warmup > 0)
            if run is None:
                run = _with_witness(driver.engine, driver.start(identity))
                if self._store:
                    self._store.create(run, settings, analysis.layout, None)
            else:
                _require_same_density(driver.engine, run, identity, where)
            if self._store and settings.stores_draws:
                # A disk that is too small is better found before warm-up than after.
                self._store.reserve(int(run.tally.count), int(run.goal))
            driver.finish(run)

    def _resume(self, result: Result, has_own_kernel: bool) -> None:
        settings, run = result.settings, on_host(result.run)
        self.request.require_countable(int(run.iteration))
        with precision(settings.dtype == "float64"):
            analysis = analyse(self.model, settings.num_chains)
            identity = identify(self.model, analysis)
            ignored = {"start", "start_code"}
            if has_own_kernel or np.array_equal(identity["kernel"], hash_tree(run.kernel)):
                ignored.add("kernel")
            require_same(run.identity, identity, ignored, "This run")
            if analysis.layout.kept.leaves != result.layout.kept.leaves:
                raise ValueError("This run was made with a different keep or init. Pass the same.")
            run = _refill(run, analysis)
            goal = self.request.goal(analysis, int(run.tally.count))
            run = replace(run, goal=np.asarray(goal.num_draws))
            driver = self._new_driver(analysis, settings, goal, result.stored, False)
            driver.engine.compile_ahead(False, not run.watch.is_done)
            _require_same_density(driver.engine, run, identity, "This run")
            if self._store:
                self._store.adopt(run, settings, analysis.layout, result.stored)
            driver.finish(run)

    def _new_driver(
        self, analysis: Analysis, settings: Settings, goal: Goal, earlier: PyTree, may_upgrade: bool
    ) -> Driver:
        request, store = self.request, self._store
        request.require_even_shares(settings)
        sink: Any = store if settings.stores_draws else None
        if settings.stores_draws and store is None:
            require_fits(analysis.layout.per_draw, settings.num_chains, goal.num_draws)
            sink = MemorySink(analysis.layout.per_draw, settings.num_chains, earlier)
        engine = Engine(self.model, analysis, settings, self.noise, request.mesh)
        commit = store.commit if store else None
        self._driver = Driver(engine, goal, sink, commit, may_upgrade, request.progress)
        return self._driver


def _require_same_call(
    saved: storage.Saved, settings: Settings, noise: Noise, most_draws: int, where: str
) -> None:
    before, now = dataclasses.asdict(saved.settings), dataclasses.asdict(settings)
    differences = [
        f"{name} was {before[name]}, not {now[name]}" for name in now if before[name] != now[name]
    ]
    if not np.array_equal(saved.run.noise.words, noise.words):
        differences.append("its key was another")
    if saved.run.tally.count > most_draws:
        differences.append(f"it already has {saved.run.tally.count} draws")
    if differences:
        raise ValueError(
            f"{where} is of a different call: {'; '.join(differences)}. Repeat that call to "
            "continue it, open it with jaxmc.load, or give another path."
        )


def _with_witness(engine: Engine, run: Run) -> Run:
    """Note the log densities at the start, if the kernel keeps none to recognise the model by."""
    if run.states.log_density is not None or engine.job.target.function is None:
        return run
    noted = (run.states.position, engine.begin()[3])
    return replace(run, identity={**run.identity, "witness": noted})


def _require_same_density(engine: Engine, run: Run, identity: dict[str, Any], where: str) -> None:
    """Where the hashes of the code cannot vouch for the model, compare its values instead."""
    positions, known = witness(run)
    has_same_code = np.array_equal(run.identity.get("code", ()), identity["code"])
    if known is None or (has_same_code and not engine.analysis.calls_back):
        return
    if not densities_agree(engine.log_densities(positions), known):
        raise ValueError(f"{where} was made with a different log_density or data. Pass the same.")


def _refill(run: Run, analysis: Analysis) -> Run:
    """A stored run's numbers inside this model's classes and functions."""

    def refill(like: PyTree, stored: PyTree) -> PyTree:
        wanted, leaves = jax.tree.leaves(like), jax.tree.leaves(stored)
        if [x.shape for x in wanted] != [x.shape for x in leaves]:
            raise ValueError("This run was made with a different kernel. Pass the same as before.")
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    kernel, tuning, states, _ = analysis.begun
    tuning = None if run.tuning is None else refill(tuning, run.tuning)
    return replace(
        run, kernel=refill(kernel, run.kernel), states=refill(states, run.states), tuning=tuning
    )
