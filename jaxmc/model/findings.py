"""What a check finds: as numbers inside a compiled program, and as words for the user."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from jaxmc.core.pytrees import AnyArray, pytree, static

#: What to advise for separated modes. SMC does best, but needs a prior that can be drawn from.
FOR_MODES = "jaxmc.smc or, with no proper prior, kernel=jaxmc.tempered(jaxmc.hmc())"


class SamplingWarning(UserWarning):
    """Issued for each problem that a run finds."""


class Remedy(Enum):
    """What a run can do by itself about something that was found."""

    NONE = auto()
    #: Start over in float64.
    FLOAT64 = auto()
    #: Start over with chains in each mode that was found.
    NEW_STARTS = auto()
    #: Start over with Gaussian blocks whitened, or without them again.
    OTHER_MAPS = auto()
    #: Warm up for longer, and replace the draws.
    WARM_UP = auto()
    #: The same, but once and with local steps. If that does not mend it, it is the model's.
    ONE_MORE_TUNING = auto()
    #: Take more draws.
    MORE_DRAWS = auto()
    #: Take more draws while they are affordable, since they may not help.
    SPARE_DRAWS = auto()


@dataclass(frozen=True)
class Problem:
    """Something that makes a result doubtful. `batch` indexes the data set of a mapped run."""

    kind: str
    message: str
    batch: tuple[int, ...] = ()
    remedy: Remedy = field(default=Remedy.NONE, repr=False, compare=False, kw_only=True)

    def in_batch(self, index: tuple[int, ...]) -> "Problem":
        """The problem as that of one data set among many."""
        message = f"Data set {', '.join(map(str, index))}: {self.message}"
        return replace(self, message=message, batch=index)

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@pytree(stored_as="check")
class Check:
    """A test of the user's model or kernel, failed if any chain's `severity` exceeds 1.

    `message` may have a place for the figure, as in `"off by {size:.3g}"`. `kind` is that of the
    problem that a failure becomes where no error can be raised.
    """

    severity: AnyArray
    size: AnyArray
    message: str = static()
    kind: str = static(default="failed_check")

    @property
    def problem(self) -> Problem:
        remedy = Remedy.FLOAT64 if self.kind == "precision" else Remedy.NONE
        return Problem(self.kind, self.message.format(size=float(self.size)), remedy=remedy)
