"""What a run does next. `decide` holds the whole policy, and is a pure function of plain numbers.

Each finding carries its own remedy, and the policy says which remedy comes first and what may be
spent on it. Cost is the work that a trace shows, never a time, so one key gives one answer.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxmc.model.findings import Remedy

#: What a cheap run of default length aims for, which puts a mean within 1% of a standard deviation.
DEFAULT_ESS = 12_000
#: What every run of default length goes on to. It puts a mean within 3%.
SUFFICIENT_ESS = 1300
# A run whose draws stay in doubt gains nothing from more precision than this.
_DOUBTFUL_ESS = 600
#: Draws beyond that may cost this much in all, which is about a quarter of compiling a small model.
SPARE_WORK = 5e8
# Draws that may tame a long tail are worth this much, and more if the tail is a problem.
_WORK_FOR_LONG_TAILS, _WORK_FOR_HEAVY_TAILS = 3e9, 1.2e10
# A goal is raised by a factor between these. Less would mean many verdicts, and more would trust a
# rough estimate too far.
_LEAST_GROWTH, _MOST_GROWTH = 1.25, 4
# A run that has cost less than compiling does retries at twice its length. Any other gets one
# shorter retry, which is given up once it is on course to cost this many times all before it.
_CHEAP_WORK, _RETRY_RATIO = 1e10, 1.5
# A warm-up that has not settled in two rounds gets more only until it has cost this much.
_MOST_WARMUP_WORK = 1e11
# Trajectories this long are near their usual limit, so a retry could not make their steps finer.
_PINNED_EVALUATIONS = 500
# Over fewer draws than this, a chain that is slow to leave a shelf looks settled in a mode.
_DRAWS_TO_SHOW_SPLIT = 200


class Status(NamedTuple):
    """Where a run stands.

    Attributes:
        is_warm: Whether warm-up is over.
        rounds: The rounds of warm-up that it has finished.
        num_draws: The draws that each chain has.
        goal: The number of draws that it is on its way to.
        can_retune: Whether another round of warm-up is allowed, and has anything to tune.
        has_time: Whether `max_seconds` allows going on.
        has_time_to_retry: Whether it allows replacing the draws.
        spent: The work of all its steps so far.
        is_between_rounds: Whether a round of warm-up has ended and the next has not begun.
        retry_work: If it is replacing its draws, what that is on course to cost.
        work_before_retry: What it had spent before that.
    """

    is_warm: bool
    rounds: int
    num_draws: int
    goal: int
    can_retune: bool = True
    has_time: bool = True
    has_time_to_retry: bool = True
    spent: float = 0.0
    is_between_rounds: bool = False
    retry_work: float = 0.0
    work_before_retry: float = 0.0


class Finding(NamedTuple):
    """Something wrong. If it has an `error`, the run cannot go on unless the remedy is applied.

    A remedy that starts over needs the `change` to start with.
    """

    kind: str
    remedy: Remedy
    error: Exception | None = None
    change: "StartOver | None" = None


@dataclass(frozen=True)
class Findings:
    """What the checks have found. The figures are known once the run has reached its goal.

    Attributes:
        faults: All that is wrong.
        ess: The least effective sample size of any number.
        counts_tails: Whether that allows for the tails, or is the ESS of a mean.
        evaluations: How often a step evaluates the model.
        has_long_tails: Whether some standard deviation is known poorly.
        are_tails_tameable: Whether more draws would settle it.
        is_split: Whether the chains are in separate modes, which no more steps will join.
        shortfall: By what factor more draws would let an export pass ArviZ's checks.
    """

    faults: tuple[Finding, ...] = ()
    ess: float = math.inf
    counts_tails: bool = True
    evaluations: float = 1.0
    has_long_tails: bool = False
    are_tails_tameable: bool = False
    is_split: bool = False
    shortfall: float = 0.0

    def kinds(self, *remedies: Remedy) -> list[str]:
        return sorted({fault.kind for fault in self.faults if fault.remedy in remedies})


@dataclass(frozen=True)
class Budget:
    """What a call allows. It takes `first` draws, then more, up to `most`, to reach an `ess`.

    Attributes:
        usual: The length of a default run whose draws are cheap, or 0 if the caller chose. Only
            a default run mends its problems, and settles for less where draws are costly.
        work: That of one evaluation by all chains, times the steps in a draw.
        may_use_float64: Whether the run may start over in float64.
        may_move_starts: Whether it may start over with chains in other modes.
        may_change_maps: Whether it may start over with Gaussian blocks, or without.
    """

    first: int
    most: int
    ess: float = 0.0
    usual: int = 0
    work: float = 1.0
    may_use_float64: bool = False
    may_move_starts: bool = False
    may_change_maps: bool = False


class WarmUp(NamedTuple):
    """Go on with warm-up, or begin another round. Any draws stay until it has ended.

    A round that `is_short` skips most of its search. One `with_local_steps` changes the kernel.
    """

    goal: int
    reason: str = ""
    is_short: bool = False
    with_local_steps: bool = False


class Draw(NamedTuple):
    """Draw until each chain has `goal`. If `afresh`, the draws so far count as warm-up."""

    goal: int
    reason: str = ""
    afresh: bool = False


class StartOver(NamedTuple):
    """Begin again in float64, from `seeds`, which has a position in each mode, or with `blocks`.

    `plain_work` is what the run would take without those.
    """

    in_float64: bool = False
    seeds: Any = None
    blocks: Any = None
    plain_work: float = math.inf

    @property
    def reason(self) -> str:
        if self.blocks is not None:
            return "Gaussian blocks" if self.blocks else "blocks did not help"
        return "float64" if self.in_float64 else "other modes"


class GiveUp(NamedTuple):
    """End a retry, and keep the draws from before it."""


class Refuse(NamedTuple):
    error: Exception


class Stop(NamedTuple):
    """A run that is not `finished` has run out of time, and can be resumed."""

    finished: bool = True


Action = WarmUp | Draw | StartOver | GiveUp | Refuse | Stop


def decide(run: Status, findings: Findings, budget: Budget) -> Action:
    """The next thing to do."""
    if interruption := _interruption(run, findings, budget):
        return interruption
    is_at_goal = run.is_warm and run.num_draws >= run.goal
    if not is_at_goal:
        if not run.has_time:
            return Stop(finished=False)
        if run.retry_work > _RETRY_RATIO * run.work_before_retry + _CHEAP_WORK:
            return GiveUp()
        return Draw(run.goal) if run.is_warm else _warming(run)
    further = _further(run, findings, budget) if run.num_draws < budget.most else None
    if further is None:
        return Stop()
    replaces_draws = isinstance(further, WarmUp) or further.afresh
    if not run.has_time or (replaces_draws and not run.has_time_to_retry):
        return Stop(finished=False)
    return further._replace(goal=min(further.goal, budget.most))


def _warming(run: Status) -> WarmUp | Draw:
    if not run.is_between_rounds:
        return WarmUp(run.goal)
    if run.rounds > 1 and run.spent > _MOST_WARMUP_WORK:
        return Draw(run.goal, afresh=True)
    return WarmUp(run.goal, is_short=run.spent > _CHEAP_WORK)


def _interruption(run: Status, findings: Findings, budget: Budget) -> Refuse | StartOver | None:
    """What cannot wait for the run to reach its goal."""
    errors = [fault for fault in findings.faults if fault.error]
    # A fault of the model comes first, since it may be what makes float32 look too coarse.
    if fatal := [fault.error for fault in errors if fault.error and fault.remedy is Remedy.NONE]:
        return Refuse(fatal[0])
    if budget.may_use_float64 and findings.kinds(Remedy.FLOAT64):
        return StartOver(in_float64=True)
    if errors and errors[0].error:
        return Refuse(errors[0].error)
    for fault in findings.faults:
        if fault.remedy is Remedy.NEW_STARTS and budget.may_move_starts and not run.num_draws:
            return fault.change
        if fault.remedy is Remedy.OTHER_MAPS and budget.may_change_maps and run.has_time_to_retry:
            return fault.change
    return None


def _further(run: Status, findings: Findings, budget: Budget) -> WarmUp | Draw | None:
    """How to go on from the goal, or None if more steps are not needed or would mend nothing."""
    if not budget.usual:
        return _towards_ess(run, findings, budget.ess)
    work_per_draw = budget.work * findings.evaluations
    spare_draws = SPARE_WORK / work_per_draw
    if _LEAST_GROWTH * run.num_draws < (usual := min(budget.usual, spare_draws)):
        return Draw(int(usual))
    if findings.is_split and run.num_draws >= _DRAWS_TO_SHOW_SPLIT:
        return None
    if mending := _mending(run, findings, budget, work_per_draw):
        return mending
    if findings.shortfall > 1:
        return Draw(_grown(run, findings.shortfall), "R-hat")
    # The ESS of a long-tailed variable grows too erratically to be chased.
    affordable = 0 if findings.has_long_tails else findings.ess * spare_draws / run.num_draws
    # The ESS of a tail may be half that of a mean.
    is_doubtful = findings.kinds(Remedy.WARM_UP, Remedy.ONE_MORE_TUNING)
    sufficient = (_DOUBTFUL_ESS if is_doubtful else SUFFICIENT_ESS) * (
        1 if findings.counts_tails else 2
    )
    return _towards_ess(run, findings, min(max(affordable / _LEAST_GROWTH, sufficient), budget.ess))


def _mending(
    run: Status, findings: Findings, budget: Budget, work_per_draw: float
) -> WarmUp | Draw | None:
    twice = 2 * run.num_draws
    is_first_try = run.rounds < 2 and run.num_draws < 2 * budget.usual
    may_refine = is_first_try and findings.evaluations < _PINNED_EVALUATIONS
    retuning = (Remedy.WARM_UP, Remedy.ONE_MORE_TUNING) if may_refine else (Remedy.WARM_UP,)
    is_cheap = run.spent < _CHEAP_WORK
    if (reason := ", ".join(findings.kinds(*retuning))) and (is_cheap or not run.work_before_retry):
        goal = twice if is_cheap else run.num_draws
        if not run.can_retune:
            return Draw(goal, reason, afresh=True)
        return WarmUp(goal, reason, not is_cheap, bool(findings.kinds(Remedy.ONE_MORE_TUNING)))
    if reason := ", ".join(findings.kinds(Remedy.MORE_DRAWS)):
        return Draw(twice, reason)
    worth = _WORK_FOR_HEAVY_TAILS if findings.kinds(Remedy.SPARE_DRAWS) else _WORK_FOR_LONG_TAILS
    if findings.are_tails_tameable and twice * work_per_draw <= worth:
        return Draw(twice, "long tails")
    return None


def remaining_work(
    step_work: float, warmup_steps: int, num_draws: int, ess_per_draw: float
) -> float:
    """What a run is on course to spend before it has enough effective draws.

    `step_work` is that of a step by all chains, and `ess_per_draw` what a draw by all adds.
    """
    return step_work * (warmup_steps + max(SUFFICIENT_ESS / ess_per_draw - num_draws, 0))


def _towards_ess(run: Status, findings: Findings, wanted: float) -> Draw | None:
    if math.isinf(wanted):
        return Draw(2 * run.num_draws)
    if not findings.ess < wanted:
        return None
    goal = _grown(run, wanted / max(findings.ess, 1))
    return Draw(goal, f"ESS {findings.ess:,.0f} of {wanted:,.0f}")


def _grown(run: Status, shortfall: float) -> int:
    # A tenth more than the estimate asks for saves most second extensions.
    return math.ceil(min(max(1.1 * shortfall, _LEAST_GROWTH), _MOST_GROWTH) * run.num_draws)
