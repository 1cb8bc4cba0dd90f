"""Draw many discrete sites at once, or sum them out, as far as their interactions allow."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.chain_map import materialise
from jaxmc.core.pytrees import PyTree, leaf_names
from jaxmc.model.constraints import Integers, Positive, Real
from jaxmc.model.target import Target
from jaxmc.model.terms.interactions import Block, flat
from jaxmc.model.terms.pieces import Piece
from jaxmc.model.terms.reach import width
from jaxmc.noise import Noise

# The density is evaluated for each value, or for each pair of values along a path.
_MOST_VALUES, _MOST_PATH_VALUES, _MOST_COLOURS = 512, 32, 64
_MOST_UNROLLED = 4
# Stands for a log probability of -inf, whose differences and derivatives would be NaN.
_IMPOSSIBLE = -1e30


class Labels:
    """A block whose sites each take one of `values`. Tables are led by the value's index."""

    def __init__(self, target: Target, position: PyTree, values: tuple[Any, ...]) -> None:
        self.block, self.position = Block(target, position), position
        self.found, self.values = self.block.interactions(), np.asarray(values)
        self._beta = 1 if target.temperature is None else target.temperature.beta
        self._constraints = target.constraints_of(position)

    @staticmethod
    def of(target: Target, position: PyTree, values: tuple[Any, ...]) -> "Labels | None":
        """None where the sites are best, or can only be, taken one by one."""
        size, heat = sum(map(np.size, jax.tree.leaves(position))), target.temperature
        is_plain = all(
            type(x) in (Real, Positive, Integers) for x in target.constraints_of(position)
        )
        is_flat = heat is None or heat.reference.is_uniform(
            target.whole(position), leaf_names(position)
        )
        if not (
            target.function
            and size > 1
            and 1 < len(values) <= _MOST_VALUES
            and is_plain
            and is_flat
        ):
            return None
        labels = Labels(target, position, values)
        is_sparse = labels.found.is_known and labels.found.colours.max() < min(
            size - 1, _MOST_COLOURS
        )
        return labels if is_sparse else None

    @property
    def can_be_summed(self) -> bool:
        is_path = self.found.path is not None and self.values.size <= _MOST_PATH_VALUES
        return self.found.is_separate or is_path

    @property
    def num_evaluations(self) -> int:
        """How often a draw evaluates the terms that hold the sites."""
        count = self.values.size
        if self.found.is_separate:
            return count
        return count**2 + count if self.can_be_summed else count * int(self.found.colours.max() + 1)

    def _each(self, fn: Callable[[Any], PyTree], cases: np.ndarray) -> PyTree:
        if len(cases) > _MOST_UNROLLED:
            return jax.vmap(fn)(cases)
        return jax.tree.map(lambda *x: jnp.stack(x), *map(fn, cases))

    def _elements(self, pieces: Sequence[Piece], sites: Any) -> list[Array]:
        known = self.block.known(sites)
        return [self._beta * piece.value(known).ravel() for piece in pieces]

    def _limits(self) -> np.ndarray:
        """0 where a site's constraint allows a value, and -inf elsewhere."""
        pairs = zip(self._constraints, self.block.leaves, strict=True)
        allowed = [np.tile([[bool(c.contains(v))] for v in self.values], x.size) for c, x in pairs]
        return np.where(np.hstack(allowed), np.float32(0), -np.inf)

    def _logits(
        self, pieces: Sequence[Piece], fill: Callable[[Any], Any], order: Any = None
    ) -> Array:
        def at(value: Any) -> Array:
            return self.found.by_site(pieces, self._elements(pieces, fill(value)), order)

        return (
            self._each(at, self.values) + self._limits()[:, slice(None) if order is None else order]
        )

    def _everywhere(self, value: Any) -> Array:
        return jnp.full(self.block.size, value)

    def _potentials(self) -> tuple[Array, Array]:
        """Along the path, each site's own logits, and those of it with the next site."""
        order, count = self.found.path, self.values.size
        assert order is not None
        pairs = [x for x, sites in self.found.sites.items() if width(sites) > 1]
        singles = [x for x in self.found.sites if x not in pairs]
        is_odd = np.arange(self.block.size) % 2 == 1

        def at(values: Any) -> Array:
            sites = jnp.where(is_odd[np.argsort(order)], values[1], values[0])
            return self.found.by_site(pairs, self._elements(pairs, sites), order)

        both = np.array([*itertools.product(self.values, repeat=2)])
        table = self._each(at, both).reshape(count, count, -1)
        table = jnp.where(is_odd, table.swapaxes(0, 1), table)
        own = self._logits(singles, self._everywhere, order)
        return own.T, jnp.moveaxis(table, -1, 0)

    def _filtered(self) -> tuple[Array, Array]:
        """Forward filtering: for each site, the logits of it and the next given those before."""
        own, pairs = self._potentials()

        def step(message: Array, table: Array) -> tuple[Array, Any]:
            joint = message[:, None] + table
            message = _log_sum(joint)
            return message - (top := lax.stop_gradient(message.max())), (joint, top)

        tables = _possible(own[..., None] + pairs)
        last, (joints, tops) = lax.scan(step, jnp.zeros(self.values.size), tables)
        # The last site has no next, so any value of that will do.
        return joints, tops.sum() + last[0]

    def _log_rest(self) -> Array:
        """The elements that hold no site, such as those of labels that are known."""
        idle = {x: (sites < 0).all(-1).ravel() for x, sites in self.found.sites.items()}
        masks = dict.fromkeys(self.found.others, True) | {x: m for x, m in idle.items() if m.any()}
        elements = self._elements(list(masks), self._everywhere(self.values[0]))
        pairs = zip(masks.values(), elements, strict=True)
        return jnp.asarray(sum(jnp.where(mask, x, 0).sum() for mask, x in pairs))

    def log_joint(self, choices: np.ndarray) -> Array:
        """The density at these indices of values, from the tables that `log_marginal` sums."""
        places = np.arange(self.block.size)
        if self.found.is_separate:
            logits = self._logits(list(self.found.sites), self._everywhere)
            return self._log_rest() + logits[choices, places].sum()
        (own, pairs), along = self._potentials(), choices[self.found.path]
        return self._log_rest() + (own[..., None] + pairs)[places, along, np.roll(along, -1)].sum()

    def log_marginal(self) -> Array:
        """The log density with the sites summed out."""
        if self.found.is_separate:
            logits = self._logits(list(self.found.sites), self._everywhere)
            summed = _log_sum(_possible(logits)).sum()
        else:
            summed = self._filtered()[1]
        return jnp.where(summed > _IMPOSSIBLE / 2, self._log_rest() + summed, -jnp.inf)

    def draw(self, noise: Noise) -> tuple[PyTree, Array]:
        """The next position, and whether every site had a value that it could take."""
        sites, uniforms = flat(self.position), noise.uniform((self.block.size,))
        values, pieces = jnp.asarray(self.values, sites.dtype), list(self.found.sites)
        if self.found.is_separate:
            choice, is_valid = _choose(self._logits(pieces, self._everywhere), uniforms)
            sites = jnp.where(is_valid, values[choice], sites)
        elif self.can_be_summed:
            choice, is_valid = self._backwards(uniforms)
            sites = jnp.where(is_valid, values[choice], sites)
        else:
            sites, is_valid = self._by_colour(sites, values, uniforms)
        return self.block.position(sites), is_valid.all()

    def _backwards(self, uniforms: Array) -> tuple[Array, Array]:
        joints, total = self._filtered()
        # Choosing for every value of the next site at once leaves the loop only a look-up.
        choices = _choose(joints.transpose(1, 0, 2), uniforms[:, None])[0]
        path = lax.scan(lambda after, row: (row[after],) * 2, jnp.int32(0), choices, reverse=True)[
            1
        ]
        return path[np.argsort(self.found.path)], total > _IMPOSSIBLE / 2  # type: ignore[arg-type]

    def _by_colour(self, sites: Array, values: Array, uniforms: Array) -> tuple[Array, Array]:
        pieces, colours = list(self.found.sites), self.found.colours

        def update(colour: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            def fill(value: Any) -> Array:
                return jnp.where(colours == colour, value, carry[0]).astype(sites.dtype)

            choice, is_valid = _choose(self._logits(pieces, fill), uniforms)
            moved = jnp.where(is_valid, fill(values[choice]), carry[0])
            return materialise(moved), carry[1] & (is_valid | (colours != colour))

        start = (sites, jnp.ones(sites.shape, bool))
        return lax.fori_loop(0, int(colours.max()) + 1, update, start)


def _possible(logits: Array) -> Array:
    return jnp.where(logits > _IMPOSSIBLE, logits, _IMPOSSIBLE)


def _rows(table: Array, combine: Callable[[Array, Array], Array]) -> list[Array]:
    """Running totals down a short first axis. Unlike a reduction, they fuse with their inputs."""
    if len(table) > 2 * _MOST_UNROLLED:
        return list(lax.associative_scan(combine, table))
    return list(itertools.accumulate(table, combine))


def _log_sum(logits: Array) -> Array:
    top = lax.stop_gradient(_rows(logits, jnp.maximum)[-1])
    return top + jnp.log(_rows(jnp.exp(logits - top), jnp.add)[-1])


def _choose(logits: Array, uniforms: Array) -> tuple[Array, Array]:
    """An index along the first axis, and whether any was possible. NaN is impossible."""
    logits = _possible(logits)
    top = _rows(logits, jnp.maximum)[-1]
    if len(logits) == 2:
        choice = (uniforms * (1 + jnp.exp(logits[0] - logits[1])) < 1).astype(np.int32)
    else:
        *partial, total = _rows(jnp.exp(logits - top), jnp.add)
        choice = jnp.asarray(sum((uniforms * total > each).astype(np.int32) for each in partial))
    return choice, top > _IMPOSSIBLE
