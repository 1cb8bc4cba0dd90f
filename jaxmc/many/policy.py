"""Which fits get a further attempt, and of what kind. It is a pure function of their problems."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxmc.checks.problems import FATAL
from jaxmc.model.findings import Problem, Remedy

#: Each level of effort takes this many times the steps for a draw, and twice the warm-up.
THINNING_GROWTH = 3
_MOST_LEVEL = 2
_MENDED_BY_STEPS = (Remedy.WARM_UP, Remedy.ONE_MORE_TUNING, Remedy.MORE_DRAWS, Remedy.SPARE_DRAWS)
_OF_MODES = {"other_mode", "lost_mode"}
# What `sample` may mend by starting over in other modes or coordinates, or by longer trajectories.
_MENDED_ALONE = {*_OF_MODES, "chains_disagree", "low_ess"}


class Attempt(NamedTuple):
    """How a fit is run. One that `is_alone` is a call of `sample`, and any other is in a tile."""

    is_alone: bool = False
    is_double: bool = False
    level: int = 0


def next_attempt(
    last: Attempt, problems: Sequence[Problem], may_use_float64: bool
) -> Attempt | None:
    """What to try for a fit that has these problems, or None if nothing would mend them."""
    kinds, remedies = {x.kind for x in problems}, {x.remedy for x in problems}
    if Remedy.FLOAT64 in remedies and may_use_float64 and not last.is_double:
        return last._replace(is_double=True)
    if kinds.intersection(FATAL):
        return None
    may_cross = bool(kinds & _OF_MODES) and not last.is_alone
    if last.level < _MOST_LEVEL and (may_cross or remedies.intersection(_MENDED_BY_STEPS)):
        return last._replace(level=last.level + 1)
    return last._replace(is_alone=True) if kinds & _MENDED_ALONE and not last.is_alone else None
