"""The distribution of one variable."""

from typing import Any

import numpy as np

from jaxmc.diagnostics.inputs import draws_of
from jaxmc.plot import canvas
from jaxmc.plot.canvas import Axes
from jaxmc.plot.variables import read_variable

_MAX_BARS = 200


def density(
    x: Any,
    variable: str | None = None,
    *,
    exact: Any = None,
    bins: int | None = None,
    ax: Axes = None,
) -> Axes:
    """A histogram of all chains' draws, or one bar for each value of an integer variable.

    `exact` is drawn on top. It is a function from an array of values to their normalised density
    or probability, or a distribution with `log_prob`. Far tails are cut off, and the axis label
    says what share of the draws that leaves out, from 0.1% up.
    """
    chosen = read_variable(draws_of(x), variable)
    values = chosen.finite_values
    ax = canvas.new_axes() if ax is None else ax
    low, high = _visible_range(values)
    as_bars = chosen.is_discrete and bins is None and high - low < _MAX_BARS
    if as_bars:
        edges = np.arange(np.floor(low) - 0.5, np.ceil(high) + 1)
    else:
        edges = _bin_edges(values, low, high, bins, chosen.is_discrete)
    counts = np.histogram(values, edges)[0]
    # Dividing by all draws, shown or not, keeps the heights comparable with the exact density.
    heights = counts / (len(values) * np.diff(edges))
    style = {"color": canvas.DRAWS, "alpha": 0.6, "label": None if exact is None else "draws"}
    if as_bars:
        points = np.rint(edges[:-1] + 0.5).astype(int)
        ax.bar(points, heights, width=0.85, **style)
        canvas.tick_whole_numbers(ax)
    else:
        points = np.linspace(low, high, 400)
        points = np.unique(np.rint(points).astype(int)) if chosen.is_discrete else points
        ax.stairs(heights, edges, fill=True, **style)
    if exact is not None:
        line = "o" if as_bars else "-"
        ax.plot(points, _evaluate(exact, points), line, color=canvas.EXACT, ms=3.5, label="exact")
    hidden = 1 - counts.sum() / len(values)
    label = f"{chosen.label} ({hidden:.1%} out of view)" if hidden >= 0.001 else chosen.label
    return canvas.finish(ax, label, "probability" if chosen.is_discrete else "density")


def _visible_range(values: np.ndarray) -> tuple[float, float]:
    """The range of the draws, short of tails that would squeeze the bulk into a few bins."""
    low, high = np.quantile(values, [0.025, 0.975])
    margin = high - low or np.inf
    return max(values.min(), low - margin), min(values.max(), high + margin)


def _bin_edges(
    values: np.ndarray, low: float, high: float, bins: int | None, is_discrete: bool
) -> np.ndarray:
    bins = int(np.clip(2 * len(values) ** (1 / 3), 10, 100)) if bins is None else bins
    if not is_discrete:
        return np.histogram_bin_edges(values, bins, (low, high))
    # Bins that held unequal numbers of integers would show as a comb.
    width = np.ceil((high - low + 1) / bins)
    return np.arange(np.floor(low) - 0.5, high + width, width)


def _evaluate(exact: Any, points: np.ndarray) -> np.ndarray:
    if hasattr(exact, "log_prob"):
        heights = np.exp(exact.log_prob(points))
    elif callable(exact):
        heights = np.asarray(exact(points))
    else:
        raise TypeError(
            f"exact is a {type(exact).__name__}. Pass a function such as "
            "scipy.stats.norm(0, 1).pdf, or a distribution with log_prob."
        )
    if heights.shape != points.shape:
        raise ValueError(
            f"exact gave shape {heights.shape} for {len(points)} values. "
            "It must give one density for each value: wrap it in numpy.vectorize."
        )
    return heights
