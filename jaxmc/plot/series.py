"""Figures along the draw axis: trace, running mean and autocorrelation."""

import itertools
from typing import Any

import numpy as np

from jaxmc import diagnostics
from jaxmc.diagnostics.inputs import draws_of
from jaxmc.plot import canvas
from jaxmc.plot.canvas import Axes
from jaxmc.plot.strays import stray_chains
from jaxmc.plot.variables import read_variable

_MIN_CHAINS_FOR_BANDS = 10
_MAX_BAND_POINTS = 200
_MAX_STRAYS_DRAWN = 4


def trace(x: Any, variable: str | None = None, *, num_chains: int = 2, ax: Axes = None) -> Axes:
    """Bands that hold 50% and 90% of the chains at each draw, under `num_chains` typical ones.

    Chains that stray from the rest, in location or in spread, are drawn in red and named. With
    under ten chains, all are drawn and there are no bands.
    """
    chosen = read_variable(draws_of(x), variable)
    values = chosen.values
    ax = canvas.new_axes() if ax is None else ax
    strays = stray_chains(values)
    typical = np.setdiff1d(np.arange(len(values)), strays)
    if len(values) >= _MIN_CHAINS_FOR_BANDS:
        # Pooling neighbouring draws keeps a long run's bands smooth and its file small.
        windows = np.array_split(np.arange(values.shape[1]), min(values.shape[1], _MAX_BAND_POINTS))
        _draw_bands(ax, values, windows, first_draw=0)
        typical = typical[:num_chains]
    # A long chain that mixes well fills its range with ink, and would bury the bands.
    alpha = np.clip(400 / values.shape[1], 0.2, 0.8)
    for chain, color in zip(typical, itertools.cycle(canvas.CHAINS)):
        ax.plot(values[chain], color=color, linewidth=0.5, alpha=alpha, zorder=0.5)
    shown = strays[:_MAX_STRAYS_DRAWN]
    if len(shown):
        lines = ax.plot(values[shown].T, color=canvas.HIGHLIGHT, linewidth=0.9)
        more = f" and {len(strays) - len(shown)} more" if len(strays) > len(shown) else ""
        noun = "chain" if len(strays) == 1 else "chains"
        lines[0].set_label(f"stray {noun} {', '.join(map(str, sorted(shown)))}{more}")
    ax.margins(x=0)
    return canvas.finish(ax, "draw", chosen.label)


def running_mean(
    x: Any, variable: str | None = None, *, exact: float | None = None, ax: Axes = None
) -> Axes:
    """The mean of the draws so far: over all chains, and as bands of the chains' own means.

    `exact` is the true mean, drawn as a dashed line.
    """
    chosen = read_variable(draws_of(x), variable)
    ax = canvas.new_axes() if ax is None else ax
    num_chains, num_draws = chosen.values.shape
    count = np.arange(1, num_draws + 1)
    means = np.cumsum(chosen.values, axis=1) / count
    if num_chains >= _MIN_CHAINS_FOR_BANDS:
        # A running mean changes fastest at the start.
        points = np.unique(np.rint(np.geomspace(1, num_draws, _MAX_BAND_POINTS)).astype(int))
        _draw_bands(ax, means, list(points[:, None] - 1), first_draw=1)
    elif num_chains > 1:
        ax.plot(count, means.T, color=canvas.DRAWS, linewidth=0.7, alpha=0.6)
    ax.plot(count, means.mean(0), color=canvas.DRAWS, linewidth=1.8, label="mean")
    if exact is not None:
        ax.axhline(float(exact), color=canvas.EXACT, linestyle="--", linewidth=1, label="exact")
    ax.margins(x=0.01)
    return canvas.finish(ax, "draws per chain", f"running mean of {chosen.label}")


def autocorrelation(
    x: Any, variable: str | None = None, *, max_lag: int | None = None, ax: Axes = None
) -> Axes:
    """Autocorrelation averaged over the chains, by default to well past where it has died out."""
    chosen = read_variable(draws_of(x), variable)
    correlation = diagnostics.autocorrelation(chosen.values, max_lag)
    ax = canvas.new_axes() if ax is None else ax
    if max_lag is None:
        died_out = np.flatnonzero(~(abs(correlation) > 0.05))
        last = max(20, 2 * int(died_out[0])) if len(died_out) else len(correlation)
        correlation = correlation[: last + 1]
    lags = np.arange(len(correlation))
    if np.isnan(correlation).all():
        reason = "undefined: draws are\nconstant or not finite"
        ax.text(0.5, 0.5, reason, transform=ax.transAxes, ha="center", color=canvas.GUIDE)
        ax.set(xticks=[], yticks=[])
    elif len(lags) <= 60:
        ax.bar(lags, correlation, width=0.7, color=canvas.DRAWS)
    else:
        ax.fill_between(lags, correlation, color=canvas.DRAWS, alpha=0.3, linewidth=0)
        ax.plot(lags, correlation, color=canvas.DRAWS)
    ax.axhline(0, color=canvas.GUIDE, linewidth=0.8)
    canvas.tick_whole_numbers(ax)
    return canvas.finish(ax, "lag", f"autocorrelation of {chosen.label}")


def _draw_bands(ax: Axes, values: np.ndarray, windows: list[np.ndarray], first_draw: int) -> None:
    """Shade the quantiles over all chains of each window of draws."""
    windows = [window for window in windows if not np.isnan(values[:, window]).all()]
    centres = [first_draw + window.mean() for window in windows]
    probs = (0.05, 0.95, 0.25, 0.75)
    quantiles = np.reshape([np.nanquantile(values[:, w], probs) for w in windows], (-1, 4)).T
    for band, alpha, label in ((quantiles[:2], 0.2, "90% of chains"), (quantiles[2:], 0.35, "50%")):
        ax.fill_between(centres, *band, color=canvas.DRAWS, alpha=alpha, linewidth=0, label=label)
