"""The function to average and the log density, with all that they close over made explicit."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxmc.core.fingerprints import Fingerprint
from jaxmc.core.jaxprs import trace
from jaxmc.core.pytrees import PyTree, default_float, take
from jaxmc.model.coordinates import Coordinates
from jaxmc.model.target import Target

Inputs = list[Any]

# Fitting control variates takes work and draws that grow with the square of the dimension.
_MOST_CONTROLS = 256
_SUBSET = 2048


@dataclass(frozen=True)
class Integrand:
    """Equal integrands compute the same thing, so `jit` reuses code across fresh closures.

    `values` gives `fn`'s value as a vector and the log density. `slopes` gives the unconstrained
    coordinates, and the gradient and log density at those coordinates plus a shift.
    """

    values: Callable[[Inputs, PyTree], tuple[Array, Array]] = field(compare=False)
    slopes: Callable[[Inputs, PyTree, Array], tuple[Array, Array, Array]] = field(compare=False)
    dimension: int
    digest: Any

    @staticmethod
    def of(
        fn: Callable[[PyTree], PyTree], target: Target, position: PyTree, discrete: tuple[bool, ...]
    ) -> tuple["Integrand", Inputs, Callable[[Array], PyTree]]:
        """The integrand, its inputs, and the function that shapes a vector like `fn`'s value."""

        # A radius that the position does not hold would break the identities that controls need.
        pairs = zip(discrete, target.constraints_of(position), strict=True)
        discrete = tuple(flag or not constraint.is_bijective for flag, constraint in pairs)

        def as_floats(position: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jnp.asarray(x, default_float()), fn(position))

        def values(position: PyTree) -> tuple[Array, Array]:
            return ravel_pytree(as_floats(position))[0], target.unchecked(position)

        def slopes(position: PyTree, shift: Array) -> tuple[Array, Array, Array]:
            space = Coordinates(target, position, discrete)
            coordinates = space.unconstrain(position)
            point = space.point(coordinates + shift, with_gradient=True)
            assert point.gradient is not None
            return coordinates, point.gradient, point.log_density + point.log_jacobian

        def no_slopes(position: PyTree, shift: Array) -> tuple[Array, Array, Array]:
            return shift, shift, jnp.zeros(())

        def vector(size: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size,), default_float())

        first, second = trace(values, position), None
        dimension = Coordinates(target, position, discrete).dimension
        if 0 < dimension <= _MOST_CONTROLS:
            # A density that JAX cannot differentiate offers no controls.
            with contextlib.suppress(ValueError, TypeError, NotImplementedError):
                second = trace(slopes, position, vector(dimension))
        if second is None:
            second, dimension = trace(no_slopes, position, vector(0)), 0
        programs = (first, second)
        # What both programs close over is one input, so that it is differentiated once.
        inputs = {id(value): value for program in programs for value in program.consts}
        numbers = {identity: number for number, identity in enumerate(inputs)}
        places = tuple(tuple(numbers[id(x)] for x in p.consts) for p in programs)
        opened = _opened(first, places[0]), _opened(second, places[1])
        digest = tuple(Fingerprint.of(program, with_constants=False) for program in programs)
        leaves, structure = jax.tree.flatten(jax.eval_shape(as_floats, position))

        def shaped(flat: Array) -> PyTree:
            parts = lax.split(flat, [leaf.size for leaf in leaves], flat.ndim - 1)
            pairs = zip(parts, leaves, strict=True)
            return jax.tree.unflatten(
                structure, [x.reshape(flat.shape[:-1] + y.shape) for x, y in pairs]
            )

        return Integrand(*opened, dimension, (digest, places)), [*inputs.values()], shaped


def _opened(program: Any, places: tuple[int, ...]) -> Callable[..., Any]:
    jaxpr = program.jaxpr
    return lambda inputs, *args: jax.core.eval_jaxpr(
        jaxpr, [inputs[place] for place in places], *jax.tree.leaves(args)
    )


def subset(draws: PyTree) -> PyTree:
    """Evenly spaced draws of every chain, still led by (chain, draw)."""
    num_chains, num_draws = jax.tree.leaves(draws)[0].shape[:2]
    stride = max(num_chains * num_draws // _SUBSET, 1)
    return take(draws, np.s_[:, num_draws - 1 :: -stride])


def over_draws(fn: Callable[..., Any], draws: PyTree, *more: Array) -> Any:
    """`fn` of every draw and its entries of `more`, which like the result go by (draw, chain)."""
    by_draw = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), draws)
    return lax.map(lambda args: jax.vmap(fn)(*args), (by_draw, *more))


def with_inputs(inputs: Inputs, moving: tuple[int, ...], values: Any) -> Inputs:
    changed = dict(zip(moving, values, strict=True))
    return [changed.get(index, value) for index, value in enumerate(inputs)]
