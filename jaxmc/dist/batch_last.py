"""Keep draws of a few numbers per key vectorised under an ordinary `jax.vmap`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap

from jaxmc.core.chain_map import chains_first, chains_last, map_chains


def with_batch_last(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, computed with the mapped axis last when it is vmapped. The values are the same.

    `jax.vmap` puts its axis first. If the axis after it is short, XLA falls back to scalar code.
    """
    wrapped = custom_vmap(fn)

    @wrapped.def_vmap
    def rule(size: int, is_mapped: Any, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        flags = jax.tree.leaves(is_mapped)
        mapped = {index: leaf for index, leaf in enumerate(leaves) if flags[index]}

        def for_one(own: dict[int, Any]) -> Any:
            merged = [own.get(index, leaf) for index, leaf in enumerate(leaves)]
            return fn(*jax.tree.unflatten(structure, merged))

        outputs = chains_first(map_chains(for_one, chains_last(mapped)))
        return outputs, jax.tree.map(lambda _: True, outputs)

    return wrapped
