"""Move the continuous variables with an array of labels summed out, and draw those back."""

import dataclasses
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.cache import remembered, signature
from jaxmc.core.in_numpy import briefly
from jaxmc.core.pytrees import PyTree, all_finite, is_traced, pytree
from jaxmc.kernels.base import ChainState, Collapsed, Kernel, Spec
from jaxmc.kernels.gibbs.discrete import Discrete
from jaxmc.kernels.gibbs.labels import Labels
from jaxmc.kernels.gibbs.sweep import BlockView, Gibbs, SweepState
from jaxmc.kernels.hmc import Hmc
from jaxmc.model.coordinates import Coordinates
from jaxmc.model.funnels import funnels_of
from jaxmc.model.target import Target
from jaxmc.tuning.tuner import Observation


@pytree
class CollapsedState(SweepState, Collapsed):
    @property
    def marginal(self) -> ChainState:
        return self.blocks[-2]


@pytree(stored_as="collapsed_gibbs")
class CollapsedGibbs(Gibbs):
    """The last block is discrete, and is summed out of the density for the block before it."""

    state_type = CollapsedState

    def _block(self, index: int, target: Target, position: PyTree) -> BlockView:
        if index != len(self.kernels) - 2:
            return super()._block(index, target, position)
        if target.temperature is not None:
            raise ValueError("tempered cannot sum labels out. Give it jaxmc.gibbs() instead.")
        narrowed, block = target.block(self.names[index], position)
        return self.kernels[index], narrowed.replace(part=self._log_marginal), block

    def _log_marginal(self, target: Target, whole: PyTree) -> Array:
        labels = target.replace(given=None).block(self.names[-1], whole)
        return Labels(*labels, self.kernels[-1].values).log_marginal()  # type: ignore[attr-defined]

    def _is_fresh(self, index: int) -> bool:
        # The labels are all that changes between its moves, and it does not read them.
        return index == 0 and len(self.kernels) == 2

    def _context(self, index: int, seen: Observation) -> Array | None:
        return None

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return dataclasses.replace(super().spec(target, position, num_chains), scale_free=())

    def _described(self) -> list[str]:
        *others, last = super()._described()
        return [*others, f"{last}, summed out of the block above"]


def with_labels_summed(kernel: Kernel, target: Target, position: PyTree) -> Kernel:
    """A sweep that ends in HMC, with its largest array of labels summed out if that can be done."""
    if type(kernel) is not Gibbs or not isinstance(kernel.kernels[-1], Hmc) or is_traced(target):
        return kernel
    if target.function.closes_over_tracers:  # type: ignore[union-attr]
        return kernel
    sizes = {
        index: labels.block.size
        for index, (part, names) in enumerate(zip(kernel.kernels, kernel.names, strict=True))
        if isinstance(part, Discrete)
        and (labels := Labels.of(*target.block(names, position), part.values))
        and labels.can_be_summed
    }
    # A funnel's map may read the labels, and is worth more than summing them out.
    if not sizes or funnels_of(target, position):
        return kernel
    last = max(sizes, key=sizes.__getitem__)
    order = sorted(range(len(kernel.kernels)), key=lambda index: index == last)
    kernels, names = zip(*((kernel.kernels[i], kernel.names[i]) for i in order), strict=True)
    collapsed = CollapsedGibbs(kernels, names)
    test, args = partial(_is_sound, collapsed), (target, position)
    key = ("collapsed", collapsed.names, collapsed.kernels[-1].values, signature(args))  # type: ignore[attr-defined]
    return collapsed if remembered(key, lambda: briefly(test, *args))(*args) else kernel


def _is_sound(kernel: CollapsedGibbs, target: Target, position: PyTree) -> Any:
    """Whether, at one arbitrary place, the tables give the density and their sum has a gradient.

    A value that is impossible at some site, as with log(p * z), may make the gradient NaN.
    """
    _, summed, block = kernel._block(len(kernel.kernels) - 2, target, position)
    space = Coordinates(summed, block)
    place = jnp.linspace(0.1, 0.4, space.dimension)
    narrowed, sites = target.block(kernel.names[-1], summed.whole(space.constrain(place)[0]))
    labels = Labels(narrowed, sites, kernel.kernels[-1].values)  # type: ignore[attr-defined]
    choices = np.random.default_rng(0).integers(labels.values.size, size=labels.block.size)
    joint = narrowed(labels.block.position(jnp.asarray(labels.values[choices])))
    is_same = jnp.isclose(labels.log_joint(choices), joint, rtol=1e-4, atol=1e-2)
    return is_same & all_finite(space.gradient(place))
