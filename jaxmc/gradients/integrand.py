"""The function to average and the log density, with all that they close over made explicit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmc.chart import Chart
from jaxmc.pytrees import PyTree, default_float
from jaxmc.target import Target
from jaxmc.tracing import digest_program, trace

Inputs = list[Any]

# Fitting control variates takes work and draws that grow with the square of the dimension.
_MOST_CONTROLS = 256


@dataclass(frozen=True)
class Integrand:
    """Equal integrands compute the same thing, so `jit` reuses code across fresh closures.

    `values` gives `fn`'s value as a vector and the log density. `slopes` gives the unconstrained
    coordinates, the gradient there, and the log density at a point stretched away from a centre.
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

        def as_floats(position: PyTree) -> PyTree:
            return jax.tree.map(lambda x: jnp.asarray(x, default_float()), fn(position))

        def values(position: PyTree) -> tuple[Array, Array]:
            return ravel_pytree(as_floats(position))[0], target.unchecked(position)

        def slopes(position: PyTree, centre: Array) -> tuple[Array, Array, Array]:
            chart = Chart(target, position, discrete)
            coordinates = chart.coordinates(position)
            gradient, _ = jax.grad(chart.evaluate, has_aux=True)(coordinates)
            return coordinates, gradient, chart.evaluate(2 * coordinates - centre)[0]

        def no_slopes(position: PyTree, centre: Array) -> tuple[Array, Array, Array]:
            return centre, centre, jnp.zeros(())

        def vector(size: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size,), default_float())

        first, dimension = trace(values, position), Chart(target, position, discrete).dimension
        try:
            second = (
                trace(slopes, position, vector(dimension))
                if 0 < dimension <= _MOST_CONTROLS
                else None
            )
        except (ValueError, TypeError, NotImplementedError):
            second = None  # JAX cannot differentiate this density, so it offers no controls.
        if second is None:
            second, dimension = trace(no_slopes, position, vector(0)), 0
        programs = (first, second)
        # What both programs close over is one input, so that it is differentiated once.
        inputs = {id(value): value for program in programs for value in program.consts}
        places = tuple(tuple(list(inputs).index(id(x)) for x in p.consts) for p in programs)
        opened = _opened(first, places[0]), _opened(second, places[1])
        # A callback's Python function is not part of the trace, so such code is never reused.
        calls_back = any("callback" in str(program) for program in programs)
        digest = object() if calls_back else tuple(digest_program(p, False) for p in programs)
        leaves, structure = jax.tree.flatten(jax.eval_shape(as_floats, position))

        def shaped(flat: Array) -> PyTree:
            parts = jax.lax.split(flat, [leaf.size for leaf in leaves], flat.ndim - 1)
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
