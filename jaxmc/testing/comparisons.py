"""P-values for tables of statistics shaped (replicate, statistic).

All rest on ranks, so heavy tails do no harm, and tied values only make them conservative.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import special

_MOST_PAIRED = 48


def same_law(names: Sequence[str], found: np.ndarray, exact: np.ndarray) -> dict[str, float]:
    """Compare two equally long tables of independent rows: each column, and each pair of them."""
    count = len(found)
    scores = _scores(np.concatenate([found, exact]))
    distances = np.array([_distance(*pair) for pair in zip(found.T, exact.T, strict=True)])
    p_values = _labelled(names, 2 * np.exp(-count * distances**2))

    chosen = np.unique(np.linspace(0, len(names) - 1, _MOST_PAIRED).round().astype(int))
    a, b = scores[:count, chosen], scores[count:, chosen]
    # Exchanging a found row with an exact one flips the sign of its term, so Hoeffding's bound on
    # the self-normalised sum holds exactly.
    total = a.T @ a - b.T @ b
    squares = (a**2).T @ a**2 + (b**2).T @ b**2 - 2 * (a * b).T @ (a * b)
    bounds = np.minimum(2 * np.exp(-(total**2) / (2 * np.maximum(squares, 1e-9))), 1)
    for (i, first), (j, second) in itertools.combinations_with_replacement(enumerate(chosen), 2):
        label = f"spread of {names[first]}" if i == j else f"{names[first]} with {names[second]}"
        p_values[label] = float(bounds[i, j])
    return p_values | _undefined(names, found, exact)


def same_means(names: Sequence[str], found: np.ndarray, exact: np.ndarray) -> dict[str, float]:
    """Compare the centres and spreads of two tables shaped (unit, draw, statistic).

    Only the units need be independent: the error comes from the scatter of their means.
    """
    units = len(found)
    scores = _scores(np.concatenate([found, exact]).reshape(-1, len(names)))
    scores = scores.reshape(2, *found.shape)
    means = np.concatenate([scores.mean(2), (scores**2).mean(2)], -1)
    differences = means[0] - means[1]
    errors = np.maximum(differences.std(0, ddof=1) / np.sqrt(units), 1e-12)
    p_values = 2 * special.stdtr(units - 1, -np.abs(differences.mean(0)) / errors)
    return _labelled(_with_spreads(names), p_values) | _undefined(names, found, exact)


def uniform(names: Sequence[str], fractions: np.ndarray) -> dict[str, float]:
    """Test that columns are uniform on (0, 1). Folding them exposes a wrong spread."""
    count = len(fractions)
    ordered = np.sort(np.concatenate([fractions, np.abs(2 * fractions - 1)], 1), 0)
    midpoints = (np.arange(count)[:, None] + 0.5) / count
    distances = np.nan_to_num(np.abs(ordered - midpoints).max(0) + 0.5 / count, nan=1)
    # The Dvoretzky-Kiefer-Wolfowitz bound, which holds at every sample size.
    return _labelled(_with_spreads(names), 2 * np.exp(-2 * count * distances**2))


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """The Kolmogorov-Smirnov distance, taken only after whole runs of tied values."""
    points = np.unique(np.concatenate([first, second]))
    below = [np.searchsorted(np.sort(values), points, "right") for values in (first, second)]
    return float(np.abs(below[0] - below[1]).max() / len(first))


def _scores(table: np.ndarray) -> np.ndarray:
    """Each column's ranks scaled to (-1, 1), with tied values sharing their mean rank."""

    def of_column(column: np.ndarray) -> np.ndarray:
        _, index, counts = np.unique(column, return_inverse=True, return_counts=True)
        return (2 * counts.cumsum() - counts)[index] / len(column) - 1

    return np.stack([of_column(column) for column in table.T], 1)


def _undefined(names: Sequence[str], found: np.ndarray, exact: np.ndarray) -> dict[str, float]:
    """A NaN where exact draws have none is a fault however rare it is."""
    has_nan = [np.isnan(table).reshape(-1, len(names)).any(0) for table in (found, exact)]
    return {f"{name} is NaN": 0.0 for name in itertools.compress(names, has_nan[0] & ~has_nan[1])}


def _with_spreads(names: Sequence[str]) -> list[str]:
    return [*names, *(f"spread of {name}" for name in names)]


def _labelled(names: Sequence[str], p_values: np.ndarray) -> dict[str, float]:
    return dict(zip(names, np.minimum(p_values, 1).tolist(), strict=True))
