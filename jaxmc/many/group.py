"""Some fits that were run alike, as one tree of arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, on_host, take
from jaxmc.kernels.base import Kernel
from jaxmc.model.findings import Problem
from jaxmc.run.result import Result, overlaid
from jaxmc.storage.schema import Saved


class Group(NamedTuple):
    """The leaves of its run and of what is `stored` are led by the fit.

    Fits that could not be run have nothing `saved`. `kernel` is the one that they were given.
    """

    indices: np.ndarray
    problems: list[tuple[Problem, ...]]
    saved: Saved | None = None
    stored: PyTree = None
    kernel: Kernel | None = None

    @staticmethod
    def of_one(index: int, result: Result, kernel: Kernel | None) -> "Group":
        run, stored = jax.tree.map(lambda x: x[None], on_host((result.run, result.stored)))
        saved = Saved(run, result.settings, result.layout)
        return Group(np.array([index]), [result.problems], saved, stored, kernel)

    @staticmethod
    def joined(groups: Sequence["Group"]) -> "Group":
        first = groups[0]
        assert first.saved is not None
        trees = [(x.indices, x.saved and x.saved.run, x.stored) for x in groups]
        indices, run, stored = jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
        problems = [found for group in groups for found in group.problems]
        return Group(indices, problems, first.saved._replace(run=run), stored, first.kernel)

    def where(self, flags: np.ndarray) -> "Group":
        if flags.all():
            return self
        saved = self.saved and self.saved._replace(run=take(self.saved.run, flags))
        problems = [self.problems[row] for row in np.flatnonzero(flags)]
        return Group(self.indices[flags], problems, saved, take(self.stored, flags), self.kernel)

    def without_draws(self) -> "Group":
        if self.saved is None:
            return self
        settings = replace(self.saved.settings, stores_draws=False)
        return self._replace(saved=self.saved._replace(settings=settings), stored=None)

    def arrays(self) -> tuple[PyTree, dict[str, Any], PyTree, PyTree]:
        """The draws, stats, means and standard deviations, as a `Result` has them."""
        assert self.saved is not None
        run, _, layout = self.saved
        totals = [take(run.moments, row).total for row in range(len(self.indices))]
        with np.errstate(all="ignore"):
            moments = [layout.mean_and_std(*total.pooled()) for total in totals]
        mean, std = jax.tree.map(lambda *leaves: np.stack(leaves), *moments)
        draws, per_draw = self.stored or (None, {})
        stats = layout.stats.unravel(np.stack([total.stats.T for total in totals]))
        return draws, overlaid(stats, per_draw) | {"restarts": run.warmup.restarts}, mean, std
