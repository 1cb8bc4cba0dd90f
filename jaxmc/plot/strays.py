"""Find the chains that a band of quantiles would hide."""

import numpy as np

from jaxmc.diagnostics.columns import Columns

# A stray lies this many robust standard deviations of the chains' averages from their median...
_MIN_Z_SCORE = 6
# ...and far enough, in normal scores, for the eye to see.
_MIN_OFFSET = 0.4
_SD_PER_MEDIAN_DEVIATION = 1.4826


def stray_chains(values: np.ndarray) -> np.ndarray:
    """The chains that hold a NaN, then those unlike the rest in location or spread, worst first."""
    is_broken = np.isnan(values).any(axis=1)
    broken, intact = np.flatnonzero(is_broken), np.flatnonzero(~is_broken)
    if len(intact) < 3 or values.shape[1] < 2:
        return broken
    # Ranks keep a heavy tail from making a stray of every chain that visits it.
    columns = Columns(values[None, intact])
    scores = np.stack([columns.scores, columns.folded_scores]).reshape(2, len(intact), -1)
    averages = scores.mean(-1)
    offsets = abs(averages - np.median(averages, axis=1, keepdims=True))
    spread = _SD_PER_MEDIAN_DEVIATION * np.median(offsets, axis=1, keepdims=True)
    # Chains cannot be expected to agree better than independent draws would.
    spread = np.maximum(spread, 1 / np.sqrt(scores.shape[-1]))
    excess = (offsets / np.maximum(_MIN_Z_SCORE * spread, _MIN_OFFSET)).max(0)
    worst_first = np.argsort(-excess, stable=True)
    return np.concatenate([broken, intact[worst_first[excess[worst_first] > 1]]])
