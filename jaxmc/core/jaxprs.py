"""Questions about a function that only its trace can answer."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxmc.core.pytrees import PyTree, is_float, is_key


def trace(fn: Callable[..., Any], *examples: PyTree, **options: Any) -> Any:
    """The jaxpr of `fn` as it behaves now."""
    # JAX caches traces by function identity, which would hide a change in a global or closure.
    return jax.make_jaxpr(lambda *args: fn(*args), **options)(*examples)


def own_constants(program: Any) -> list[Any]:
    """The program's constants, with NumPy arrays copied.

    JAX converts a closed-over NumPy array once and reuses the result for as long as anything
    holds it, even after the precision has changed. So nothing that is kept may hold the original.
    """
    return [np.array(value) if isinstance(value, np.ndarray) else value for value in program.consts]


def open_closure(fn: Callable[[], Any]) -> tuple[Callable[[list[Any]], Any], list[Any]]:
    """Split `fn` into `(opened, closed_over)` with `opened(closed_over) == fn()`."""
    program, shapes = trace(fn, return_shape=True)
    structure = jax.tree.structure(shapes)

    def opened(closed_over: list[Any]) -> Any:
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(program.jaxpr, closed_over))

    return opened, own_constants(program)


def concrete(value: Any) -> Any:
    """The value itself if it is known, as it is under an eager `grad`, and otherwise None."""
    return value.to_concrete_value() if isinstance(value, jax.core.Tracer) else value


def refusing_derivative(message: str) -> Callable[[Any], Any]:
    """An identity on trees that raises an error if it is differentiated."""
    guard = jax.custom_jvp(lambda value: value)

    @guard.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    def guard_leaf(leaf: Any) -> Any:
        return guard(leaf) if isinstance(leaf, jax.core.Tracer) and is_float(leaf) else leaf

    return lambda tree: jax.tree.map(guard_leaf, tree)


def reached_outputs(
    program: Any, flags: list[bool], is_source: Callable[[Any], bool] = lambda eqn: False
) -> list[bool]:
    """Which outputs of a jaxpr may depend on the flagged inputs, or on source equations."""
    reached = {id(var) for var, flag in zip(program.jaxpr.invars, flags, strict=True) if flag}
    for eqn in program.jaxpr.eqns:
        if is_source(eqn) or any(id(atom) in reached for atom in eqn.invars):
            reached.update(map(id, eqn.outvars))
    return [id(atom) in reached for atom in program.jaxpr.outvars]


def used_leaves(fn: Callable[[PyTree], Any], argument: PyTree) -> list[bool]:
    """For each leaf of the argument, whether `fn`'s result may depend on it."""
    program, indices = trace(fn, argument), range(len(jax.tree.leaves(argument)))
    return [any(reached_outputs(program, [other == i for other in indices])) for i in indices]


def calls_back(program: Any) -> bool:
    """Whether it calls Python code, which is not part of the trace and so escapes its digest."""
    if isinstance(program, tuple | list):
        return any(map(calls_back, program))
    return any(
        "callback" in eqn.primitive.name or calls_back([*eqn.params.values()])
        for eqn in getattr(program, "eqns", ())
    )


def digest_arrays(tree: PyTree) -> str:
    """A hash of the shapes, types and contents of the leaves."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def digest_program(program: Any, with_constants: bool = True) -> str:
    """A hash of what a jaxpr computes, the same in every process with this version of JAX."""
    jaxpr = getattr(program, "jaxpr", program)
    numbers: dict[int, int] = {}

    def name(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return np.asarray(atom.val).tobytes()
        return numbers.setdefault(id(atom), len(numbers))

    def parameter(value: Any) -> Any:
        if hasattr(value, "eqns"):
            return digest_program(value)
        if type(value) is tuple:
            return [parameter(entry) for entry in value]
        return None if callable(value) else value

    inputs = (*jaxpr.constvars, *jaxpr.invars)
    lines: list[Any] = [[(name(v), v.aval.shape, v.aval.dtype.name) for v in inputs]]
    for eqn in jaxpr.eqns:
        options = [parameter(value) for key, value in eqn.params.items() if "_fun" not in key]
        lines.append((eqn.primitive.name, *map(name, (*eqn.invars, *eqn.outvars)), options))
    constants = getattr(program, "consts", ()) if with_constants else ()
    lines += [*map(name, jaxpr.outvars), digest_arrays(constants)]
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(lines)).encode()).hexdigest()
