"""Evaluate PyTensor expressions, and turn them into JAX functions.

A graph is rewritten once, and converted for a precision when it is first called in that precision.
Each output is computed under its own name, which is how an error about it finds the variable.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import precision

#: Expressions, each with the name of the variable that it belongs to.
Named = Sequence[tuple[str, Any]]


def fixed(value: Any) -> np.ndarray | None:
    """The value of an expression, unless it depends on a random variable."""
    from pymc.pytensorf import rvs_in_graph
    from pytensor.graph import Constant
    from pytensor.tensor import as_tensor

    value = as_tensor(value)
    if isinstance(value, Constant):
        return np.array(value.data)
    return None if rvs_in_graph([value]) else value.eval(mode="FAST_COMPILE")


def shape_of(value: Any) -> np.ndarray:
    return value.shape.eval(mode="FAST_COMPILE")


class _Converted(NamedTuple):
    """The JAX function of each operation, and the value of each constant."""

    operations: dict[Any, Callable[..., Any]]
    constants: dict[Any, Any]


class JaxFunction:
    """Some expressions as a function of `inputs`, and then of the shared values in `data`.

    `data` gives the shape of each. Other shared values are read now, for good.
    """

    def __init__(
        self, inputs: Sequence[Any], outputs: Named, data: Mapping[Any, tuple[int, ...]]
    ) -> None:
        from pytensor.compile.mode import JAX
        from pytensor.graph import FunctionGraph, ancestors, clone_replace
        from pytensor.tensor import specify_shape

        _load_backend()
        self.names = [name for name, _ in outputs]
        free = [x.type(name=x.name) for x in data]
        if data:
            # JAX needs to know any length that is read from the data, as `eye(len(x))` does.
            shaped = {x: specify_shape(y, data[x]) for x, y in zip(data, free, strict=True)}
            expressions = clone_replace([x for _, x in outputs], shaped)
            outputs = list(zip(self.names, expressions, strict=True))
        graph = FunctionGraph([*inputs, *free], _with_data_fixed(outputs), clone=True)
        with _any_precision():
            JAX.optimizer.rewrite(graph)
        self._inputs, self._outputs = graph.inputs, graph.outputs
        # An operation that several outputs need goes with the first of them.
        first_user: dict[Any, int] = {}
        for index, output in enumerate(graph.outputs):
            for value in ancestors([output], blockers=first_user):
                first_user.setdefault(value, index)
        self._nodes: list[list[Any]] = [[] for _ in outputs]
        for node in graph.toposort():
            index = min(first_user[value] for value in node.outputs if value in first_user)
            self._nodes[index].append(node)
        self._by_precision: dict[bool, _Converted] = {}

    def __call__(self, *args: Any) -> list[Array]:
        is_double = jax.enable_x64.value
        if is_double not in self._by_precision:
            with jax.core.eval_context(), precision(is_double), _any_precision():
                self._by_precision[is_double] = self._converted()
        operations, constants = self._by_precision[is_double]
        known = constants | dict(zip(self._inputs, args, strict=True))
        for name, nodes in zip(self.names, self._nodes, strict=True):
            with jax.named_scope(name), _any_precision():
                for node in nodes:
                    found = operations[node](*(known[value] for value in node.inputs))
                    values = found if len(node.outputs) > 1 else [found]
                    known.update(zip(node.outputs, values, strict=True))
        return [known[output] for output in self._outputs]

    def _converted(self) -> _Converted:
        from pytensor.graph import Constant
        from pytensor.link.jax.dispatch import jax_funcify, jax_typify

        operations = {}
        for name, nodes in zip(self.names, self._nodes, strict=True):
            for node in nodes:
                try:
                    operations[node] = jax_funcify(node.op, node=node, storage_map={})
                except NotImplementedError as error:
                    raise ValueError(
                        f"{name!r} uses the PyTensor operation {node.op}, which JAX cannot run. "
                        "Write that step with pytensor.tensor, or in JAX under pytensor.wrap_jax "
                        "(with Diffrax for a differential equation)."
                    ) from error
        values = {*self._outputs, *(value for node in operations for value in node.inputs)}
        constants = {x: jax_typify(x.data) for x in values if isinstance(x, Constant)}
        return _Converted(operations, constants)


def _with_data_fixed(outputs: Named) -> list[Any]:
    """The expressions with a constant in place of each shared value."""
    from pytensor.compile import SharedVariable
    from pytensor.graph import clone_replace, graph_inputs
    from pytensor.tensor.random.type import RandomType

    expressions = [expression for _, expression in outputs]
    shared = [x for x in graph_inputs(expressions) if isinstance(x, SharedVariable)]
    if generators := {x for x in shared if isinstance(x.type, RandomType)}:
        name = next(name for name, x in outputs if generators.intersection(graph_inputs([x])))
        raise ValueError(
            f"{name!r} draws random numbers whenever it is evaluated, as pm.Minibatch, "
            "pm.Simulator and an unnamed .dist() do, but MCMC needs one value for each position. "
            "Give it all of the data, and make anything random a variable of the model."
        )
    return clone_replace(expressions, [(x, x.type.make_constant(x.get_value())) for x in shared])


@cache
def _load_backend() -> None:
    """Import PyTensor's conversions to JAX, and add those that PyMC's own operations lack.

    `pymc.sampling.jax` is left alone, since importing it changes the number of JAX's devices.
    """
    from pymc.distributions import dist_math, multivariate

    was_double = jax.enable_x64.get_global()
    try:
        from pytensor.link.jax.dispatch import jax_funcify
    finally:
        # That import turns 64-bit types on for the whole process.
        jax.config.update("jax_enable_x64", was_double)
    conversions: Mapping[Any, Callable[..., Any]] = {
        dist_math.SplineWrapper: _linear_spline,
        getattr(multivariate, "PosDefMatrix", None): _is_positive_definite,  # Before PyMC 6.
    }
    for operation, conversion in conversions.items():
        if operation is not None and operation not in jax_funcify.registry:
            jax_funcify.register(operation, conversion)


def _linear_spline(op: Any, **_: Any) -> Callable[[Array], Array]:
    """The curve of `pm.Interpolated`, which is zero beyond its knots."""
    knots, heights = op.spline.get_knots(), op.spline.get_coeffs()
    is_zero_outside = op.spline.ext == 1
    if len(knots) != len(heights) or not is_zero_outside:
        raise NotImplementedError("Only a linear spline that is zero outside is converted.")
    return lambda x: jnp.interp(x, knots, heights, left=0, right=0)


def _is_positive_definite(op: Any, **_: Any) -> Callable[[Array], Array]:
    return lambda matrix: ~jnp.isnan(jnp.linalg.cholesky(matrix)).any()


def _any_precision() -> Any:
    """PyTensor asks for float64, and JAX warns when it gives the run's precision instead."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)
