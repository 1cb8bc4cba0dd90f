"""Evaluate PyTensor expressions, and turn them into JAX functions."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

Position = dict[str, Any]

_CHECK = "CheckParameterValue"
# The operations by which PyMC gathers conditions into one.
_CONJUNCTIONS = ("AND", "MakeVector", "DimShuffle", "ScalarFromTensor", "TensorFromScalar")


def fixed(value: Any) -> np.ndarray | None:
    """The value of an expression, unless it depends on a random variable."""
    from pymc.pytensorf import rvs_in_graph
    from pytensor.tensor import as_tensor

    return None if rvs_in_graph([as_tensor(value)]) else as_tensor(value).eval(mode="FAST_COMPILE")


def shape_of(value: Any) -> np.ndarray:
    return value.shape.eval(mode="FAST_COMPILE")


def with_checks(terms: Sequence[Any]) -> list[Any]:
    """Terms that are -inf where a parameter is invalid. PyMC's JAX code leaves those checks out.

    The check on a whole term becomes a term of its own, so that rows and sites stay apart.
    """
    from pytensor import tensor
    from pytensor.graph import FunctionGraph

    def outermost(value: Any) -> Iterator[Any]:
        if _name(value) == _CHECK:
            yield from (value.owner, *outermost(value.owner.inputs[0]))
        elif _name(value) in ("Add", "Alloc", "DimShuffle", "SpecifyShape"):
            yield from (node for part in value.owner.inputs for node in outermost(part))

    graph = FunctionGraph(outputs=list(terms), copy_inputs=False, copy_orphans=False)
    outer, walls = {node for term in graph.outputs for node in outermost(term)}, list[Any]()
    for node in graph.toposort():
        if _name(node.outputs[0]) != _CHECK:
            continue
        bounds = [part for condition in node.inputs[1:] for part in _bounds(condition)]
        if node in outer:
            walls += [tensor.switch(bound, 0.0, -np.inf) for bound in bounds]
        elif bounds:
            guarded = tensor.switch(tensor.all([x.all() for x in bounds]), node.inputs[0], -np.inf)
            graph.replace(node.outputs[0], guarded.astype(node.outputs[0].dtype))
    return [*graph.outputs, *walls]


def _name(value: Any) -> str:
    """The operation that makes a value. That of a reduction is the one that it repeats."""
    op = value.owner and value.owner.op
    return type(getattr(op, "scalar_op", op)).__name__


def _bounds(condition: Any) -> Iterator[Any]:
    """The elementwise parts of a condition, less any that ask for a sum to be close to a number.

    Those enclose no region, and their tolerances are too fine for float32.
    """

    def is_closeness(value: Any) -> bool:
        parts = value.owner.inputs if value.owner and value.dtype == "bool" else []
        return (_name(value) == "LE" and _name(parts[0]) == "Abs") or any(map(is_closeness, parts))

    if _name(condition) in _CONJUNCTIONS:
        for part in condition.owner.inputs:
            yield from _bounds(part)
    elif not is_closeness(condition):
        yield condition


def jaxified(inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[[Position], list[Array]]:
    was_double = jax.enable_x64.get_global()
    try:
        from pymc.sampling.jax import get_jaxified_graph

        def build(is_double: bool) -> Callable[..., list[Array]]:
            with jax.core.eval_context(), jax.enable_x64(is_double), _any_precision():
                return get_jaxified_graph(list(inputs), list(outputs))

        # A function holds its constants as JAX arrays, so each precision needs its own.
        by_precision = {is_double: build(is_double) for is_double in (False, True)}
    finally:
        # PyTensor turns 64-bit types on for the whole process when its JAX module is imported.
        jax.config.update("jax_enable_x64", was_double)

    def call(position: Position) -> list[Array]:
        with _any_precision():
            return by_precision[jax.enable_x64.value](*(position[each.name] for each in inputs))

    return call


def _any_precision() -> Any:
    """PyTensor asks for float64, and JAX warns when it gives the run's precision instead."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)
