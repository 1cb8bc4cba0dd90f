"""Split the data of `sample_many` into that of each fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, leaf_names, on_host
from jaxmc.core.variables import require_known
from jaxmc.model.containers import is_number_list, is_table
from jaxmc.model.data import clean_data
from jaxmc.model.source import Source
from jaxmc.run.config import Model

# Data needs float64 if float32 would round it by more than this share of its range.
_MOST_ROUNDING = 1e-3


@dataclass(frozen=True)
class Fits:
    """A model whose data has a leading axis of fits in the leaves that are flagged `is_stacked`."""

    model: Model
    is_stacked: tuple[bool, ...]
    count: int

    @staticmethod
    def of(model: Model) -> "Fits":
        data = on_host(model.target.data)
        is_stacked = _stacked_leaves(model.target.function, data)
        triples = zip(leaf_names(data), jax.tree.leaves(data), is_stacked, strict=True)
        lengths = {name: len(leaf) for name, leaf, flag in triples if flag}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise ValueError(
                "sample_many needs data= whose arrays all have one entry for each fit along their "
                f"first axis, but their lengths are {lengths}. Let log_density close over what the "
                "fits share. Pad data sets of unequal size, and pass a mask."
            )
        model = replace(model, target=model.target.replace(data=data))
        return Fits(model, is_stacked, next(iter(lengths.values())))

    def _stacked(self) -> list[np.ndarray]:
        pairs = zip(jax.tree.leaves(self.model.target.data), self.is_stacked, strict=True)
        return [leaf for leaf, flag in pairs if flag]

    def rows(self, indices: Any) -> list[np.ndarray]:
        """What the data of these fits does not share with the others."""
        return [np.asarray(leaf[indices]) for leaf in self._stacked()]

    def model_of(self, index: int) -> Model:
        data = with_rows(self.model.target.data, self.is_stacked, self.rows(index))
        return replace(self.model, target=self.model.target.replace(data=data))

    def has_missing_values(self, indices: np.ndarray) -> np.ndarray:
        return np.any([np.isnan(x).any(1) for x in self._flat_rows(indices)], 0)

    def needs_float64(self, indices: np.ndarray) -> np.ndarray:
        """Whether float32 would blur a fit's data, as it does seconds since 1970."""

        def is_blurred(rows: np.ndarray) -> np.ndarray:
            rounding, extent = abs(rows - rows.astype(np.float32)).max(1), np.ptp(rows, axis=1)
            return (rounding > _MOST_ROUNDING * extent) & (extent > 0)

        with np.errstate(all="ignore"):
            return np.any([is_blurred(x) for x in self._flat_rows(indices)], 0)

    def _flat_rows(self, indices: np.ndarray) -> list[np.ndarray]:
        rows = [x.reshape(len(x), -1) for x in self.rows(indices) if x.size and x.dtype.kind == "f"]
        return rows or [np.zeros((len(indices), 1))]


def with_rows(data: PyTree, is_stacked: tuple[bool, ...], rows: list[Any]) -> PyTree:
    """The data with these in place of its stacked leaves."""
    (leaves, structure), own = jax.tree.flatten(data), iter(rows)
    pairs = zip(leaves, is_stacked, strict=True)
    return jax.tree.unflatten(structure, [next(own) if flag else leaf for leaf, flag in pairs])


def stacked(data: Any) -> PyTree:
    """The data with each list of data sets made one tree, whose leaves are led by the fit."""

    def is_listing(node: Any) -> bool:
        return isinstance(node, list) and bool(node) and not is_number_list(node)

    def stack(node: Any) -> PyTree:
        if not is_listing(node):
            return node
        members = [clean_data(member) for member in node]
        outlines = [jax.tree.map(np.shape, member) for member in members]
        if odd := [outline for outline in outlines if outline != outlines[0]]:
            raise ValueError(
                f"The data sets must have one shape, but there are {outlines[0]} and {odd[0]}. Pad "
                "them, and pass a mask that log_density multiplies their terms by."
            )
        return jax.tree.map(lambda *leaves: np.stack(leaves), *members)

    return jax.tree.map(stack, data, is_leaf=lambda x: isinstance(x, list) or is_table(x))


def _stacked_leaves(function: Any, data: PyTree) -> tuple[bool, ...]:
    """Single numbers are shared. So is an input of a NumPyro or PyMC model with no new axis."""
    ranks = np.array([np.ndim(leaf) for leaf in jax.tree.leaves(data)], int)
    if isinstance(function, Source) and isinstance(data, Mapping):
        inputs = function.inputs()
        require_known(data, inputs, "data")
        as_read = jax.tree.leaves(clean_data({name: inputs[name] for name in data}))
        if len(as_read) == len(ranks) and (has_new_axis := ranks > [*map(np.ndim, as_read)]).any():
            return tuple(has_new_axis.tolist())
    return tuple((ranks > 0).tolist())
