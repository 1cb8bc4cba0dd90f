"""The verdict of a test, reached in stages (Gandy and Scott 2020)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

_STAGES = 7
_GROWTH = 4
_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Outcome:
    """What a test found. It is true if the test passed.

    Attributes:
        test: The name of the test.
        passed: Right code fails with probability at most the test's `level`.
        p_value: The smallest of `p_values` times their number, at most 1.
        p_values: One for each statistic, from the last stage.
        motionless: The numbers of the position that the kernel never changed, though they vary.
        num_replicates: How many were used in all stages together.
        ranks: From `calibration`, by statistic, each replicate's rank as a share between 0 and 1.
            They are those of the last stage, and `jaxmc.plot.ranks` shows them.
    """

    test: str
    passed: bool
    p_value: float
    p_values: Mapping[str, float]
    motionless: tuple[str, ...]
    num_replicates: int
    ranks: Mapping[str, np.ndarray] | None = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = [
            f"{self.test} {'passed' if self.passed else 'FAILED'}: p = {self.p_value:.2g} over "
            f"{len(self.p_values)} statistics and {self.num_replicates:,} replicates"
        ]
        if self.motionless:
            names = ", ".join(self.motionless[:_SHOWN]) + ", ..." * (len(self.motionless) > _SHOWN)
            lines.append(
                f"  The kernel never moved {names}. Look for a proposal that is always rejected "
                "or a variable that no step updates."
            )
        elif not self.passed:
            worst = sorted(self.p_values, key=self.p_values.__getitem__)[:_SHOWN]
            width = max(map(len, worst))
            lines += [f"  {name:<{width}}  p = {self.p_values[name]:.2g}" for name in worst]
        return "\n".join(lines)


class Stage(NamedTuple):
    """The findings from one set of fresh replicates."""

    p_values: dict[str, float]
    motionless: tuple[str, ...]
    num_replicates: int
    ranks: dict[str, np.ndarray] | None = None


def in_stages(test: str, run: Callable[[int], Stage], num_replicates: int, level: float) -> Outcome:
    """Repeat a doubtful test on more replicates, which gains power at the same false alarm rate."""
    if not 0 < level < 1:
        raise ValueError(f"level is the chance of a false alarm, between 0 and 1, not {level!r}.")
    threshold = level / _STAGES
    doubt, used = threshold ** (1 / _STAGES), 0
    for index in range(_STAGES):
        stage = run(num_replicates * (_GROWTH if index else 1))
        used += stage.num_replicates
        p_value = min(min(stage.p_values.values()) * len(stage.p_values), 1.0)
        failed = p_value <= threshold or bool(stage.motionless)
        if failed or p_value > doubt + threshold:
            break
        threshold /= doubt
    return Outcome(test, not failed, p_value, stage.p_values, stage.motionless, used, stage.ranks)
