"""Whether a run has shown that it holds enough effective draws.

The spread of the chains' means gives every number an effective sample size (ESS) for nothing, but
only a rough one. So the draws of the numbers that it leaves in doubt are analysed as the summary
analyses them. A number passes on that figure or, failing it, on a lower confidence limit.
"""

from collections.abc import Callable
from functools import cached_property

import jax
import numpy as np

from jaxmc.checks.mixing import Mixing
from jaxmc.core.pytrees import PyTree
from jaxmc.diagnostics import formulas
from jaxmc.diagnostics.batches import map_columns
from jaxmc.diagnostics.columns import Columns
from jaxmc.state.layout import Layout, unwrapped

#: The ESS that a summary needs (Vehtari et al. 2021).
LEAST_ESS = 400
#: With fewer chains than this, their means are too rough to say when to stop.
SEVERAL_CHAINS = 64
#: Short chains exceed the usual 1.01 by chance. With enough effective draws they stay below this.
MOST_RANKED_RHAT = 1.1
# The ESS of a tail is seldom under a tenth of that of the mean.
_BEYOND_DOUBT = 10 * LEAST_ESS
# The confidence of the lower limit. Every number must pass, so it needs no allowance for how many.
_CONFIDENCE = 0.99
# A chain that never leaves this outer share of all draws does not agree with the rest.
_TAIL = 0.05
# The draws of this many numbers are analysed at a time, the worst first.
_BATCH = 32
# While the least ESS is below the first figure, a run that stopped might leave some other number
# short of its goal. So up to this many draws in all are read, though none is in doubt of failing.
_NEAR_GOAL, _MOST_READ_IN_DOUBT = 5 * LEAST_ESS, 6e5

#: Gives the draws, or None if they were not kept. They may be on disk, so it is called at need.
ReadDraws = Callable[[], PyTree]


def bulk_and_tail_ess(columns: Columns) -> np.ndarray:
    """The lesser of the two. A discrete variable may have no tail."""
    return np.fmin(formulas.ess_bulk(columns), formulas.ess_tail(columns))


