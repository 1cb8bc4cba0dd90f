"""What `sample_many` returns."""

import operator
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, take
from jaxmc.core.variables import listed
from jaxmc.diagnostics import Summary, formulas
from jaxmc.diagnostics.batches import map_columns
from jaxmc.many import folder
from jaxmc.many.fits import Fits
from jaxmc.many.group import Group
from jaxmc.model.findings import Problem
from jaxmc.run.result import Result
from jaxmc.state.layout import Layout, Shapes, restricted

_NOT_RUN = Problem("no_draws", "The call stopped before this fit. Repeat it, with its checkpoint.")
_MOST_LISTED = 8


class ManyResult:
    """One fit for each data set. `result[i]` is that of one, as a `Result`.

    Attributes:
        draws: Each leaf is led by (fit, chain, draw). None with `keep="moments"`. A fit that
            needed more steps is thinned to the same length, and one that could not start is NaN.
        stats: As for one fit, led by the fit.
        mean: The mean of each fit's draws, led by the fit.
        std: The standard deviation, likewise.
    """

    def __init__(self, count: int, fits: Fits | None = None) -> None:
        self.draws: PyTree = None
        self.stats: dict[str, Any] = {}
        self.mean: PyTree = None
        self.std: PyTree = None
        self._fits, self._groups = fits, list[Group]()
        self._problems: list[tuple[Problem, ...]] = [(_NOT_RUN,)] * count
        #: For each fit, the number of its group and its row there, or -1 if it has no run.
        self._places = np.full((count, 2), -1)

    def _add(self, group: Group) -> None:
        """Take in some fits. Their draws are copied, so that the group need not keep them."""
        for index, problems in zip(group.indices, group.problems, strict=True):
            self._problems[index] = problems
        if group.saved is not None:
            arrays = group.arrays()
            if self.mean is None:
                self._allocate(arrays)
            wholes = (self.draws, self.stats, self.mean, self.std)
            filled = jax.tree.map(partial(_filled, group.indices), wholes, arrays)
            self.draws, self.stats, self.mean, self.std = filled
            self._places[group.indices, 0] = len(self._groups)
            self._places[group.indices, 1] = np.arange(len(group.indices))
        self._groups.append(group._replace(stored=None))

    def _allocate(self, like: PyTree) -> None:
        def blank(leaf: np.ndarray) -> np.ndarray:
            shape = (len(self), *leaf.shape[1:])
            return np.full(shape, np.nan if leaf.dtype.kind == "f" else 0, leaf.dtype)

        self.draws, self.stats, self.mean, self.std = jax.tree.map(blank, like)

    def _stored(self, index: Any, layout: Layout) -> PyTree:
        """The draws and per-draw stats of some fits, in the precision that they were made in."""
        if self.draws is None:
            return None
        stored = take((self.draws, restricted(self.stats, layout.per_draw.tree[1])), index)
        pairs = zip(jax.tree.leaves(stored), layout.per_draw.leaves, strict=True)
        return layout.per_draw.structure.unflatten(np.asarray(x, like.dtype) for x, like in pairs)

    def __len__(self) -> int:
        return len(self._problems)

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Result:
        if not hasattr(index, "__index__") or np.ndim(index):
            raise TypeError(
                f"A fit is picked by one whole number, not {index!r}. For several, index an array, "
                "as in result.mean[result.ok]."
            )
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There are {len(self):,} fits, so {index} is out of range.")
        has_run = self._places[index, 0] >= 0
        # A fit with no run borrows the shapes of another's.
        number, row = self._places[index if has_run else self._places[:, 0].argmax()]
        group = self._groups[number]
        assert group.saved is not None
        run, settings, layout = group.saved
        run = take(run, row)
        if not has_run:
            run = jax.tree.map(lambda x: x * np.nan if x.dtype.kind == "f" else x, run)
        model = self._fits.model_of(index) if self._fits else None
        model = replace(model, kernel=group.kernel) if model else None
        result = Result.of(run, settings, layout, self._stored(index, layout), model)
        vars(result)["problems"] = self._problems[index]
        return result

    @property
    def ok(self) -> np.ndarray:
        """For each fit, whether it has no problem."""
        return np.array([not problems for problems in self._problems])

    @property
    def problems(self) -> tuple[Problem, ...]:
        """Those of all fits. Each has its fit's index as `batch`."""
        return tuple(
            problem.in_batch((index,))
            for index, problems in enumerate(self._problems)
            for problem in problems
        )

    def _overview(self) -> str:
        """One sentence on all problems."""
        counts = Counter(kind for found in self._problems for kind in {x.kind for x in found})
        if not counts:
            return "No problems found."
        kinds = ", ".join(f"{kind} in {count:,}" for kind, count in counts.most_common())
        failed = np.flatnonzero(~self.ok)
        return (
            f"{len(failed):,} of {len(self):,} fits are not ok ({kinds}): "
            f"{listed(failed, _MOST_LISTED)}. result[{failed[0]}].problems says why for the first."
        )

    @cached_property
    def _worst(self) -> dict[str, np.ndarray]:
        """Each fit's least ESS and greatest R-hat."""

        def diagnose(columns: Any) -> Any:
            return formulas.ess_bulk(columns), formulas.ess_tail(columns), formulas.rhat(columns)

        leaves = jax.tree.leaves(self.draws)
        found = [map_columns(diagnose, np.moveaxis(leaf, 0, 2)) for leaf in leaves]
        bulk, tail, rhat = (
            np.hstack([x.reshape(len(self), -1) for x in parts])
            for parts in zip(*found, strict=True)
        )
        return {
            "ess_bulk": np.fmin.reduce(bulk, 1),
            "ess_tail": np.fmin.reduce(tail, 1),
            "rhat": np.fmax.reduce(rhat, 1),
        }

    def summary(self, variables: str | Sequence[str] | None = None) -> Summary:
        """A row for each fit: the mean and sd of each number, its worst diagnostics, and `ok`.

        The columns are named as in "beta[0] mean". `variables` restricts them to some.
        """
        names = Shapes.of(take(self.mean, 0)).names
        means, sds = (
            np.hstack([x.reshape(len(self), -1) for x in jax.tree.leaves(tree)]).T
            for tree in (self.mean, self.std)
        )
        by_number = Summary(names, {"mean": means, "sd": sds})
        by_number = by_number if variables is None else by_number.of(variables)
        columns = {
            f"{name} {title}": by_number[title][row]
            for row, name in enumerate(by_number.names)
            for title in ("mean", "sd")
        }
        columns |= {} if self.draws is None else self._worst
        rows = tuple(f"fit[{index}]" for index in range(len(self)))
        return Summary(rows, columns | {"ok": self.ok}, (self._overview(),))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fits to a new folder, which `jaxmc.load` opens."""
        with folder.Folder(path, len(self), identity=None) as saved:
            for group in self._groups:
                stored = group.saved and self._stored(group.indices, group.saved.layout)
                saved.write([group._replace(stored=stored)])

    def __repr__(self) -> str:
        return f"ManyResult({len(self):,} fits, {self.ok.sum():,} ok)"


def load_many(path: str | os.PathLike[str]) -> ManyResult:
    result = ManyResult(folder.count_at(path))
    for group in folder.groups_at(path):
        result._add(group)
    if result.mean is None:
        raise ValueError(f"{path} holds no finished fit yet. Repeat the call that made it.")
    return result


def _filled(indices: np.ndarray, whole: np.ndarray, part: np.ndarray) -> np.ndarray:
    """One fit in float64 widens the arrays of all."""
    whole = whole.astype(np.promote_types(whole.dtype, part.dtype), copy=False)
    whole[indices] = part
    return whole
