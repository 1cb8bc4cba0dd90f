"""Random-walk Metropolis with Gaussian steps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.arguments import require_positive
from jaxmc.core.pytrees import PyTree, leaf_names, namespace, pytree
from jaxmc.core.variables import quoted, require_known, variables
from jaxmc.kernels.base import Info, Kernel, Spec, evaluations
from jaxmc.kernels.metropolis import (
    CoordinateKernel,
    LearnedSteps,
    accept_or_reject,
    acceptance_probability,
    dimension_of,
)
from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.model.data import as_arrays
from jaxmc.model.target import Target
from jaxmc.noise import Noise


def random_walk(scale: Any = None) -> Kernel:
    """Metropolis with Gaussian steps in unconstrained coordinates.

    Args:
        scale: The standard deviation of a step, never tuned: a number, a vector with one entry
            per coordinate, or a dict by variable name. None learns a size and a covariance.
    """
    if scale is None:
        return RandomWalk()
    scale = as_arrays(scale, "scale")
    require_positive("scale", scale)
    return FixedWalk(jax.tree.map(lambda leaf: namespace(leaf).asarray(leaf, float), scale))


def _walk(noise: Noise, space: Coordinates, state: Point, step: Array) -> tuple[Point, Any, Array]:
    proposal = space.point(state.coordinates + step)
    # A symmetric proposal cancels out of the Hastings ratio.
    log_ratio = proposal.log_ratio(state)
    state, stats = accept_or_reject(noise, state, proposal, log_ratio)
    return state, stats | evaluations(1), log_ratio


def _spec(target: Target, position: PyTree) -> Spec:
    dimension = dimension_of(target, position)
    # A tuned walk needs about 3.5 steps per dimension for each independent draw.
    lengths = min(400 + 100 * dimension, 20_000), min(500 + 250 * dimension, 20_000)
    return Spec(*lengths)


@pytree(stored_as="random_walk")
class RandomWalk(LearnedSteps):
    def first_step_size(self, dimension: int) -> float:
        return 2.38 / dimension**0.5

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        space = Coordinates(target, state.position)
        size, metric = self.steps(space)
        step = size * metric.color(noise.normal((space.dimension,)))
        state, stats, log_ratio = _walk(noise, space, state, step)
        # The best rate falls from 0.44 in one dimension to 0.234 in many.
        goal = 0.234 + 0.206 / space.dimension
        # Noise rejects even the shortest steps, and shrinking them for it would never end.
        ceiling = target.luck.renewal_rate if target.luck else 1
        return state, Info(stats, acceptance_probability(log_ratio) / ceiling - goal)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return replace(_spec(target, position), scale_free=tuple(leaf_names(position)))


@pytree(stored_as="fixed_random_walk")
class FixedWalk(CoordinateKernel):
    scale: PyTree

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        space = Coordinates(target, state.position)
        step = self._scales(space, state.position) * noise.normal((space.dimension,))
        state, stats, _ = _walk(noise, space, state, step)
        return state, Info(stats)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return _spec(target, position)

    def _scales(self, space: Coordinates, position: PyTree) -> Array:
        if hasattr(self.scale, "shape"):
            is_array = len(space.sizes) == 1 and np.shape(self.scale) == space.shapes[0]
            flat = jnp.ravel(self.scale) if is_array else self.scale
            return _fit(flat, (space.dimension,), space.target.label)
        if isinstance(self.scale, Mapping):
            require_known(self.scale, variables(position), "scale")
            if missing := [name for name in variables(position) if name not in self.scale]:
                raise ValueError(f"scale has no entry for {quoted(missing)}. Give one for each.")
        scales = jax.tree.leaves(jax.tree.broadcast(self.scale, position))
        pairs = zip(scales, space.shapes, strict=True)
        return jnp.concatenate([_fit(*pair, "its variable").ravel() for pair in pairs])


def _fit(scale: Any, shape: tuple[int, ...], label: str) -> Array:
    try:
        return jnp.broadcast_to(jnp.asarray(scale, float), shape)
    except ValueError:
        raise ValueError(
            f"scale has shape {np.shape(scale)}, but {label} has unconstrained shape {shape}. "
            "Give one standard deviation or one for each number; random_walk() learns a covariance."
        ) from None
