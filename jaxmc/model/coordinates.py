"""A block's continuous variables as one unconstrained vector."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import PyTree, default_float, is_float, leaf_names
from jaxmc.model.constraints import Integers
from jaxmc.model.target import Target


class Chart:
    """Maps positions shaped like `template` to coordinates and back.

    Leaves flagged in `held` are left out of the coordinates and keep the template's values.
    """

    def __init__(self, target: Target, template: PyTree, held: tuple[bool, ...] = ()) -> None:
        self.target = target
        self._leaves, self._structure = jax.tree.flatten(template)
        constraints = target.constraints_of(template)
        self._free = [
            (index, constraint, constraint.free_shape(jnp.shape(leaf)))
            for index, (leaf, constraint) in enumerate(zip(self._leaves, constraints, strict=True))
            if not (held and held[index])
        ]
        self.shapes = [shape for _, _, shape in self._free]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.dimension = sum(self.sizes)
        for index, constraint, _ in self._free:
            if isinstance(constraint, Integers) or not is_float(self._leaves[index]):
                raise ValueError(
                    f"{leaf_names(template)[index]} is discrete, but its kernel moves real "
                    "numbers. Give it a Gibbs block of its own with jaxmc.discrete or "
                    "jaxmc.integer_walk, or leave out kernel= to have that done."
                )

    def coordinates(self, position: PyTree) -> Array:
        leaves = jax.tree.leaves(position)
        parts = [constraint.unconstrain(leaves[i]).ravel() for i, constraint, _ in self._free]
        return jnp.concatenate(parts) if parts else jnp.zeros(0, default_float())

    def position(self, coordinates: Array) -> tuple[PyTree, Array]:
        """The position at these coordinates, and the log Jacobian of the map."""
        leaves, log_jacobian = list(self._leaves), jnp.zeros((), coordinates.dtype)
        parts = jax.lax.split(coordinates, self.sizes) if self.sizes else []
        for (index, constraint, shape), part in zip(self._free, parts, strict=True):
            leaves[index], term = constraint.constrain(part.reshape(shape))
            log_jacobian = log_jacobian + term
        return jax.tree.unflatten(self._structure, leaves), log_jacobian

    def evaluate(self, coordinates: Array) -> tuple[Array, tuple[Any, Array, Array]]:
        """The log density of the coordinates, then `(position, log_density, log_jacobian)`."""
        position, log_jacobian = self.position(coordinates)
        # Extreme coordinates round onto the edge of the support, where they cannot be undone.
        log_density = self.target.log_density(position)
        return log_density + log_jacobian, (position, log_density, log_jacobian)
