"""Pick scalar variables out of a set of draws by name, reading no others."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, is_traced
from jaxmc.diagnostics.inputs import scalar_names


class Variable(NamedTuple):
    """One scalar's draws, as float64 shaped (chain, draw), with NaN for any that is not finite."""

    name: str
    values: np.ndarray
    is_discrete: bool

    @property
    def label(self) -> str:
        """The name, with a count of the draws that cannot be shown."""
        missing = np.isnan(self.values).sum()
        return f"{self.name} ({missing:,} not finite)" if missing else self.name

    @property
    def finite_values(self) -> np.ndarray:
        return self.values[~np.isnan(self.values)]


def matching(names: Sequence[str], wanted: str) -> list[int]:
    """Where `wanted` is among `names`. The name of an array matches all its elements."""
    target = str(wanted).replace(" ", "")
    compact = (name.replace(" ", "") for name in names)
    found = [i for i, name in enumerate(compact) if target in (name, name.rpartition("[")[0])]
    if not found:
        known = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
        raise ValueError(f"There is no variable {wanted!r}. Choose from {known}.")
    return found


def locate(names: Sequence[str], wanted: str | None) -> int:
    """The place of one scalar among `names`; the first by default."""
    first, *others = [0] if wanted is None else matching(names, wanted)
    if others:
        raise ValueError(f"{wanted} is an array. Name one element, such as {names[first]!r}.")
    return first


def read_variable(draws: PyTree, wanted: str | None) -> Variable:
    if is_traced(draws):
        raise TypeError("A figure needs concrete draws. Plot outside jax.jit and jax.vmap.")
    names = scalar_names(draws)
    index = locate(names, wanted)
    name = names[index]
    for leaf in jax.tree.leaves(draws):
        shape = leaf.shape[2:]
        if index < math.prod(shape):
            break
        index -= math.prod(shape)
    element = (slice(int(i), int(i) + 1) for i in np.unravel_index(index, shape))
    stored = np.asarray(leaf[:, :, *element]).reshape(leaf.shape[:2])
    values = stored.astype(np.float64)
    values[~np.isfinite(values)] = np.nan
    if np.isnan(values).all():
        raise ValueError(f"No draw of {name} is finite, so there is nothing to plot.")
    return Variable(name, values, stored.dtype.kind in "iub")
