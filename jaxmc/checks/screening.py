"""Pick out, from many runs at once, those in which the verdict would find nothing.

A verdict takes milliseconds, which is longer than a small fit does. So the numbers of all runs are
laid out as the rows of one, and put to the same tests of mixing. This only ever clears a run: any
that shows the least sign of a problem gets its own verdict.
"""

from dataclasses import dataclass

import jax
import numpy as np

from jaxmc.checks.effective_draws import LEAST_ESS, bulk_and_tail_ess
from jaxmc.checks.mixing import Mixing
from jaxmc.checks.problems import LEAST_STICKY_SHARE, MOST_DIVERGENT, MOST_NAN
from jaxmc.checks.reading import REMARKED_SHARE
from jaxmc.core.pytrees import PyTree, instances, leaf_names
from jaxmc.diagnostics.batches import map_columns
from jaxmc.kernels.base import Judge
from jaxmc.state.layout import Layout
from jaxmc.state.moments import Moments
from jaxmc.state.run import Run, Settings


@dataclass(frozen=True)
class _JoinedMixing(Mixing):
    num_runs: int

    @property
    def level(self) -> float:
        return super().level * self.num_runs


def are_beyond_doubt(runs: Run, settings: Settings, layout: Layout, draws: PyTree) -> np.ndarray:
    """A flag for each of these runs, whose leaves and draws are led by the run."""
    count, total = len(runs.iteration), runs.moments.merged
    if settings.num_chains < Mixing.FEW_CHAINS or layout.circles or instances(runs.kernel, Judge):
        return np.zeros(count, bool)
    with np.errstate(all="ignore"):
        signs = [
            *(check.severity > 1 for check in runs.checks),
            runs.warmup.lost_to_mode,
            total.deviance == 0,
            np.diff(np.sort(total.mean)) == 0,
            *_signs_in_mixing(runs, settings),
            *_signs_in_stats(total.stats, layout),
        ]
        for leaf in jax.tree.leaves(draws):
            signs.append(~(map_columns(bulk_and_tail_ess, np.moveaxis(leaf, 0, 2)) >= LEAST_ESS))
    return ~np.any([np.reshape(sign, (count, -1)).any(1) for sign in signs], 0)


def _signs_in_mixing(runs: Run, settings: Settings) -> list[np.ndarray]:
    def joined(moments: Moments) -> Moments:
        parts = (moments.mean, moments.deviance, moments.stats)
        rows = (np.float64(part).reshape(-1, settings.num_chains) for part in parts)  # type: ignore[call-overload]
        return Moments(moments.count[0], *rows)

    total, early = joined(runs.moments.merged), joined(runs.moments.early)
    mixing = _JoinedMixing(total, early, settings, len(runs.iteration))
    return [
        ~np.isfinite(mixing.variance),
        mixing.ess(mixing.level) < LEAST_ESS,
        mixing.drifts(),
        mixing.differs(),
        mixing.remembers_start(),
        mixing.strays(),
        mixing.has_long_tails(share=REMARKED_SHARE),
    ]


def _signs_in_stats(means: np.ndarray, layout: Layout) -> list[np.ndarray]:
    """`means` are shaped (run, number, chain)."""
    tests = {
        "acceptance": lambda x: x.min(1) <= LEAST_STICKY_SHARE * np.median(x, 1),
        "stuck": lambda x: x > 0,
        "diverging": lambda x: x.mean(1) > MOST_DIVERGENT,
        "nan_proposal": lambda x: x.mean(1) > MOST_NAN,
    }
    names = [name.rpartition(".")[2] for name in leaf_names(layout.stats.tree)]
    pairs = zip(names, layout.stats.spans, strict=True)
    return [tests[name](means[:, span].mean(1)) for name, span in pairs if name in tests]