class EffectiveDraws:
    """Its arrays have an entry for each row of the layout. Rows that are `excused` pass."""

    def __init__(
        self, mixing: Mixing, layout: Layout, read_draws: ReadDraws, excused: np.ndarray
    ) -> None:
        self._mixing, self._layout, self._read_draws = mixing, layout, read_draws
        self._num_chains = mixing.settings.num_chains
        self._is_constant = ((mixing.variance == 0) | excused)[: layout.num_rows]

    def _from_moments(self, level: float = 0.5) -> np.ndarray:
        if self._num_chains == 1:
            return np.where(self._is_constant, np.inf, 0.0)
        ess = self._mixing.ess(level)[: self._layout.num_rows]
        return np.where(self._is_constant, np.inf, np.nan_to_num(ess, posinf=np.inf))

    @cached_property
    def _lower_limit(self) -> np.ndarray:
        return self._from_moments(_CONFIDENCE)

    def _worst_first(self) -> np.ndarray:
        """The rows that are in doubt, by the worse of their ranks for the mean and the variance."""
        variance_error = self._mixing.variance_error()[: self._layout.num_rows]
        ranks = [np.argsort(np.argsort(x)) for x in (self._lower_limit, -variance_error)]
        order = np.argsort(np.minimum(*ranks))
        is_doubtful = (self._lower_limit < _BEYOND_DOUBT) | (self._num_chains < Mixing.FEW_CHAINS)
        return order[(is_doubtful & ~self._is_constant)[order]]

    @cached_property
    def _from_draws(self) -> np.ndarray:
        """The summary's ESS and R-hat, as two rows. They are NaN where it was not needed."""
        figures = np.full((2, self._layout.num_rows), np.nan)
        rows = self._worst_first()
        if not (rows.size and self._mixing.total.count) or (draws := self._read_draws()) is None:
            return figures
        mean, _ = self._layout.mean_and_std(*self._mixing.total.pooled())
        leaves = jax.tree.leaves(unwrapped(draws, self._layout, mean))
        num_read = 0
        # One number that falls short settles the verdict.
        while rows.size and not (figures[0] < LEAST_ESS).any():
            batch, rows = rows[:_BATCH], rows[_BATCH:]
            batch = batch[np.argsort(self._layout.numbers[batch], stable=True)]
            figures[:, batch] = map_columns(self._diagnose, self._columns(leaves, batch))
            num_read += len(batch) * self._mixing.total.count * self._num_chains
            may_be_least = np.nanmin(figures[0], initial=np.inf) < _NEAR_GOAL
            if not may_be_least or num_read > _MOST_READ_IN_DOUBT:
                rows = rows[self._lower_limit[rows] < LEAST_ESS]
        return figures

    def agree_in_ranks(self, rows: np.ndarray) -> np.ndarray:
        """For each of these rows, whether its ranks show that the chains agree."""
        if (columns := self._plain_columns(rows)) is None:
            return np.zeros(len(rows), bool)
        ess, rhat = map_columns(lambda x: (formulas.ess_bulk(x), formulas.rhat(x)), columns)
        # One chain among many, in a mode of its own, hardly shows in R-hat.
        low, high = np.quantile(columns, (_TAIL, 1 - _TAIL), (0, 1))
        is_in_bulk = ((columns.max(1) >= low) & (columns.min(1) <= high)).all(0)
        return (ess >= LEAST_ESS) & (rhat < MOST_RANKED_RHAT) & is_in_bulk

    def late_chains(self, rows: np.ndarray) -> np.ndarray:
        """The chains whose way in from their first draw makes most of these rows' spread.

        An excursion into a heavy tail seldom covers the first draw, and hardly ever in most rows.
        """
        if (columns := self._plain_columns(rows[:_BATCH])) is None:
            return np.zeros(0, int)
        low, middle, high = np.quantile(columns, (_TAIL, 0.5, 1 - _TAIL), (0, 1))
        is_on_its_way = np.logical_and.accumulate((columns < low) | (columns > high), 1)
        is_on_its_way &= ~is_on_its_way[:, -1:]  # A chain that never comes in is not late.
        squares = np.square(columns - middle, dtype=float)
        shares = np.median((squares * is_on_its_way).sum(1) / squares.sum((0, 1)), 1)
        return np.flatnonzero((shares > shares.max() / 10) & (shares.sum() > 0.5))

    def are_positive(self, rows: np.ndarray) -> bool:
        columns = self._plain_columns(rows)
        return columns is not None and bool((columns > 0).all())

    def _plain_columns(self, rows: np.ndarray) -> np.ndarray | None:
        is_plain = rows.size and rows.max() < self._layout.kept.size
        draws = self._read_draws() if is_plain else None
        return None if draws is None else self._columns(jax.tree.leaves(draws), rows)

    def _columns(self, leaves: list[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """The draws of these rows, which are in the order of their numbers."""
        numbers, columns = self._layout.numbers[rows], []
        for leaf, span in zip(leaves, self._layout.kept.spans, strict=True):
            own = numbers[(numbers >= span.start) & (numbers < span.stop)] - span.start
            if own.size:
                columns.append(np.asarray(leaf).reshape(*leaf.shape[:2], -1)[..., own])
        return np.concatenate(columns, -1)

    def _diagnose(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        ess = bulk_and_tail_ess(columns)
        has_few_chains = self._num_chains < Mixing.FEW_CHAINS
        return ess, formulas.rhat(columns) if has_few_chains else columns.undefined()

    @property
    def ranked_rhat(self) -> np.ndarray:
        """Rank-normalised R-hat where the chains are too few for their means to tell, or NaN."""
        return self._from_draws[1]

    @property
    def estimate(self) -> np.ndarray:
        """The best estimate of each ESS. It is infinite for a constant."""
        analysed = self._from_draws[0]
        return np.where(np.isnan(analysed), self._from_moments(), analysed)

    @property
    def is_analysed(self) -> bool:
        return not np.isnan(self._from_draws[0]).all()

    @property
    def least(self) -> float:
        """The least ESS of any number. The least of many rough estimates would be far too low."""
        if self.is_analysed and self._num_chains < SEVERAL_CHAINS:
            return float(np.nanmin(self._from_draws[0]))
        return float(self.estimate.min(initial=np.inf))

    @property
    def is_unproven(self) -> np.ndarray:
        """Where there is no evidence of enough effective draws."""
        analysed = self._from_draws[0]
        # The chains' means also show slow modes that the draws' autocorrelations miss.
        is_refuted = self._from_moments(self._mixing.level) < LEAST_ESS
        is_refuted &= self._num_chains >= Mixing.FEW_CHAINS
        if (analysed < LEAST_ESS).any():
            return is_refuted | (analysed < LEAST_ESS)
        return is_refuted | (np.isnan(analysed) & (self._lower_limit < LEAST_ESS))
