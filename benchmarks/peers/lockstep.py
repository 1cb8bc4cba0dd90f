"""The `vmap` and `scan` that users write around a single-chain kernel."""

from collections.abc import Callable
from typing import Any

import jax


def run_chain(step: Callable, key: jax.Array, state: Any, num_steps: int, keep: Callable) -> Any:
    """Stack `keep(state)` over `num_steps` of `step(key, state) -> (state, info)`."""

    def advance(state: Any, key: jax.Array) -> tuple[Any, Any]:
        state, _ = step(key, state)
        return state, keep(state)

    return jax.lax.scan(advance, state, jax.random.split(key, num_steps))[1]


def run_chains(
    step: Callable,
    key: jax.Array,
    states: Any,
    num_steps: int,
    keep: Callable = lambda state: state.position,
) -> Any:
    keys = jax.random.split(key, len(jax.tree.leaves(states)[0]))
    return jax.vmap(lambda key, state: run_chain(step, key, state, num_steps, keep))(keys, states)
