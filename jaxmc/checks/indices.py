"""Refuse data that index beyond an array's end, where JAX would quietly repeat its last entry.

The trace is read once for the sizes that each array of integers must fit, so new data of the same
shape costs one pass with NumPy.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jaxmc.core.pytrees import PyTree, is_traced

_KEEPS_VALUES = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type")


class Use(NamedTuple):
    """`source + offset` indexes an axis of `size`. The source is a leaf's number, or a constant."""

    source: Any
    offset: int
    size: int = 0


def index_uses(program: Any, num_data_leaves: int) -> tuple[Use, ...]:
    """For a program whose first arguments are the leaves of the data."""
    given = [[Use(i, 0)] if i < num_data_leaves else None for i in range(len(program.in_avals))]
    uses = [use for use in _uses(program, given) if not is_traced(use.source)]
    # Constants are copied, for the reason that `tracing.own_constants` gives.
    return tuple(
        use if type(use.source) is int else use._replace(source=np.array(use.source))
        for use in uses
    )


def _uses(program: Any, given: Sequence[Any]) -> Iterator[Use]:
    jaxpr = program.jaxpr
    # What each variable holds: one source, or one for each entry along its last axis.
    origins = [*given, *([Use(value, 0)] for value in program.consts)]
    variables = (*jaxpr.invars, *jaxpr.constvars)
    held = {id(v): o for v, o in zip(variables, origins, strict=True) if _is_integer(v)}
    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, [held.get(id(atom)) for atom in eqn.invars]
        if not any(inputs) or not eqn.outvars:
            continue
        first, last, result = inputs[0], eqn.invars[-1], id(eqn.outvars[0])
        constant = int(last.val) if isinstance(last, Literal) and _is_whole_scalar(last) else None
        if name in _KEEPS_VALUES and first and len(first) == 1 and _is_integer(eqn.outvars[0]):
            held[result] = first
        elif name in ("add", "sub") and first and constant is not None:
            shift = constant if name == "add" else -constant
            held[result] = [use and use._replace(offset=use.offset + shift) for use in first]
        elif name == "select_n" and _wraps_negatives(inputs[1:]):
            held[result] = inputs[1]
        elif name == "concatenate" and eqn.outvars[0].aval.shape[-1] == len(inputs):
            if all(atom.aval.shape[-1] == 1 for atom in eqn.invars):
                held[result] = [origin[0] if origin else None for origin in inputs]
        elif name == "gather" and eqn.params["mode"].name == "PROMISE_IN_BOUNDS":
            axes, shape = eqn.params["dimension_numbers"].start_index_map, eqn.invars[0].aval.shape
            if len(inputs[1] or ()) == len(axes):
                pairs = zip(inputs[1] or (), axes, strict=True)
                yield from (use._replace(size=shape[axis]) for use, axis in pairs if use)
        elif name in ("jit", "pjit"):
            yield from _uses(eqn.params["jaxpr"], inputs)


def _wraps_negatives(cases: list[Any]) -> bool:
    """JAX chooses between an index and that index plus the size."""
    if len(cases) != 2 or not all(case and len(case) == 1 for case in cases):
        return False
    (plain,), (wrapped,) = cases
    return plain.source is wrapped.source and plain.offset < wrapped.offset


def _is_integer(atom: Any) -> bool:
    return getattr(atom.aval.dtype, "kind", "") in ("i", "u")


def _is_whole_scalar(atom: Any) -> bool:
    return _is_integer(atom) and atom.aval.shape == ()


def require_in_range(uses: Sequence[Use], data: PyTree) -> None:
    leaves = jax.tree.leaves_with_path(data) if uses else []
    for source, offset, size in uses:
        name, values = "An array that the model closes over", source
        if type(source) is int:
            name, values = f"data{jax.tree_util.keystr(leaves[source][0])}", leaves[source][1]
        if is_traced(values) or np.size(values) == 0:
            continue
        low, high = (int(end(np.asarray(values))) + offset for end in (np.min, np.max))
        if high >= size or low < -size:
            raise IndexError(
                f"{name} gives the index {high if high >= size else low} into an axis of size "
                f"{size}. Indices start at 0, so subtract 1 from codes that start at 1. If the "
                'excess is padding, say so with x.at[index].get(mode="clip").'
            )
