"""The ranks of a calibration test."""

from typing import Any

import numpy as np
import scipy

from jaxmc.core.variables import require_known
from jaxmc.plot import canvas
from jaxmc.plot.canvas import Axes

_RANKS_PER_BIN, _MOST_BINS, _COVERAGE = 20, 20, 0.99


def ranks(outcome: Any, variable: str | None = None, *, ax: Axes = None) -> Axes:
    """A histogram of the ranks from `testing.calibration`, over the band that holds 99% of bars.

    A slope shows bias, a valley draws that are too narrow, and a hill draws that are too wide.
    `variable` is a name in `outcome.ranks`, and by default the one that is least uniform.
    """
    if not (found := getattr(outcome, "ranks", None)):
        raise TypeError("plot.ranks takes what jaxmc.testing.calibration returned.")
    if variable is None:
        variable = min(found, key=lambda name: scipy.stats.kstest(found[name], "uniform").pvalue)
    require_known([variable], found, "variable")
    values = found[variable]
    bins = int(np.clip(len(values) // _RANKS_PER_BIN, 2, _MOST_BINS))
    counts, edges = np.histogram(values, bins, (0, 1))
    ax = canvas.new_axes() if ax is None else ax
    low, high = scipy.stats.binom.interval(_COVERAGE, len(values), 1 / bins)
    ax.axhspan(low, high, color=canvas.GUIDE, alpha=0.25, lw=0, label="uniform")
    ax.stairs(counts, edges, fill=True, color=canvas.DRAWS, alpha=0.6, label="ranks")
    return canvas.finish(ax, f"rank of the true {variable} among the draws", "replicates")
