"""Gather the findings that the policy decides by. Each check is made when it can first tell."""

import contextlib
from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxmc.checks import symmetry, warmup
from jaxmc.checks.effective_draws import ReadDraws
from jaxmc.checks.export import Export
from jaxmc.checks.problems import FATAL, Verdict, centred_check
from jaxmc.checks.states import bad_gradient, gradient_checks, infinite_density
from jaxmc.core.fingerprints import Traced
from jaxmc.core.pytrees import PyTree, one_blas_thread
from jaxmc.kernels.repairs import Repairs
from jaxmc.kernels.reparameterized import Blocks
from jaxmc.kernels.tempering.modes import MOST_MODES
from jaxmc.model.findings import Check, Remedy
from jaxmc.model.funnels import funnels_of
from jaxmc.model.starts import bad_start
from jaxmc.run import folding, policy, scouting, whitening
from jaxmc.run.config import Model
from jaxmc.run.executor import Executor
from jaxmc.run.inspector import Inspector
from jaxmc.run.policy import Budget, Finding, Findings, StartOver
from jaxmc.state.effort import Effort
from jaxmc.state.run import Run
from jaxmc.storage.buffers import MemorySink
from jaxmc.storage.store import Checkpoint

# With less work in one evaluation of all chains, even a stalled warm-up is over in about a second.
_WORK_FOR_EARLY_PROBE = 2e5

# Each merged row multiplies one rounding error by its weight. With more rows than this behind
# them, the errors come near to what the probes allow, and so few rows are cheap in float64.
_MOST_MERGED_IN_FLOAT32 = 100_000

# Rounding errors shrink the step, so precision is probed once trajectories are this long, and again
# each time that they have grown by this factor.
_LONG_TRAJECTORY, _PROBING_RATIO = 100.0, 3
# Blocks are dropped once a run with them still needs this many times the work of one without.
_PATIENCE = 2


