"""One call of `sample` or `resume` outside any transformation.

It picks the precision, opens any checkpoint, starts a run or takes one up, starts over when the
policy says so, and keeps the work so far if anything is raised.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmc.checks.probes import COSTLY_WORK
from jaxmc.core.pytrees import collector_paused, precision
from jaxmc.kernels.repairs import Repairs
from jaxmc.model.data import overflows
from jaxmc.model.starts import PerChain
from jaxmc.noise import Noise
from jaxmc.run import continuing, stages
from jaxmc.run.config import Model, Request, on_devices
from jaxmc.run.continuing import Earlier
from jaxmc.run.deadline import Deadline
from jaxmc.run.examiner import Examiner
from jaxmc.run.executor import Executor
from jaxmc.run.loop import Loop
from jaxmc.run.policy import Budget, Findings, Refuse, StartOver, Status, decide
from jaxmc.run.result import Result
from jaxmc.run.setup import set_up
from jaxmc.run.sizing import budget_for
from jaxmc.state.run import Run
from jaxmc.storage import identity
from jaxmc.storage.buffers import MemorySink, as_returned, require_fits
from jaxmc.storage.schema import Saved
from jaxmc.storage.store import Checkpoint

# A run starts over at most this often for modes that scouts have found.
_MOST_SEARCHES = 3
_SOLVER_ADVICE = (
    "A chain went where the ODE is hard to solve. Pass throw=False to diffeqsolve, so that such a "
    "place is rejected, or start nearer the posterior."
)
_interrupted: list[Any] = []


class TracedClosure(ValueError):
    """The model cannot run on the host."""


def interrupted() -> Result | None:
    """The result so far of the last run that Ctrl-C or an error stopped, ready for `resume`.

    It is also the `result` attribute of that exception. None if the run had taken no step.
    """
    return _interrupted[0] if _interrupted else None


def keep_work(error: BaseException, result_so_far: Callable[[], Any] | None) -> None:
    """Attach what a run has done to the exception that stopped it."""
    _interrupted.clear()
    if result_so_far:
        with contextlib.suppress(OSError):  # The error itself says why not.
            _interrupted.append(result_so_far())
            error.add_note("The draws so far are in jaxmc.interrupted().")
    if "maximum number of solver steps" in str(error):
        error.add_note(_SOLVER_ADVICE)
    error.result = interrupted()  # type: ignore[attr-defined]


class Session:
    """`done` counts the draws that the request's own are added to. It is None if the request is
    for a whole run."""

    def __init__(
        self, model: Model, noise: Noise, request: Request, done: int | None = None
    ) -> None:
        self.model, self.noise, self.request, self._done = model, noise, request, done
        self._checkpoint: Checkpoint | None = None
        self._loop: Loop | None = None
        self._began, self._reason = time.monotonic(), ""

    def run(self, earlier: Earlier | None = None) -> Result:
        _interrupted.clear()
        with contextlib.ExitStack() as stack, on_devices(self.request.mesh):
            if self.request.checkpoint is not None:
                self._checkpoint = stack.enter_context(Checkpoint(self.request.checkpoint))
            try:
                self._run(earlier or self._in_checkpoint())
            except (KeyboardInterrupt, Exception) as error:
                has_run = self._loop is not None and self._loop.run is not None
                keep_work(error, self._result if has_run else None)
                raise
            return self._result()

    def _in_checkpoint(self) -> Earlier | None:
        if not (self._checkpoint and (saved := self._checkpoint.read())):
            return None
        return Earlier(
            *saved, None, f"The checkpoint at {self.request.checkpoint}", is_same_call=True
        )

    def _result(self) -> Result:
        assert self._loop and self._loop.run
        run, sink, executor = self._loop.run, self._loop.sink, self._loop.executor
        if self._checkpoint:
            self._checkpoint.commit(run, True)
        stored = as_returned(sink.contents(int(run.moments.count))) if sink else None
        kept = replace(run, tuning=None) if run.warmup.is_done else run
        result = Result.of(kept, executor.settings, executor.layout, stored, self.model)
        verdict = self._loop.examiner.verdict
        if verdict and verdict.run.moments is run.moments and verdict.run.checks is run.checks:
            vars(result)["problems"] = verdict.problems
        return result

    def _run(self, earlier: Earlier | None) -> None:
        if earlier:
            # A run goes on with whatever was put around its kernel when it began.
            repairs, rewrites = Repairs.of(earlier.run.kernel), earlier.run.rewrites is not None
            model = replace(self.model, repairs=repairs, rewrites=rewrites)
            self.model = continuing.with_history(model, earlier.run)
        is_double = self._is_double(earlier)
        while True:
            with precision(is_double):
                change = self._attempt(earlier)
            if change is None:
                return
            is_double = is_double or change.in_float64
            if change.seeds is not None:
                self.model = self.model.seeded(change.seeds)
            if change.blocks is not None:
                self.model = self.model.whitened(change.blocks, change.plain_work)
            self._loop, earlier, self._reason = None, None, change.reason

    def _is_double(self, earlier: Earlier | None) -> bool:
        """The precision to begin in."""
        if (is_double := self.request.is_double) is None:
            is_double = jax.enable_x64.value or bool(
                earlier and earlier.settings.dtype == "float64"
            )
            if earlier and not earlier.is_same_call:
                return earlier.settings.dtype == "float64"
        with precision(is_double):
            too_large = overflows(self.model.target.data)
        if too_large and (is_double or self.request.is_double is not None):
            raise ValueError(
                f"{too_large[0]} holds integers beyond 32 bits. Use dtype=None or float64."
            )
        return is_double or bool(too_large)

    def _attempt(self, earlier: Earlier | None) -> StartOver | None:
        """Run to the end in the present precision, or say what to change."""
        with collector_paused():
            executor = self._executor(earlier)
            loop = self._loop = self._new_loop(executor, earlier)
            run = self._take_up(loop, earlier) if earlier else self._start(loop)
        if isinstance(run, StartOver):
            return run
        if self._checkpoint and loop.settings.stores_draws:
            # A disk that is too small is better found before warm-up than after.
            self._checkpoint.reserve(int(run.moments.count), int(run.goal))
        return loop.finish(run, self.request.progress, self._reason)

    def _executor(self, earlier: Earlier | None) -> Executor:
        request = self.request
        # The default may have been another when an earlier run began.
        num_chains = request.num_chains or (earlier.settings.num_chains if earlier else None)
        setup = set_up(self.model, self.noise, num_chains, request)
        if any(each.closes_over_tracers for each in setup.program.traces):
            raise TracedClosure("The model closes over a value from a JAX transformation.")
        if earlier and not earlier.is_same_call:
            request.require_even_shares(settings := earlier.settings)
        else:
            settings = request.settings(self.model, setup.spec, setup.num_chains)
        stats = earlier.layout.stats if earlier else None
        executor = Executor(setup, settings, request.save_warmup, stats)
        executor.require_memory()
        return executor

    def _budget(self, executor: Executor, earlier: Earlier | None) -> Budget:
        request, settings, setup = self.request, executor.settings, executor.setup
        budget = budget_for(request, setup.spec, executor.layout, settings, setup.work, self._done)
        # Starting over would replace the draws of an earlier call, and needs its starts.
        may_start_over = not earlier or (
            not earlier.run.moments.count and (earlier.is_same_call or bool(earlier.run.intent))
        )
        has_exact_starts = isinstance(self.model.start, PerChain)
        return replace(
            budget,
            may_use_float64=may_start_over
            and request.is_double is None
            and settings.dtype != "float64",
            may_change_maps=may_start_over,
            may_move_starts=may_start_over
            and not has_exact_starts
            and self.model.searches < _MOST_SEARCHES,
        )

    def _new_loop(self, executor: Executor, earlier: Earlier | None) -> Loop:
        request, settings, checkpoint = self.request, executor.settings, self._checkpoint
        budget, shapes = self._budget(executor, earlier), executor.layout.per_draw
        sink: MemorySink | Checkpoint | None = checkpoint if settings.stores_draws else None
        if settings.stores_draws and sink is None:
            require_fits(shapes, settings.num_chains, budget.first)
            sink = MemorySink(shapes, settings.num_chains, earlier.stored if earlier else None)
        # A checkpoint is there to be continued, so it keeps its whole warm-up.
        may_hurry = bool(
            request.max_seconds and request.num_warmup is None and not (checkpoint or earlier)
        )
        deadline = Deadline(self._began, request.max_seconds or math.inf, may_hurry)
        return Loop(
            executor,
            Examiner(executor, self.model, budget, request.export),
            budget,
            sink,
            checkpoint,
            deadline,
        )

    def _start(self, loop: Loop) -> Run | StartOver:
        """A new run. Its starts are found and checked while its steps compile."""
        executor, examiner, settings = loop.executor, loop.examiner, loop.settings
        if change := self._heed(loop, examiner.of_model()):
            return change
        executor.compile_for(executor.entered[0], settings.num_warmup > 0)
        hashes = continuing.hashes_of(self.model, executor.setup)
        positions, log_densities = executor.find_starts()
        if change := self._heed(loop, examiner.of_starts(positions, log_densities)):
            return change
        run = stages.start(executor, positions, log_densities, loop.budget.first)
        if change := self._heed(loop, examiner.before_first_step(run)):
            return change
        if run.states.log_density is None and executor.program.target.function:
            # The kernel keeps no densities to recognise the model by.
            hashes["witness"] = (positions, log_densities)
        run = replace(run, identity=hashes, intent=continuing.intent_of(self.model, self.request))
        if self._checkpoint:
            self._checkpoint.create(run, settings, executor.layout, None)
        if not executor.compiled.is_ready and executor.program.work < COSTLY_WORK:
            executor.rehearse(run)
            # Only so that the probes are traced while the steps compile.
            examiner.inspector.probe(run.states)
        return run

    def _heed(self, loop: Loop, findings: Findings) -> StartOver | None:
        """Act on what is found before the first step."""
        action = decide(Status(False, 0, 0, loop.budget.first), findings, loop.budget)
        if isinstance(action, Refuse):
            raise action.error
        return action if isinstance(action, StartOver) else None

    def _take_up(self, loop: Loop, earlier: Earlier) -> Run:
        executor, budget = loop.executor, loop.budget
        hashes = continuing.hashes_of(self.model, executor.setup)
        continuing.require_same_model(earlier, hashes)
        if earlier.is_same_call:
            saved = Saved(earlier.run, earlier.settings, earlier.layout)
            identity.require_same_call(
                saved, executor.settings, self.noise, budget.most, earlier.name
            )
        may_tune = not earlier.run.warmup.is_done or budget.usual > 0
        run = continuing.continued(executor, earlier, hashes, may_tune)
        if self._done is not None or budget.first == budget.most:
            run = replace(run, goal=np.asarray(budget.first))
        if self._checkpoint and not earlier.is_same_call:
            self._checkpoint.adopt(run, executor.settings, executor.layout, earlier.stored)
        return run
