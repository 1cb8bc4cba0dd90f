"""Map single-chain code over many chains, with the chain axis last.

A CPU is fastest when its vector instructions run across chains. `jax.vmap(in_axes=-1)` does not
keep the chains last: its rules move them to the front at every broadcast, reshape and loop. On CPU,
`map_chains` therefore traces the function for one chain and replays it with rules that never
transpose. Operations without such a rule go through `jax.vmap`, and so does a whole program that
has side effects or values that are not arrays. The result is always that of `jax.vmap`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jaxmc.core.chain_map.interpreter import Interpreter
from jaxmc.core.chain_map.values import Value, for_half, materialise
from jaxmc.core.internals import may_be_high
from jaxmc.core.jaxprs import trace
from jaxmc.core.primitives import CHAIN_AXIS
from jaxmc.core.pytrees import PyTree, backend

__all__ = [
    "CHAIN_AXIS",
    "chains_first",
    "chains_last",
    "for_half",
    "map_chains",
    "materialise",
    "one_chain",
    "with_batch_last",
]


def map_chains(fn: Callable[..., Any], *args: PyTree, is_named: bool = False) -> Any:
    """`jax.vmap(fn, -1, -1)(*args)`. Shared values go in `fn`'s closure.

    If the axis `is_named`, `fn` may look at other chains along `CHAIN_AXIS`. Otherwise JAX can
    reuse what it has traced for any other number of chains, which halves the time to trace.
    """
    leaves = jax.tree.leaves(args)
    size = leaves[0].shape[-1]
    axes = [(CHAIN_AXIS, size)] if is_named else None
    program, shapes = trace(fn, *one_chain(args), axis_env=axes, return_shape=True)
    if backend() == "cpu" and _is_replayable(program.jaxpr):
        values = Interpreter(size).run(program, [Value(leaf, True) for leaf in leaves])
        outputs = [value.spread(size) for value in values]
    else:
        replay = partial(jax.core.eval_jaxpr, program.jaxpr, program.consts)
        outputs = jax.vmap(replay, 0, -1, axis_name=CHAIN_AXIS)(*chains_first(leaves))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def with_batch_last(fn: Callable[[list[Any]], PyTree]) -> Callable[[list[Any]], PyTree]:
    """A function of some arrays that a caller's `jax.vmap` maps as if they were chains."""
    mappable = jax.custom_batching.custom_vmap(fn)

    @mappable.def_vmap
    def mapped(size: int, is_mapped: list[list[bool]], arrays: list[Any]) -> tuple[PyTree, PyTree]:
        own = {index: array for index, array in enumerate(arrays) if is_mapped[0][index]}

        def one(own: dict[int, Any]) -> PyTree:
            return fn([own.get(index, array) for index, array in enumerate(arrays)])

        outputs = chains_first(map_chains(one, chains_last(own)))
        return outputs, jax.tree.map(lambda _: True, outputs)

    return mappable


def _is_replayable(jaxpr: Any) -> bool:
    """Whether it is a pure function of arrays. Looking along a mapped axis counts as an effect."""
    if any(type(effect).__name__ != "NamedAxisEffect" for effect in jaxpr.effects):
        return False
    # Only a "high" program can hold values of a user's own types.
    return not may_be_high(jaxpr) or all(
        all(isinstance(atom.aval, jax.core.ShapedArray) for atom in (*eqn.invars, *eqn.outvars))
        and all(map(_is_replayable, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def one_chain(tree: PyTree) -> PyTree:
    """The shapes and types that one chain of `tree` has."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), tree)


def chains_first(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), tree)


def chains_last(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), tree)
