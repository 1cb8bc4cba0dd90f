"""The shapes of what a run keeps, and where each number lies among the rows of its moments."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import AnyArray, PyTree, element_name, leaf_names, namespace, rows
from jaxmc.kernels.base import EVALUATIONS
from jaxmc.model.constraints import Circular


@dataclass(frozen=True)
class Shapes:
    """The structure of one chain's tree, and where each leaf lies among a matrix's rows."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @staticmethod
    def of(tree: PyTree) -> "Shapes":
        leaves, structure = jax.tree.flatten(tree)
        return Shapes(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def tree(self) -> PyTree:
        return self.structure.unflatten(self.leaves)

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    @property
    def spans(self) -> list[slice]:
        ends = np.cumsum([leaf.size for leaf in self.leaves]).tolist()
        return [slice(end - leaf.size, end) for leaf, end in zip(self.leaves, ends, strict=True)]

    def unravel(self, numbers: AnyArray) -> PyTree:
        """The tree from an array whose last axis runs over its numbers."""
        pairs = zip(self.spans, self.leaves, strict=True)
        lead = numbers.shape[:-1]
        return self.structure.unflatten(numbers[..., s].reshape(lead + x.shape) for s, x in pairs)

    @property
    def names(self) -> list[str]:
        """A name for each number, such as `beta[2]`."""
        pairs = zip(leaf_names(self.tree), self.leaves, strict=True)
        return [element_name(name, x.shape, i) for name, x in pairs for i in range(x.size)]

    def bytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)


@dataclass(frozen=True)
class Layout:
    """The kept values and the stats. `circles` gives each circular leaf's index and two ends.

    The moments have a row for each kept number, which for an angle holds its cosine; then one for
    each angle's sine; and last one for the log density, if that is known.
    """

    kept: Shapes
    stats: Shapes
    has_density: bool
    circles: tuple[tuple[int, float, float], ...] = ()

    @cached_property
    def angles(self) -> dict[int, Circular]:
        return {leaf: Circular(low, high) for leaf, low, high in self.circles}

    @cached_property
    def numbers(self) -> np.ndarray:
        """For each row but the log density's, the kept number that it is about."""
        numbers = np.arange(self.kept.size)
        return np.concatenate([numbers, *(numbers[self.kept.spans[i]] for i in self.angles)])

    @property
    def num_rows(self) -> int:
        return len(self.numbers)

    def name(self, row: int) -> str:
        if row >= self.num_rows:
            return "the log density"
        number = self.numbers[row]
        leaf = next(i for i, span in enumerate(self.kept.spans) if number < span.stop)
        name, start = leaf_names(self.kept.tree)[leaf], self.kept.spans[leaf].start
        return element_name(name, self.kept.leaves[leaf].shape, number - start)

    def rows(self, kept: PyTree, log_density: AnyArray | None) -> AnyArray:
        """The rows for values that end in the chain axis."""
        leaves, xp = jax.tree.leaves(kept), namespace(kept)
        sines: list[AnyArray] = []
        for index, circle in self.angles.items():
            angle = (leaves[index] - circle.low) / circle.radian
            leaves[index], sines = xp.cos(angle), [*sines, xp.sin(angle)]
        return rows((leaves, sines, log_density))

    def mean_and_std(self, mean: AnyArray, std: AnyArray) -> tuple[PyTree, PyTree]:
        """Trees from the moments of the rows. Angles get their circular mean and sd."""
        xp, start = namespace(mean), self.kept.size
        means, stds = ([values[span] for span in self.kept.spans] for values in (mean, std))
        for index, circle in self.angles.items():
            sines = slice(start, start := start + means[index].size)
            angle = xp.arctan2(mean[sines], means[index]) % (2 * np.pi)
            # The squared length of the mean vector is one less the two variances.
            spread = xp.minimum(stds[index] ** 2 + std[sines] ** 2, 1)
            means[index] = circle.low + circle.radian * angle
            stds[index] = circle.radian * xp.sqrt(-xp.log1p(-spread))
        return self.kept.unravel(xp.concatenate(means)), self.kept.unravel(xp.concatenate(stds))

    @property
    def per_draw(self) -> Shapes:
        """What is stored for each draw: the kept values and some stats."""
        return Shapes.of((self.kept.tree, stored_stats(self.stats.tree)))


def stored_stats(stats: dict[str, Any], rank: int = 0) -> dict[str, Any]:
    """The stats that are worth a value per draw: scalar numbers, and where divergences were.

    Other flags and evaluations are only counted. Storing them would cost a cheap kernel a third of
    its time.
    """
    return {
        name: stored_stats(value, rank) if isinstance(value, dict) else value
        for name, value in stats.items()
        if isinstance(value, dict)
        or (
            value.ndim == rank
            and name != EVALUATIONS
            and (value.dtype != bool or name == "diverging")
        )
    }


def unwrapped(draws: PyTree, layout: Layout, mean: PyTree) -> PyTree:
    """The draws with each angle within half a turn of its mean, so that it has no jump there."""
    leaves, means = jax.tree.leaves(draws), jax.tree.leaves(mean)
    for index, circle in layout.angles.items():
        period = circle.high - circle.low
        low = np.asarray(means[index]) - period / 2
        leaves[index] = low + (np.asarray(leaves[index]) - low) % period
    return layout.kept.structure.unflatten(leaves)


def restricted(stats: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """Those of the stats that `like` has too."""
    return {
        k: restricted(stats[k], x) if isinstance(x, dict) else stats[k] for k, x in like.items()
    }
