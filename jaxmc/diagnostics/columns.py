"""A batch of scalar variables, with the sorts and moments that the diagnostics share."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmc.core.pytrees import default_float
from jaxmc.diagnostics.primitives import Array, namespace, normal_scores, sort_rows


def _computed_once(method: Callable[[Any], Any]) -> Any:
    # Before Python 3.12, `functools.cached_property` makes all instances wait on one lock.
    @functools.wraps(method)
    def cached(self: "Columns") -> Any:
        if method not in self._cache:
            self._cache[method] = method(self)
        return self._cache[method]

    return property(cached)


def split_chains(values: Array) -> Array:
    """Treat each half of a chain as a chain, dropping an odd middle draw."""
    num_columns, num_chains, num_draws = values.shape
    half = num_draws // 2
    if num_draws % 2:
        values = namespace(values).concatenate([values[..., :half], values[..., half + 1 :]], -1)
    return values.reshape(num_columns, 2 * num_chains, half)


def pool(values: Array) -> Array:
    """All draws of each column in one row."""
    num_columns, num_chains, num_draws = values.shape
    return values.reshape(num_columns, num_chains * num_draws)


class Columns:
    """Draws shaped (column, chain, draw), in NumPy or traced."""

    def __init__(self, values: Array) -> None:
        self.xp = namespace(values)
        if self.xp is np:
            self.values = np.ascontiguousarray(values, np.float64)
            # Only centred and scaled values are transformed, so float32 draws lose nothing here.
            self.fft_dtype = np.dtype(np.float64 if values.dtype.itemsize > 4 else np.float32)
        else:
            self.fft_dtype = default_float()
            self.values = values.astype(self.fft_dtype)
        self.num_columns, self.num_chains, self.num_draws = values.shape
        self.size = self.num_chains * self.num_draws
        self.lowest = self.values.min(axis=(1, 2))
        self.highest = self.values.max(axis=(1, 2))
        self.finite = self.xp.isfinite(self.values).all(axis=(1, 2))
        self.usable = self.finite & (self.highest > self.lowest)
        self._cache: dict[Any, Any] = {}

    def where_usable(self, answer: Array) -> Array:
        """`answer`, with NaN for the columns that are constant or not finite."""
        return self.xp.where(self.usable, answer.T, np.nan).T

    def undefined(self) -> Array:
        """NaN for every column."""
        return self.xp.full_like(self.lowest, np.nan)

    @_computed_once
    def scale(self) -> Array:
        """The range of each column, or 1 where there is none."""
        return self.xp.where(self.usable, self.highest - self.lowest, 1)

    @_computed_once
    def deviations(self) -> Array:
        """Distances from the mean in units of `scale`, whose powers stay within range."""
        # Subtracting a draw is exact when the spread is tiny beside the mean; a sum is not.
        shifted = (self.values - self.values[:, :1, :1]) / self.scale[:, None, None]
        return shifted - shifted.mean(axis=(1, 2), keepdims=True)

    @_computed_once
    def sd(self) -> Array:
        return self.scale * self.xp.sqrt(pool(self.deviations**2).sum(-1) / (self.size - 1))

    @_computed_once
    def ascending(self) -> Array:
        """The order statistics of each column."""
        if self.num_draws % 2:
            return self.xp.sort(pool(self.values), axis=-1)
        return self._sorted_halves[0]

    def quantile(self, prob: float) -> Array:
        """The quantile by linear interpolation."""
        index, fraction = divmod(prob * (self.size - 1), 1)
        low = self.ascending[:, int(index)]
        high = self.ascending[:, min(int(index) + 1, self.size - 1)]
        return low + fraction * (high - low)

    @_computed_once
    def scores(self) -> Array:
        """The split chains, rank-normalised."""
        return self._as_halves(normal_scores(*self._sorted_halves))

    @_computed_once
    def folded_scores(self) -> Array:
        """The split chains' distances from the median, rank-normalised."""
        xp = self.xp
        ascending, order = self._sorted_halves
        middle = ascending.shape[1] // 2

        def from_middle_outwards(rows: Array) -> Array:
            return xp.concatenate([rows[:, :middle][:, ::-1], rows[:, middle:]], axis=1)

        distance = abs(from_middle_outwards(ascending) - self.quantile(0.5)[:, None])
        distance, merge = sort_rows(distance, few_runs=True)
        order = xp.take_along_axis(from_middle_outwards(order), merge, axis=1)
        return self._as_halves(normal_scores(distance, order))

    @_computed_once
    def _sorted_halves(self) -> tuple[Array, Array]:
        return sort_rows(pool(split_chains(self.values)))

    def _as_halves(self, rows: Array) -> Array:
        return rows.reshape(self.num_columns, 2 * self.num_chains, self.num_draws // 2)
