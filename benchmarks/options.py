"""What the command line tells every suite."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.models import Model, posteriordb

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    posteriordb: Path | None
    references: Path
    only: tuple[str, ...]
    quick: bool
    keys: int | None

    def select(self, cases: Mapping[str, T]) -> dict[str, T]:
        return {name: case for name, case in cases.items() if not self.only or name in self.only}

    def posteriors(self) -> dict[str, Model]:
        """The selected posteriordb models, or none if no folder was given."""
        if self.posteriordb is None:
            print("Skipped the real posteriors: pass --posteriordb PATH.\n")
            return {}
        return self.select(posteriordb.load(self.posteriordb))
