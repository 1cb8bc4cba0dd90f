"""Gibbs updates over a finite set of values."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxmc.core.chain_map import materialise
from jaxmc.core.pytrees import PyTree, leaf_names, namespace, pytree, select, static, take
from jaxmc.dist import Categorical, Distribution
from jaxmc.kernels import blockwise
from jaxmc.kernels.base import Info, Kernel, Spec, State, by_leaf, evaluations
from jaxmc.kernels.gibbs.exact import Conditional
from jaxmc.kernels.gibbs.labels import Labels
from jaxmc.model.findings import Check
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Phase, Tuner, portable

# With this few values, reusing the current one's density saves a good share of the work.
_FEW_VALUES = 4
_VALUES_AT_ONCE = 256
# Sites that all interact, such as the choice of a model, keep their scattered starts for this share
# of warm-up. The other variables then settle to suit each value, and not only that of `init`.
_HELD_UNTIL = 0.12
# More values than this lie on a scale, as a change point's do, and the variables move together.
_MOST_CHOICES = 16


def discrete(values: Any, *, independent: Callable[..., Array] | None = None) -> Kernel:
    """Draw the sites of a block from their conditionals over `values`.

    Sites that share no term of the density are drawn at once, a chain of them by forward
    filtering, and a sparse graph one colour at a time. Otherwise they go one after another, which
    evaluates the density for every value at every site.

    Args:
        values: Any finite set of numbers, such as `range(1852, 1963)` or `[-1, 1]`.
        independent: For independent sites that the trace does not show to be so, a function of the
            position that returns an array shaped like the variable: for each site, the terms of
            the log density that involve it. All sites are then drawn at once, in linear time.
            The terms are checked against `log_density` before sampling.
    """
    array = np.asarray(sorted(values) if isinstance(values, set | frozenset) else values)
    if array.ndim != 1 or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(f"discrete takes a list of numbers such as range(3), not {values!r}.")
    if len(np.unique(array)) < array.size or not np.isfinite(array).all():
        raise ValueError(f"discrete takes distinct, finite values, but got {values!r}.")
    if independent is None:
        return Discrete(tuple(array.tolist()))
    example = "lambda p: stats.norm.logpdf(y, p['mean'][p['label']])"
    blockwise.require_function("independent=", independent, example)
    return IndependentSites(independent, values=tuple(array.tolist()))


def _over(values: tuple[Any, ...], position: PyTree) -> Spec:
    discrete = by_leaf(position, type(values[0]))
    return Spec(num_warmup=200, num_draws=500, discrete=discrete, values=by_leaf(position, values))


@pytree(stored_as="discrete")
class Discrete(Kernel):
    values: tuple[Any, ...] = static()

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        structured = tuple(leaf_names(position))
        return replace(_over(self.values, position), structured=structured, least_chains=16)

    def __str__(self) -> str:
        return f"discrete over {len(self.values)} values"

    def move(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        if not (labels := Labels.of(target, state.position, self.values)):
            return self._one_by_one(noise, target, state)
        position, is_valid = labels.draw(noise)
        stats = {"acceptance": is_valid, "nan_proposal": ~is_valid}
        return State(position, target(position)), Info(stats | evaluations(labels.num_evaluations))

    def during(self, phase: Phase) -> Kernel:
        return _Held(self.values, namespace(phase.progress).asarray(phase.progress < _HELD_UNTIL))

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        if not self._is_choice(target, position) or Labels.of(target, position, self.values):
            return Tuner()
        # It learns nothing, but must be told how far warm-up has come.
        return Tuner(update=portable(lambda kernel, memory, seen: (kernel, memory)))

    def _is_choice(self, target: Target, position: PyTree) -> bool:
        """Whether it picks among a few alternatives, for other variables to follow."""
        is_part = len(jax.tree.leaves(position)) < len(jax.tree.leaves(target.whole(position)))
        return is_part and len(self.values) <= _MOST_CHOICES and target.temperature is None

    def _one_by_one(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        sites, unravel = ravel_pytree(state.position)
        values = jnp.asarray(self.values, sites.dtype)

        def update(site: Any, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            sites, log_density, saw_nan = carry

            def try_value(sites: Array, value: Array) -> tuple[Array, Array]:
                sites = lax.dynamic_update_index_in_dim(sites, value, site, 0)
                return sites, target(unravel(sites))

            # Anything read from the old sites later on would make XLA copy them all.
            current = materialise(sites[site])
            sites, options, densities = _try_all(try_value, sites, values, current, log_density)
            logits = jnp.where(jnp.isnan(densities), -jnp.inf, densities)
            choice = _gumbel_choice(noise.at(site), logits)
            drawn = (options[choice], densities[choice])
            value, log_density = select(logits.max() > -jnp.inf, drawn, (current, log_density))
            sites = lax.dynamic_update_index_in_dim(sites, value, site, 0)
            return sites, log_density, saw_nan | jnp.isnan(densities).any()

        start = (sites, state.log_density, jnp.bool_(False))
        sites, log_density, saw_nan = lax.fori_loop(0, sites.size, update, start)
        stats = {"acceptance": log_density > -jnp.inf, "nan_proposal": saw_nan}
        # Among a few values, the density of the current one is reused.
        tried = values.size - (1 < values.size <= _FEW_VALUES)
        return State(unravel(sites), log_density), Info(stats | evaluations(sites.size * tried))


@pytree
class _Held(Discrete):
    """Early in warm-up, a choice among a few alternatives stays as it began."""

    is_early: Array

    def _one_by_one(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        moved, info = super()._one_by_one(noise, target, state)
        if self._is_choice(target, state.position):
            moved = select(self.is_early, state, moved)
        return moved, info


@pytree(stored_as="enumerated")
class Enumerated(Discrete):
    """Draws all sites of a small block at once, from the density at each of their joint values."""

    def _positions(self, like: PyTree) -> PyTree:
        sites, unravel = ravel_pytree(like)
        table = np.array([*itertools.product(self.values, repeat=sites.size)], sites.dtype)
        return jax.vmap(unravel)(jnp.asarray(table))

    def log_densities(self, target: Target, like: PyTree) -> Array:
        densities = jax.vmap(target)(self._positions(like))
        return jnp.where(jnp.isnan(densities), -jnp.inf, densities)

    def move(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        logits = self.log_densities(target, state.position)
        drawn = take((self._positions(state.position), logits), _gumbel_choice(noise, logits))
        is_valid = logits.max() > -jnp.inf
        stats = {"acceptance": is_valid, "nan_proposal": ~is_valid}
        return select(is_valid, State(*drawn), state), Info(stats | evaluations(logits.size))

    def during(self, phase: Phase) -> Kernel:
        return self

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        return Tuner()


def _try_all(
    try_value: Callable[[Array, Array], tuple[Array, Array]],
    sites: Array,
    values: Array,
    current: Array,
    log_density: Array,
) -> tuple[Array, Array, Array]:
    """The sites, with any value at this one; the values it may take; the log density at each."""
    if values.size > _FEW_VALUES or values.size == 1:
        densities = lax.map(lambda v: try_value(sites, v)[1], values, batch_size=_VALUES_AT_ONCE)
        return sites, values, densities
    matches = values == current
    indices = jnp.arange(values.size)
    options = values[((matches * indices).sum() + indices) % values.size]
    sites, others = lax.scan(try_value, sites, options[1:])
    # A start outside the set must be left, whatever its density.
    staying = jnp.where(matches.any(), log_density, -jnp.inf)
    return sites, options, jnp.concatenate([staying[None], others])


def _gumbel_choice(noise: Noise, logits: Array) -> Array:
    if logits.size == 2:
        uniform = noise.uniform()
        return (logits[1] - logits[0] > jnp.log(uniform / (1 - uniform))).astype(jnp.int32)
    centred = jnp.where(logits == logits.max(), 0, logits - logits.max())
    return jnp.argmax(centred - jnp.log(noise.exponential(logits.shape)))


class _Choice(Distribution):
    """A categorical distribution over the values themselves, rather than their indices."""

    def __init__(self, values: Array, logits: Array) -> None:
        self.values, self.indices = values, Categorical(logits=logits)

    def sample(self, key: Any, sample_shape: Any = ()) -> Array:
        index = self.indices.sample(key, sample_shape)
        # An index of -1 marks logits that were NaN, which the kernel rejects and counts.
        return jnp.where(index < 0, jnp.nan, self.values[index])

    def log_prob(self, value: Array) -> Array:
        matches = value[..., None] == self.values
        return jnp.where(matches.any(-1), self.indices.log_prob(matches.argmax(-1)), -jnp.inf)


@pytree(stored_as="independent_sites")
class IndependentSites(Conditional):
    values: tuple[Any, ...] = static(default=())

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return super().spec(target, position, num_chains) | _over(self.values, position)

    @property
    def _num_evaluations(self) -> int:
        return len(self.values)

    def distribution(self, target: Target, position: PyTree) -> _Choice:
        (sites, *others), structure = jax.tree.flatten(position)
        if others:
            raise ValueError(f"independent= takes one variable, but got {target.label}.")

        def terms_at(value: Any) -> Array:
            filled = jax.tree.unflatten(structure, [jnp.full(jnp.shape(sites), value)])
            terms = target.call(self.fn, target.whole(filled))
            if jnp.shape(terms) != jnp.shape(sites):
                raise ValueError(
                    f"independent= must return one term for each site of {target.label}, shape "
                    f"{jnp.shape(sites)}, but returned shape {jnp.shape(terms)}. Do not sum them."
                )
            return terms

        values = jnp.asarray(self.values)
        if values.size <= _FEW_VALUES:
            logits = jnp.stack([terms_at(np.asarray(v, values.dtype)) for v in self.values], -1)
        else:
            logits = jax.vmap(terms_at, out_axes=-1)(values)
        return _Choice(
            values, logits if target.temperature is None else target.temperature.beta * logits
        )

    def _check(
        self, noise: Noise, target: Target, position: PyTree, num_draws: Array
    ) -> Check | None:
        # The start may lie outside the set, where the terms claim nothing.
        position = self.draw(noise.fork("start"), target, position)
        check = super()._check(noise, target, position, num_draws)
        message = (
            f"The terms given as independent= for {target.label} differ from log_density by "
            "{size:.3g}. Either the sites interact, in which case leave independent= out, or a "
            "term that involves them is missing."
        )
        return check and replace(check, message=message)
