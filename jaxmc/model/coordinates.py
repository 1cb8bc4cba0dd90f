"""A block's continuous variables as one unconstrained vector."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core import jaxprs
from jaxmc.core.fingerprints import Traced
from jaxmc.core.packing import apart, joined
from jaxmc.core.pytrees import PyTree, default_float, instances, is_float, leaf_names, pytree
from jaxmc.model.constraints import Integers, alike
from jaxmc.model.data import cast
from jaxmc.model.funnels import Funnel, StandIn, funnels_of
from jaxmc.model.gaussian_blocks.whitening import Whitening, whitenings_of
from jaxmc.model.target import Target

T = TypeVar("T")

# Forward mode costs one pass per coordinate, so beyond this many a gradient-free kernel is better.
_MOST_FORWARD = 64


class NoGradient(ValueError):
    """JAX cannot differentiate the density."""


@pytree
class Point:
    """One chain's position with its unconstrained coordinates: the state of a continuous kernel.

    `gradient` is that of `log_density + log_jacobian` in the coordinates, or None.
    """

    position: PyTree
    log_density: Array
    log_jacobian: Array
    coordinates: Array
    gradient: Array | None

    @property
    def potential(self) -> Array:
        """Minus the log density of the coordinates."""
        return -self.log_density - self.log_jacobian

    def log_ratio(self, earlier: "Point") -> Array:
        """How much higher the density of the coordinates is here than at another point."""
        # Subtracting first keeps a small Jacobian from being lost in a large log density.
        return (self.log_density - earlier.log_density) + (self.log_jacobian - earlier.log_jacobian)


class Coordinates:
    """The map between positions shaped like `position` and vectors of `dimension` free numbers.

    A kernel that moves in them honours every constraint. Leaves flagged in `held` are left out,
    and keep the values that they have in `position`. They undo any funnel that `sample` found.
    """

    def __init__(self, target: Target, position: PyTree, held: tuple[bool, ...] = ()) -> None:
        self.target = target
        self._leaves, self._structure = jax.tree.flatten(position)
        pairs = enumerate(target.constraints_of(position))
        self._free = {i: constraint for i, constraint in pairs if not (held and held[i])}
        self.shapes = [c.free_shape(jnp.shape(self._leaves[i])) for i, c in self._free.items()]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.dimension = sum(self.sizes)
        for index, constraint in self._free.items():
            if isinstance(constraint, Integers) or not is_float(self._leaves[index]):
                raise ValueError(
                    f"{leaf_names(position)[index]} is discrete, but its kernel moves real "
                    "numbers. Give it a Gibbs block of its own with jaxmc.discrete or "
                    "jaxmc.integer_walk, or leave out kernel= to have that done."
                )
        names = {name: i for i, name in enumerate(leaf_names(position)) if i in self._free}
        self._funnels = {
            each: [names[name] for name in each.leaf_names]
            for each in (funnels_of(target, position) if target.stand_ins else ())
            if names.keys() >= set(each.leaf_names)
            and each.name in target.stand_ins
            and np.shape(target.stand_ins[each.name])[1:] == each.shape
        }
        self._blocks = {
            each: [names[name] for name in each.leaf_names]
            for each in (whitenings_of(target, position) if target.blocks else ())
            if names.keys() >= set(each.leaf_names)
        }
        # Each map reads only the variables before it.
        self._maps: dict[Any, list[int]] = {**self._funnels, **self._blocks}  # type: ignore[dict-item]

    @property
    def is_white(self) -> np.ndarray:
        """Flags for the coordinates of Gaussian blocks."""
        whitened = {index for own in self._blocks.values() for index in own}
        return np.repeat([index in whitened for index in self._free], self.sizes)

    def _split(self, coordinates: Array) -> dict[int, Array]:
        parts = lax.split(coordinates, self.sizes) if self.sizes else []
        return dict(zip(self._free, map(jnp.reshape, parts, self.shapes), strict=True))

    def shaped(self, coordinates: Array) -> PyTree:
        """The coordinates as a tree like the position, for a block that holds nothing still."""
        return jax.tree.unflatten(self._structure, self._split(coordinates).values())

    def flattened(self, free: PyTree) -> Array:
        """The inverse of `shaped`."""
        return jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(free))])

    def _inputs(self, leaves: list[Array]) -> list[Array]:
        whole = self.target.whole(jax.tree.unflatten(self._structure, leaves))
        return jax.tree.leaves((whole, cast(self.target.density_data)))

    def _factor(self, funnel: Funnel | Whitening, leaves: list[Array]) -> Any:
        if isinstance(funnel, Whitening):
            return funnel.factor(self._inputs(leaves))
        stand_in, heat = StandIn.of(self.target.stand_ins[funnel.name]), self.target.temperature
        if heat is None:
            return funnel.factor(self._inputs(leaves), stand_in)
        # The group's own terms are flattened with the rest of the density, and the stand-in is not.
        return funnel.factor(self._inputs(leaves), stand_in.times(1 / heat.beta)).times(heat.beta)

    def unconstrain(self, position: PyTree, previous: Point | None = None) -> Array:
        """The coordinates of a position. What it leaves open is taken from `previous`."""
        leaves = jax.tree.leaves(position)
        parts = {i: leaves[i] for i in self._free}
        for group, constraint in alike(self._free, parts):
            values = [leaves[i] for i in group]
            free = constraint.unconstrain(joined(values))
            parts.update(zip(group, apart(free, values) if group[1:] else [free], strict=True))
        if previous is not None and not all(each.is_bijective for each in self._free.values()):
            earlier = self._split(previous.coordinates)
            parts = {i: each.carry_over(parts[i], earlier[i]) for i, each in self._free.items()}
        for each, own in self._maps.items():
            plain = [parts[i] for i in own]
            z = each.inverse(self._factor(each, leaves), each.read(plain))
            parts.update(zip(own, each.write(plain, z), strict=True))
        return jnp.concatenate([*map(jnp.ravel, parts.values())] or [jnp.zeros(0, default_float())])

    def constrain(self, coordinates: Array) -> tuple[PyTree, Array]:
        """The position at these coordinates, and the log Jacobian of the map."""
        leaves, parts = list(self._leaves), self._split(coordinates)
        jacobians: dict[Any, Array] = {}

        def place(indices: Iterable[int]) -> None:
            """Make these leaves from their parts."""
            constraints = {i: self._free[i] for i in indices}
            for i in constraints:
                leaves[i] = parts[i]
            for group, constraint in alike(constraints, parts):
                free = [parts[i] for i in group]
                values, jacobians[group[0]] = constraint.constrain(joined(free))
                for i, value in zip(
                    group, apart(values, free) if group[1:] else [values], strict=True
                ):
                    leaves[i] = value

        mapped = {i for own in self._maps.values() for i in own}
        place(i for i in self._free if i not in mapped)
        for own in self._maps.values():
            place(own)
        for each, own in self._maps.items():
            white = [parts[i] for i in own]
            x, jacobians[each] = each.forward(self._factor(each, leaves), each.read(white))
            parts.update(zip(own, each.write(white, x), strict=True))
            place(own)
        log_jacobian = sum(jacobians.values(), jnp.zeros((), coordinates.dtype))
        return jax.tree.unflatten(self._structure, leaves), log_jacobian

    def misfits(self, point: Point) -> dict[str, tuple[Array, ...]]:
        # For each funnel: its effect, that effect's variance given the earlier variables, and what
        # its stand-in leaves of the gradient, times that variance. A perfect fit leaves nothing.
        assert point.gradient is not None
        leaves, found = jax.tree.leaves(point.position), dict[str, tuple[Array, ...]]()
        white, left = (
            self._split(point.coordinates),
            self._split(point.gradient + point.coordinates),
        )
        for funnel, own in self._funnels.items():
            plain = partial(funnel.forward, self._factor(funnel, leaves))

            def effect(z: Array, funnel: Funnel = funnel, plain: Any = plain) -> Array:
                return funnel.effect(self._inputs(leaves), plain(z)[0])

            value, change = jax.linearize(effect, funnel.read([white[i] for i in own]))
            variance = sum(change(direction) ** 2 for direction in funnel.directions(value.dtype))
            inputs, stand_in = self._inputs(leaves), StandIn.of(self.target.stand_ins[funnel.name])
            origin = (
                0 * value if stand_in.is_relative is None else funnel.prior_mean(inputs, stand_in)
            )
            beta = self.target.temperature.beta if self.target.temperature else 1
            excess = beta * variance * funnel.excess_slope(inputs, value, stand_in)
            misfit = change(funnel.read([left[i] for i in own])) - excess
            stiffness = funnel.log_stiffness(inputs, value)
            found[funnel.name] = value, origin, jnp.asarray(variance), misfit, stiffness
        return found

    def rests(self, position: PyTree, signs: dict[tuple[str, ...], Array]) -> dict[Any, Array]:
        """For each block that has `signs`, what its stand-in should match at this position."""
        inputs = self._inputs(jax.tree.leaves(position))
        return {
            each.leaf_names: each.quadratic.rest_at(inputs, signs[each.leaf_names])
            for each in self._blocks
            if 0 < len(signs.get(each.leaf_names, ())) == each.quadratic.num_effects
        }

    def point(self, coordinates: Array, *, with_gradient: bool = False) -> Point:
        """The point at these coordinates."""

        def evaluate(coordinates: Array) -> tuple[Array, Point]:
            position, log_jacobian = self.constrain(coordinates)
            log_density = self.target.unchecked(position)
            point = Point(position, log_density, log_jacobian, coordinates, None)
            return log_density + log_jacobian, point

        if with_gradient:
            gradient, point = self._differentiate(evaluate, coordinates)
        else:
            gradient, point = None, evaluate(coordinates)[1]
        # Extreme coordinates round onto the edge of the support, where they cannot be undone.
        log_density = jnp.where(self.target.contains(point.position), point.log_density, -jnp.inf)
        return replace(point, log_density=log_density, gradient=gradient)

    def gradient(self, coordinates: Array) -> Array:
        """The gradient alone. Whatever only the value needs is dropped when it is compiled."""
        gradient = self.point(coordinates, with_gradient=True).gradient
        assert gradient is not None
        return gradient

    def enter(
        self,
        position: PyTree,
        previous: Point | None = None,
        log_density: Array | None = None,
        *,
        with_gradient: bool = False,
    ) -> Point:
        """The point at a position, from the arguments of `Kernel.enter`."""
        coordinates = self.unconstrain(position, previous)
        log_density = self.target(position) if log_density is None else log_density
        gradient = self.gradient(coordinates) if with_gradient else None
        return Point(position, log_density, self.constrain(coordinates)[1], coordinates, gradient)

    def _differentiate(self, fn: Callable[[Array], tuple[Array, T]], at: Array) -> tuple[Array, T]:
        # A while_loop has no reverse mode.
        modes = [jax.grad, jax.jacfwd][: 1 + (self.dimension <= _MOST_FORWARD)]
        errors = []
        for mode in modes:
            try:
                return mode(fn, has_aux=True)(at)
            except (ValueError, NotImplementedError, TypeError) as error:
                errors.append(error)
        jax.eval_shape(fn, at)  # A fault of the density itself is its own.
        raise NoGradient(
            f"JAX cannot differentiate log_density with respect to {self.target.label}. Use a "
            "gradient-free kernel: kernel=jaxmc.random_walk(), jaxmc.slice_sampler() or "
            f"jaxmc.ensemble(). JAX said: {errors[0]}"
        ) from errors[0]


def has_gradient(target: Target, position: PyTree, held: tuple[bool, ...] = ()) -> bool:
    """Whether JAX can differentiate a traced density."""
    assert isinstance(target.function, Traced)
    if not jaxprs.is_opaque(target.function.jaxpr):
        return True
    space = Coordinates(target, position, held)
    with contextlib.suppress(ValueError):
        return bool(jax.eval_shape(lambda: space.gradient(jnp.zeros(space.dimension))))
    return False


def free_leaves(state: PyTree) -> set[str]:
    """The names of the leaves that a kernel with this state moves in coordinates."""
    return {name for point in instances(state, Point) for name in leaf_names(point.position)}