class Examiner:
    """`verdict` is that on the run as it was when it last reached its goal."""

    def __init__(
        self, executor: Executor, model: Model, budget: Budget, export: Export | None = None
    ) -> None:
        self._export = export
        self._executor, self._model, self._budget = executor, model, budget
        self.inspector = Inspector(executor, model)
        self.verdict: Verdict | None = None
        self._probed_at = _LONG_TRAJECTORY

    def of_model(self) -> Findings:
        """What is plain before anything is compiled."""
        is_coarse = self._executor.setup.merged_rows > _MOST_MERGED_IN_FLOAT32
        if is_coarse and self._budget.may_use_float64:
            return self._findings(Finding("precision", Remedy.FLOAT64))
        return Findings()

    def of_starts(self, positions: PyTree, log_densities: np.ndarray) -> Findings:
        if error := bad_start(self._executor.program.as_written, positions, log_densities):
            # An index out of range may be what made the density NaN.
            indices = self._faults(self.inspector.check_indices(positions), may_refuse=True)
            return self._findings(*indices, Finding("invalid_density", Remedy.FLOAT64, error))
        return Findings()

    def before_first_step(self, run: Run) -> Findings:
        checks = self.inspector.inspect(run, is_settled=False).checks
        return self._findings(*self._faults(checks, may_refuse=True))

    def after_steps(self, run: Run) -> Findings:
        """What the states show with no evaluation, after every chunk."""
        if error := infinite_density(run.states):
            return self._findings(Finding("invalid_density", Remedy.FLOAT64, error))
        # A start may sit on the one point where the gradient is NaN, but the chains soon leave it.
        if error := bad_gradient(self._executor.program.as_written, run.states):
            return self._findings(Finding("nan_gradient", Remedy.NONE, error))
        return self._findings(*self._faults(gradient_checks(run.states), may_refuse=True))

    def after_search(self, run: Run) -> Findings:
        """Whether float32 is too coarse, before a costly tuning is spent on its rounding errors."""
        step_work = self._executor.program.work * self._executor.settings.num_chains
        if not self._budget.may_use_float64 or step_work < _WORK_FOR_EARLY_PROBE:
            return Findings()
        return self._of_precision(run)

    def of_progress(self, run: Run) -> Findings:
        """Why warm-up may be slow: float32 may be too coarse, or other coordinates better."""
        evaluations = Effort.of(run.warmup.effort).recent
        if self._budget.may_use_float64 and evaluations > self._probed_at:
            self._probed_at = _PROBING_RATIO * evaluations
            if (findings := self._of_precision(run)).faults:
                return findings
        return Findings(self._other_maps(run, self._remaining_in_warmup(run)))

    def _remaining_in_warmup(self, run: Run) -> float:
        settings, states = self._executor.settings, run.states
        if not warmup.has_searched(settings, run.warmup):
            return 0.0
        step_work = Effort.of(run.warmup.effort).recent * self._executor.step_work
        ess_per_draw = settings.num_chains / warmup.autocorrelation_time(states)
        steps = warmup.steps_left(settings, run.warmup)
        return policy.remaining_work(step_work, steps, 0, ess_per_draw)

    def _other_maps(self, run: Run, remaining_work: float) -> tuple[Finding, ...]:
        """A finding if the run would end sooner with Gaussian blocks, or without those it has."""
        model, setup, change = self._model, self._executor.setup, None
        # The two are compared by warm-up's estimates, which are alike too hopeful.
        is_just_tuned = run.warmup.round == 1 and not (run.warmup.step or run.moments.count)
        if is_just_tuned and remaining_work > _PATIENCE * model.plain_work:
            change = StartOver(blocks=())
        most_work = whitening.affordable_work(remaining_work, setup.work)
        may_whiten = (
            self._budget.may_change_maps and model.may_whiten and whitening.is_possible(setup)
        )
        if may_whiten and most_work > 0 and 0 < sum(x.work for x in self._blocks) < most_work:
            # The scales in a precision may differ by more than float32 can hold.
            in_float64 = self._budget.may_use_float64 and self.inspector.double is not None
            spent = Effort.of(run.warmup.effort).spent * self._executor.step_work
            change = StartOver(in_float64, None, self._blocks, spent + remaining_work)
        return (Finding("slow", Remedy.OTHER_MAPS, change=change),) if change else ()

    @cached_property
    def _blocks(self) -> Blocks:
        setup, double = self._executor.setup, self.inspector.double
        with self.inspector.in_float64() if double else contextlib.nullcontext():
            return whitening.find_blocks(setup, double or setup.program)

    def _of_precision(self, run: Run) -> Findings:
        faults = self._faults(self.inspector.probe(run.states), may_refuse=False)
        return self._findings(*(x for x in faults if x.remedy is Remedy.FLOAT64))

    def once_settled(self, run: Run, may_refuse: bool) -> tuple[Run, Findings]:
        """The run with all checks made, and at the end of warm-up with other modes looked for."""
        run = self.inspector.inspect(run)
        faults = self._faults(run.checks, may_refuse)
        findings = self._findings(*faults)
        starts_over = self._budget.may_use_float64 and findings.kinds(Remedy.FLOAT64)
        if not run.warmup.is_done or starts_over or any(fault.error for fault in faults):
            return run, findings
        if slow := self._other_maps(run, self._remaining_in_warmup(run)):
            return run, self._findings(*faults, *slow)
        executor, earlier = self._executor, self._model.seeds
        if sightings := scouting.scout(executor, run, earlier):
            sightings = folding.without_copies(executor, run, sightings)
            seeds = sightings.seeds(earlier, executor.setup.spec.crosses_modes)
            if seeds is not None and seeds[0].shape[-1] <= MOST_MODES:
                faults.append(
                    Finding("other_mode", Remedy.NEW_STARTS, change=StartOver(seeds=seeds))
                )
        return scouting.with_sightings(executor, run, sightings), self._findings(*faults)

    def of_draws(self, run: Run, sink: MemorySink | Checkpoint | None) -> tuple[Run, Findings]:
        """What is found now is reported and not raised, so that the draws are not lost."""
        run, count = self.inspector.inspect(run), int(run.moments.count)
        with one_blas_thread():
            verdict = self._explained(run, read_draws := lambda: sink and sink.contents(count)[0])
            verdict, shortfall = self._with_export_judged(verdict, read_draws)
            self.verdict = verdict
            run = verdict.run
            findings = self._findings(*(Finding(x.kind, x.remedy) for x in verdict.problems))
        if count >= self._budget.most:
            return run, findings
        # A retry takes about as long as the run has, and may well not mend it.
        is_troubled = bool(findings.kinds(Remedy.WARM_UP, Remedy.ONE_MORE_TUNING))
        remaining_work = (1 + is_troubled) * policy.remaining_work(
            verdict.evaluations * self._executor.step_work,
            is_troubled * 2 * self._executor.settings.num_warmup,
            0 if is_troubled else count,
            max(verdict.least_ess(), 1) / count,
        )
        return run, replace(
            findings,
            faults=findings.faults + self._other_maps(run, remaining_work),
            ess=verdict.least_ess(),
            counts_tails=verdict.has_read_draws(),
            evaluations=verdict.evaluations,
            has_long_tails=bool(verdict.has_long_tails().any()),
            are_tails_tameable=verdict.has_tameable_tails(),
            is_split=verdict.is_split(),
            shortfall=shortfall,
        )

    def _with_export_judged(self, verdict: Verdict, read_draws: ReadDraws) -> tuple[Verdict, float]:
        """Chains that have not mixed, or are in several copies of a mode, already say so."""
        is_unmixed = any(
            x.remedy in (Remedy.WARM_UP, Remedy.MORE_DRAWS) or x.kind == symmetry.SYMMETRY
            for x in verdict.problems
        )
        if self._export is None or is_unmixed:
            return verdict, 0.0
        check, shortfall = self._export.judge(read_draws(), verdict.least_ess())
        if check.severity <= 1:
            return verdict, 0.0
        run = replace(verdict.run, checks=(*verdict.run.checks, check))
        return Verdict(run, verdict.settings, verdict.layout, read_draws), shortfall

    def _explained(self, run: Run, read_draws: ReadDraws) -> Verdict:
        """The verdict, once the model has been asked what may be behind the problems."""
        executor = self._executor
        verdict = Verdict(run, executor.settings, executor.layout, read_draws)
        kinds, checks = {problem.kind for problem in verdict.problems}, run.checks
        if symmetry.is_named(run.checks):
            # Chains that were folded too soon have since mixed the copies by themselves.
            if not verdict.has_excused_rows and folding.parting_symmetries(executor, run):
                run = folding.with_symmetries_named(run, [])
        elif "chains_disagree" in kinds and (found := folding.parting_symmetries(executor, run)):
            run = folding.with_symmetries_named(run, found)
        if kinds & {"divergences", "sticky_chains"} and (names := self._left_centred(run)):
            run = replace(run, checks=(*run.checks, centred_check(names)))
        is_same = run.checks is checks
        return verdict if is_same else Verdict(run, executor.settings, executor.layout, read_draws)

    def _left_centred(self, run: Run) -> list[str]:
        """The hierarchical effects that are written centred, and were sampled so."""
        setup, repairs = self._executor.setup, Repairs.of(run.kernel)
        if not isinstance(setup.program.target.function, Traced):
            return []
        mapped = {*(repairs.funnels or ()), *(x for block in repairs.blocks for x in block.names)}
        funnels = funnels_of(setup.program.target, setup.position)
        return [
            x.name for x in funnels if not (x.group.effect or x.group.family or x.name in mapped)
        ]

    def _faults(self, checks: PyTree, may_refuse: bool) -> list[Finding]:
        """The failed checks, with those that stop a run first."""
        failed: list[Check] = [check for check in checks if check.severity > 1]
        fatal = [check.problem for kind in FATAL for check in failed if check.kind == kind]
        refusals = [
            Finding(
                x.kind, x.remedy, (IndexError if x.kind == "bad_index" else ValueError)(x.message)
            )
            for x in (fatal if may_refuse else ())
        ]
        return refusals + [Finding(check.kind, check.problem.remedy) for check in failed]

    def _findings(self, *faults: Finding) -> Findings:
        """Float64 is no remedy for a model that cannot be traced in it."""
        wants_float64 = any(fault.remedy is Remedy.FLOAT64 for fault in faults)
        if wants_float64 and self._budget.may_use_float64 and self.inspector.double is None:
            faults = tuple(
                x._replace(remedy=Remedy.NONE) if x.remedy is Remedy.FLOAT64 else x for x in faults
            )
        return Findings(faults)
