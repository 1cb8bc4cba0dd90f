"""Two variables together, over the contours of their density."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.pytrees import PyTree
from jaxmc.diagnostics.inputs import draws_of, scalar_names
from jaxmc.plot import canvas
from jaxmc.plot.canvas import Axes
from jaxmc.plot.variables import locate, read_variable

_GRID_SIZE = 200
_ENCLOSED_MASS = (0.99, 0.95, 0.8, 0.6, 0.4, 0.2)


def contours(
    x: Any,
    log_density: Callable[..., Any],
    variables: Sequence[str] | None = None,
    *,
    data: Any = None,
    limits: tuple[tuple[float, float], tuple[float, float]] | None = None,
    num_points: int = 2000,
    chain: int = 0,
    num_steps: int = 30,
    staircase: bool = False,
    ax: Axes = None,
) -> Axes:
    """Draws and the start of one chain's path, over the contours of a density of two numbers.

    `log_density` and `data` are as in `sample`. The contours enclose 20, 40, 60, 80, 95 and 99% of
    the mass in view. `variables` names the horizontal and the vertical axis, and `limits` gives
    their ranges. `num_points` draws are scattered and `num_steps` steps of `chain` are joined;
    either may be 0. With `staircase`, each step goes across and then up, as a Gibbs sweep does.
    """
    draws = draws_of(x)
    names = scalar_names(draws)
    if len(names) != 2:
        raise ValueError(
            f"contours needs a position of two numbers, but this one has {len(names)}. "
            "Pass the draws of two variables, and a log density of those two alone."
        )
    order = [locate(names, name) for name in (names if variables is None else variables)]
    if sorted(order) != [0, 1]:
        raise ValueError(f"variables must name {names[0]} and {names[1]}, got {variables!r}.")
    across, up = (read_variable(draws, names[index]) for index in order)
    if not 0 <= chain < len(across.values):
        raise ValueError(f"There is no chain {chain}. Choose from 0 to {len(across.values) - 1}.")

    paths = [
        variable.values[chain, : num_steps + 1 if num_steps else 0] for variable in (across, up)
    ]
    if limits is None:
        limits = _padded_range(across.values, paths[0]), _padded_range(up.values, paths[1])
    grid = np.meshgrid(*(np.linspace(low, high, _GRID_SIZE) for low, high in limits))
    points = np.stack([grid[index].ravel() for index in order], axis=1)
    heights = _relative_density(log_density, data, draws, points).reshape(grid[0].shape)

    ax = canvas.new_axes(size=(5, 4.8)) if ax is None else ax
    ax.contour(*grid, heights, levels=_levels(heights), colors=canvas.EXACT, linewidths=0.6)
    if num_points:
        # An even stride could keep landing on the same draw of every chain.
        size = across.values.size
        picked = np.random.default_rng(0).choice(size, min(num_points, size), replace=False)
        scattered = across.values.ravel()[picked], up.values.ravel()[picked]
        ax.scatter(*scattered, s=6, color=canvas.DRAWS, alpha=0.35, linewidths=0, label="draws")
    if num_steps:
        joins = "steps-post" if staircase else "default"
        style = {"color": canvas.HIGHLIGHT, "linewidth": 1, "markersize": 3, "drawstyle": joins}
        ax.plot(*paths, "o-", label=f"chain {chain}", **style)
        ax.plot(paths[0][0], paths[1][0], "o", color=canvas.HIGHLIGHT, mfc="white", label="start")
    ax.set(xlim=limits[0], ylim=limits[1])
    return canvas.finish(ax, across.label, up.label)


def _padded_range(values: np.ndarray, path: np.ndarray) -> tuple[float, float]:
    needed = np.concatenate([np.nanquantile(values, [0.001, 0.999]), path])
    low, high = np.nanmin(needed), np.nanmax(needed)
    margin = 0.1 * (high - low) or 1
    return low - margin, high + margin


def _relative_density(
    log_density: Callable[..., Any], data: Any, draws: PyTree, points: np.ndarray
) -> np.ndarray:
    """The density at each row of `points`, over its highest value."""
    leaves, structure = jax.tree.flatten(draws)
    shapes = [leaf.shape[2:] for leaf in leaves]
    boundaries = np.cumsum([math.prod(shape) for shape in shapes])[:-1]

    def at(point: jax.Array) -> jax.Array:
        parts = map(jnp.reshape, jnp.split(point, boundaries), shapes)
        position = jax.tree.unflatten(structure, parts)
        value = log_density(position) if data is None else log_density(position, data)
        if jnp.size(value) != 1:
            raise ValueError(f"log_density gave shape {jnp.shape(value)}. Add up with .sum().")
        return jnp.reshape(value, ())

    # A row at a time, because each point may touch a large data set.
    values = np.asarray(jax.lax.map(at, jnp.asarray(points), batch_size=_GRID_SIZE), np.float64)
    values = np.where(np.isfinite(values), values, -np.inf)
    if values.max() == -np.inf:
        raise ValueError("log_density is not finite anywhere in view. Check it, and the limits.")
    return np.exp(values - values.max())


def _levels(heights: np.ndarray) -> np.ndarray:
    descending = np.sort(heights, axis=None)[::-1]
    mass = np.cumsum(descending) / descending.sum()
    return np.unique(descending[np.searchsorted(mass, _ENCLOSED_MASS)])
