"""Drive a run from the host, in legs short enough to show progress, save, and stop between."""

import gc
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import jax
import numpy as np
from tqdm import tqdm

from jaxmc.checks import rounding
from jaxmc.checks.problems import Verdict
from jaxmc.core.pytrees import take
from jaxmc.core.variables import describe
from jaxmc.model.starts import bad_start
from jaxmc.run import warmup
from jaxmc.run.engine import Engine
from jaxmc.run.goal import Goal
from jaxmc.state.moments import Tally
from jaxmc.state.run import Run

_LEG_SECONDS = 0.4
_LEG_GROWTH = 16
# A remembered pace is divided by this, since new data may cost more per step, above all if tuned.
_PACE_MARGIN = {False: 3, True: 16}
# Rounding is measured after warm-up or, when there is none, by this draw.
_MEASURED_AT = 8192


class NeedsFloat64(Exception):
    """Float32 is not enough, and the caller left the choice of precision open."""


class Driver:
    """`run` is always a consistent state, so that an interruption can return it.

    `sink` takes the draws and `commit` is offered each new state; either may be None.
    """

    def __init__(
        self,
        engine: Engine,
        goal: Goal,
        sink: Any,
        commit: Callable[[Run, bool], None] | None,
        may_upgrade: bool,
        progress: bool | None,
    ) -> None:
        self.engine, self.settings, self.goal = engine, engine.settings, goal
        self.sink, self.commit, self.may_upgrade = sink, commit, may_upgrade
        self.run: Run | None = None
        self.verdict: Verdict | None = None
        is_watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._bar_options: dict[str, Any] = {
            "disable": not (is_watched if progress is None else progress),
            "delay": 0 if progress else 0.5,
            "leave": bool(progress),
        }
        self._began = time.monotonic()
        self._elapsed = 0.0

    def start(self, identity: dict[str, np.ndarray]) -> Run:
        kernel, tuning, states, log_densities = self.engine.begin()
        if error := bad_start(self.engine.job.target, states.position, log_densities):
            self._fail(error)
        run = Run(
            noise=self.engine.job.noise,
            kernel=kernel,
            tuning=tuning,
            states=states,
            iteration=np.asarray(0),
            watch=warmup.first_watch(self.settings, states),
            tally=Tally.empty(self.engine.analysis.layout, self.settings.num_chains),
            goal=np.asarray(self.goal.num_draws),
            rounding=np.asarray(0.0),
            checks=(),
            identity=identity,
        )
        self._check(run)
        return run

    def finish(self, run: Run) -> Run:
        self.run, leg, reserved = run, self.engine.analysis.first_leg, None
        self.engine.ready(not run.watch.is_done)  # So that the bar does not time compiling.
        with tqdm(unit="step", **self._bar_options) as bar:
            bar.n = int(run.iteration)
            while self._elapsed < self.goal.seconds:
                is_warming = not run.watch.is_done
                if not is_warming and run.tally.count >= run.goal:
                    if (longer := self._extended(run)) is None:
                        break
                    # Discarded draws are overwritten, so the state that drops them goes first.
                    run = self.run = longer
                    self._commit(run, force=True)
                    continue
                if self.sink and not is_warming and reserved != run.goal:
                    self.sink.reserve(int(run.tally.count), reserved := int(run.goal))
                self._describe(bar, run)
                self.engine.ready(is_warming)
                began, before = time.monotonic(), int(run.iteration)
                run = self._warm(run, leg) if is_warming else self._draw(run, leg)
                self._require_finite(run)
                self.run, steps = run, int(run.iteration) - before
                seconds, self._elapsed = self._agreed(
                    time.monotonic() - began, time.monotonic() - self._began
                )
                filling = steps * _LEG_SECONDS / seconds
                leg = max(int(min(filling, _LEG_GROWTH * max(leg, steps))), 1)
                self._commit(run)
                bar.update(steps)
        self._commit(run, force=True)
        self.engine.analysis.first_leg = max(leg // _PACE_MARGIN[self.engine.is_tuned], 2)
        return run

    def _describe(self, bar: tqdm, run: Run) -> None:
        watch = run.watch
        warming = 0 if watch.is_done else warmup.round_length(self.settings, watch) - watch.step
        bar.total = int(run.iteration + warming + (run.goal - run.tally.count) * self.settings.thin)
        bar.set_description("sampling" if watch.is_done else "warm-up", refresh=False)

    def _agreed(self, *seconds: float) -> Any:
        """Timings that all hosts share, since they decide which programs are called."""
        if self.engine.mesh is None or jax.process_count() == 1:
            return seconds
        from jax.experimental import multihost_utils

        return multihost_utils.broadcast_one_to_all(np.array(seconds, np.float32))

    def _commit(self, run: Run, force: bool = False) -> None:
        if self.commit:
            self.commit(run, force)

    def _warm(self, run: Run, leg: int) -> Run:
        ends, watch = warmup.stage_ends(self.settings, run.watch), run.watch
        stop = min(int(watch.step) + leg, int(ends[ends > watch.step][0]))
        run = self.engine.warm(
            run, stop - int(watch.step), warmup.round_length(self.settings, watch)
        )
        self._require_finite(run)
        restarts_strays = self.engine.is_tuned or self.settings.team > 1
        for stage in np.flatnonzero(ends == stop):
            watch, states = warmup.end_stage(
                stage, self.settings, run.watch, run.states, restarts_strays
            )
            run = replace(run, watch=watch, states=states)
        if stop == ends[-1]:
            run = self._measure_rounding(run)
            self._check(run)
        return run

    def _draw(self, run: Run, leg: int) -> Run:
        first, thin = int(run.tally.count), self.settings.thin
        is_unmeasured = self.settings.num_warmup == 0 and first < _MEASURED_AT
        stop = min(int(run.goal), _MEASURED_AT) if is_unmeasured else int(run.goal)
        count = max(leg // thin, 1)
        count = min(self.sink.fitting(first, count) if self.sink else count, stop - first)
        window = self.sink.window(first, first + count) if self.sink else None
        run = self.engine.draw(run, count, window, thin)
        if self.sink:
            self.sink.accept(first, window)
        return self._measure_rounding(run) if is_unmeasured and first + count == stop else run

    def _extended(self, run: Run) -> Run | None:
        """The run with a further goal, or None if it has done enough."""
        if run.tally.count >= self.goal.most_draws:
            return None
        layout, chains = self.engine.analysis.layout, self.settings.num_chains
        is_read = self.sink and Verdict.reads_draws(self.settings)
        draws = self.sink.contents(int(run.tally.count))[0] if is_read else None
        self.verdict = Verdict(run, self.settings, layout, draws)
        if (decision := self.goal.next_length(self.verdict)) is None:
            return None
        length, discards = decision
        run = replace(run, goal=np.asarray(length))
        if not discards:
            return run
        retunes = run.tuning is not None and run.watch.round < self.settings.max_rounds > 1
        watch = replace(run.watch, is_done=np.asarray(not retunes))
        return replace(run, watch=watch, tally=Tally.empty(layout, chains))

    def _measure_rounding(self, run: Run) -> Run:
        positions = run.states.position
        noise = self.engine.inspector.rounding_noise(positions)
        if self.may_upgrade and (
            noise > rounding.MOST_NOISE
            or rounding.is_too_narrow(positions, self.engine.job.discrete)
        ):
            self._upgrade()
        return replace(run, rounding=np.asarray(noise))

    def _check(self, run: Run) -> None:
        for check in self.engine.inspector.check(run.states.position):
            if check.severity > 1:
                raise ValueError(check.message.format(size=float(check.size)))

    def _require_finite(self, run: Run) -> None:
        log_densities = run.states.log_density
        if log_densities is not None and (log_densities == np.inf).any():
            chain = int(np.argmax(log_densities == np.inf))
            where = describe(take(run.states.position, (..., chain)))
            self._fail(
                ValueError(
                    f"log_density is +inf where chain {chain} went ({where}). A density cannot be "
                    "infinite: look for a zero scale or a sign error, or exclude that region."
                )
            )

    def _fail(self, error: ValueError) -> None:
        """Raise an error about a value that is not finite, unless float64 might avoid it."""
        if self.may_upgrade:
            self._upgrade()
        raise error

    def _upgrade(self) -> NoReturn:
        if self.engine.analysis.closes_over_arrays:
            # JAX's caches may hold float32 copies of those arrays, and would hand them out again.
            jax.clear_caches()
            gc.collect()
        raise NeedsFloat64
