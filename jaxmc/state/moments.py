"""Each chain's running moments: all that `mean`, `std` and the always-on checks need.

Sums are kept over short segments, relative to a recent draw, and then merged by Chan's rule.
Segments end at fixed draw numbers, so how a run is cut into chunks changes no bit.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, default_float, element_name, leaf_names, namespace, pytree

_FIRST_SEGMENT = 32
LONGEST_SEGMENT = 512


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

    def unravel(self, numbers: Any) -> PyTree:
        """The tree from an array whose last axis runs over its numbers."""
        pairs = zip(self.spans, self.leaves, strict=True)
        lead = numbers.shape[:-1]
        return self.structure.unflatten(numbers[..., s].reshape(lead + x.shape) for s, x in pairs)

    def name(self, row: int) -> str:
        for name, span, leaf in zip(leaf_names(self.tree), self.spans, self.leaves, strict=True):
            if row < span.stop:
                return element_name(name, leaf.shape, row - span.start)
        return "the log density"

    def bytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)


@dataclass(frozen=True)
class Layout:
    """What is tallied: the kept values, then the log density if known, and apart the stats."""

    kept: Shapes
    stats: Shapes
    has_density: bool

    @property
    def per_draw(self) -> Shapes:
        """What is stored for each draw: the kept values and some stats."""
        return Shapes.of((self.kept.tree, stored_stats(self.stats.tree)))


def stored_stats(stats: dict[str, Any], rank: int = 0) -> dict[str, Any]:
    """The stats that are worth a value per draw: scalar numbers, and where divergences were.

    Other flags are only counted. Storing them would cost a cheap kernel a third of its time.
    """
    return {
        name: stored_stats(value, rank) if isinstance(value, dict) else value
        for name, value in stats.items()
        if isinstance(value, dict)
        or (value.ndim == rank and (value.dtype != bool or name == "diverging"))
    }


@pytree
class Segment:
    """Sums since the segment began, shaped (number, chain): what the compiled loop holds."""

    origin: Any
    sums: Any
    squares: Any
    stats: Any

    @staticmethod
    def empty(layout: Layout, num_chains: int) -> "Segment":
        zeros = np.zeros((layout.kept.size + layout.has_density, num_chains), default_float())
        return Segment(zeros, zeros, zeros, np.zeros((layout.stats.size, num_chains), zeros.dtype))

    def add(self, values: Any, stats: Any) -> "Segment":
        offset = values - self.origin
        return Segment(
            self.origin, self.sums + offset, self.squares + offset**2, self.stats + stats
        )


@pytree
class Moments:
    """Over `count` draws, each chain's means, sums of squared deviations and mean stats."""

    count: Any
    mean: Any
    deviance: Any
    stats: Any

    @staticmethod
    def of(segment: Segment, count: Any) -> "Moments":
        xp = namespace((segment, count))
        if xp is np:
            segment = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), segment)
        divisor = xp.maximum(count, 1)
        shift = segment.sums / divisor
        deviance = xp.maximum(segment.squares - segment.sums * shift, 0)
        return Moments(xp.asarray(count), segment.origin + shift, deviance, segment.stats / divisor)

    def merge(self, later: "Moments") -> "Moments":
        xp = namespace((self, later))
        count = self.count + later.count
        share = later.count / xp.maximum(count, 1)
        gap = xp.where(later.count != 0, later.mean - self.mean, 0)
        deviance = self.deviance + later.deviance + gap * (gap * (self.count * share))
        stats = self.stats + (later.stats - self.stats) * share
        return Moments(count, self.mean + gap * share, deviance, stats)

    def after(self, earlier: "Moments") -> "Moments":
        """The moments of the draws that followed `earlier`, which these include."""
        return self.merge(replace(earlier, count=-earlier.count, deviance=-earlier.deviance))

    def pooled(self) -> tuple[Any, Any]:
        """The mean and standard deviation over all chains."""
        xp = namespace(self)
        total = self.count * self.mean.shape[-1]
        deviance = self.deviance.mean(-1) + self.count * self.mean.var(-1)
        variance = deviance / self.count * (1 + 1 / (total - 1.0))
        return xp.where(self.count > 0, self.mean.mean(-1), np.nan), xp.sqrt(variance)


class Chunk(NamedTuple):
    offset: int
    length: int
    is_fresh: bool


@pytree
class Tally:
    """`early` covers the first quarter to half of the draws, and `next_early` twice that."""

    count: Any
    segment: Segment
    merged: Moments
    early: Moments
    next_early: Moments

    @staticmethod
    def empty(layout: Layout, num_chains: int) -> "Tally":
        segment = Segment.empty(layout, num_chains)
        nothing = Moments.of(segment, 0)
        return Tally(np.asarray(0), segment, nothing, nothing, nothing)

    @property
    def total(self) -> Moments:
        with np.errstate(all="ignore"):
            return self.merged.merge(Moments.of(self.segment, self.count - self.merged.count))

    def chunks(self, count: int, longest: int) -> Iterator[Chunk]:
        """The next `count` draws, cut so that no chunk crosses the end of a segment."""
        first, offset, is_fresh = int(self.count), 0, bool(self.count == self.merged.count)
        while offset < count:
            room = _room(first + offset)
            length = min(count - offset, longest, room)
            yield Chunk(offset, length, is_fresh)
            offset, is_fresh = offset + length, length == room

    def advance(self, segment: Segment, draws: int) -> "Tally":
        """The tally after the segment has grown by `draws`, a chunk's length."""
        grown = replace(self, count=np.asarray(self.count + draws), segment=segment)
        if draws < _room(int(self.count)):
            return grown
        total = grown.total
        if int(grown.count).bit_count() > 1:
            return replace(grown, merged=total)
        return Tally(grown.count, segment, total, self.next_early, total)


def _room(count: int) -> int:
    """How many more draws the segment takes that draw number `count` falls in."""
    length = min(max(1 << count.bit_length(), _FIRST_SEGMENT), LONGEST_SEGMENT)
    return length - count % length
