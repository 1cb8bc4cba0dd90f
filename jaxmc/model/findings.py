"""What a check finds: as numbers inside a compiled program, and as words for the user."""

from dataclasses import dataclass

from jax import Array

from jaxmc.core.pytrees import pytree, static


class SamplingWarning(UserWarning):
    """Issued for each problem that a run finds."""


@dataclass(frozen=True)
class Problem:
    """Something that makes a result doubtful. `batch` indexes the data set of a mapped run."""

    kind: str
    message: str
    batch: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@pytree(stored_as="check")
class Check:
    """A test of the user's model or kernel, failed if any chain's `severity` exceeds 1.

    `message` may have a place for the figure, as in `"off by {size:.3g}"`. `kind` is that of the
    problem that a failure becomes where no error can be raised.
    """

    severity: Array
    size: Array
    message: str = static()
    kind: str = static(default="failed_check")

    @property
    def problem(self) -> Problem:
        return Problem(self.kind, self.message.format(size=float(self.size)))
