"""How long to sample."""

import math
from dataclasses import dataclass

from jaxmc.checks.problems import Verdict

#: What a run of default length aims for, which puts a mean within 1% of a standard deviation.
DEFAULT_ESS = 12_000
#: How many times its first length a run of default length may grow to.
DEFAULT_GROWTH = 8
#: The most memory that a run of default length may fill with draws.
DEFAULT_BYTES = 1e9

# A few chains that arrive late look like heavy tails.
_CURED_BY_WARMUP = {
    "drift",
    "chains_disagree",
    "frozen_chains",
    "sticky_chains",
    "improper",
    "heavy_tails",
    "divergences",
    "stuck_ladder",
    "late_mode",
}
_CURED_BY_DRAWS = {"low_ess", "few_round_trips"}


@dataclass(frozen=True)
class Goal:
    """Take `num_draws`, then more, up to `most_draws`, until every ESS reaches `ess`.

    If `may_discard`, draws that had not converged count as warm-up.
    """

    num_draws: int
    most_draws: int
    ess: float = 0.0
    seconds: float = math.inf
    may_discard: bool = False

    def next_length(self, verdict: Verdict) -> tuple[int, bool] | None:
        """The length to go on to and whether to discard the draws so far, or None to stop."""
        count = int(verdict.total.count)
        if count >= self.most_draws:
            return None
        kinds = {problem.kind for problem in verdict.problems}
        ess = verdict.ess().min(initial=math.inf)
        if self.may_discard and kinds & _CURED_BY_WARMUP:
            return min(2 * count, self.most_draws), True
        if self.may_discard and kinds & _CURED_BY_DRAWS:
            return min(2 * count, self.most_draws), False
        if not ess < self.ess and math.isfinite(self.ess):
            return None
        growth = min(max(1.1 * self.ess / max(ess, 1), 1.25), 4) if math.isfinite(self.ess) else 2
        return min(math.ceil(growth * count), self.most_draws), False
