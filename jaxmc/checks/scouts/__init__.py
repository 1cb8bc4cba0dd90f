"""Look for modes that the chains have not found, have abandoned, or cannot cross between.

Each scout tries some places away from the chains (`tries`), and climbs from the most promising
(`ascent`). A summit that a valley parts from the chains is weighed by Laplace's method (`search`).
All of that is written for NumPy and `jax.numpy` alike, and needs only the density's gradient.

Scouts see the density as the kernel does: with labels summed out, and funnels undone.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxmc.checks.scouts.search import find_modes
from jaxmc.core.pytrees import AnyArray, PyTree, leaf_names, namespace, rows, take
from jaxmc.model.findings import FOR_MODES, Check
from jaxmc.state.layout import Shapes

__all__ = ["LEAST_CHAINS", "LEAST_SHARE", "Sightings", "find_modes", "num_scouts"]

#: Scouts need this many chains to tell them the scale.
LEAST_CHAINS = 8
_FEWEST_SCOUTS, _MOST_SCOUTS = 16, 64
#: A mode with this share of the mass, 25 sd away, changes a variance by 6%.
LEAST_SHARE = 1e-4
# A mode with no chain is a problem from this share on, allowing for the error of its weight.
_LEAST_REPORTED = 1e-3
# Chains that cross are in a small mode only now and then, but hardly miss one that should hold
# this many of them.
_SURELY_VISITED = 12
# Draws have reached a mode if this part of its share of them is this close to it, as a share of
# the way from the chains' own. That mode's far tail does not pass for a visit.
_VISITING_SHARE, _VISITING_RADIUS = 1 / 5, 1 / 3
# Under `jit` a message cannot depend on a value, so each number that may be named needs its own.
_MOST_NAMED = 64


def num_scouts(num_chains: int) -> int:
    """A costly density has few chains, and so gets few scouts."""
    return min(max(num_chains, _FEWEST_SCOUTS), _MOST_SCOUTS)


class Sightings(NamedTuple):
    """As `search.Modes`, but with positions. The first mode is that of the highest chains."""

    positions: PyTree
    share: AnyArray
    is_visited: AnyArray
    is_seeded: AnyArray

    @property
    def is_real(self) -> AnyArray:
        return self.share > LEAST_SHARE

    def with_visits(self, summits: AnyArray, draws: AnyArray) -> "Sightings":
        """The sightings with each mode visited that has a fair part of its share of the draws.

        `summits` and `draws` hold the same numbers, with a column for each mode and each draw.
        """
        xp = namespace((summits, draws))
        unit = draws.std(1, keepdims=True) + 1e-30
        summits, draws = summits / unit, draws / unit
        distances = xp.linalg.norm(draws[:, None] - summits[..., None], axis=0)
        radii = _VISITING_RADIUS * xp.linalg.norm(summits - summits[:, :1], axis=0)
        is_reached = (distances < radii[:, None]).mean(1) > _VISITING_SHARE * self.share
        return self._replace(is_visited=self.is_visited | is_reached)

    def seeds(self, earlier: list[AnyArray] | None, crosses_modes: bool) -> list[AnyArray] | None:
        """The leaves of a position in each mode to start again in, or None if there is no need.

        `earlier` are the seeds that it began with, if any. The last axis runs over the modes.
        """
        is_new = self.is_real & ~self.is_seeded & ~(self.is_visited & crosses_modes)
        if not is_new[1:].any():
            return None
        leaves = jax.tree.leaves(self.positions)
        if earlier is None:
            return take(leaves, (..., self.is_real))
        found = take(leaves, (..., is_new))
        return jax.tree.map(lambda old, new: np.concatenate([old, new], -1), earlier, found)

    def checks(self, chains: PyTree, finds_modes: bool) -> tuple[Check, ...]:
        """A check for each variable. That in which the mode is furthest from the chains fails.

        A kernel that `finds_modes` can enter one that no chain began in.
        """
        xp, numbers = namespace(self), rows(chains)
        is_reachable = self.is_seeded | finds_modes
        least = xp.where(is_reachable, _SURELY_VISITED / numbers.shape[1], _LEAST_REPORTED)
        severities = self.share * ~self.is_visited / least
        where = rows(self.positions)[:, xp.argmax(severities)]
        furthest = xp.argmax(abs(where - numbers.mean(1)) / (numbers.std(1) + 1e-30))
        shapes = Shapes.of(take(chains, (..., 0)))
        if xp is np:
            labels = {shapes.names[furthest]: True} if severities.max() > 1 else {}
        elif shapes.size <= _MOST_NAMED:
            labels = {name: furthest == index for index, name in enumerate(shapes.names)}
        else:
            pairs = zip(leaf_names(chains), shapes.spans, strict=True)
            labels = {
                f"a number of {name}": (span.start <= furthest) & (furthest < span.stop)
                for name, span in pairs
            }
        mend = f"Weigh it with {FOR_MODES} and a start in each mode."
        return tuple(
            Check(
                is_furthest * severities.max(),
                where[furthest],
                f"Another mode, near {label} = {{size:.4g}}, has real mass and no chain. {mend}",
                kind="other_mode",
            )
            for label, is_furthest in labels.items()
        )
