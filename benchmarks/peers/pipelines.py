"""BlackJAX as a researcher would set it up for many fits, or for a training loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.models import spectra
from benchmarks.timing import across_cores

NUM_WARMUP = 300
# Under vmap every chain waits for the longest trajectory, so small batches are faster than one.
BATCH_SIZE = 250


def nuts_on_spectra(data: np.ndarray, num_draws: int) -> Callable[[], dict[str, np.ndarray]]:
    """One adapted chain for each pixel, under `jit(vmap(...))`, in batches on all cores."""
    import blackjax
    from blackjax.adaptation.base import get_filter_adapt_info_fn

    def natural(u: jax.Array) -> dict[str, jax.Array]:
        return {"height": jnp.exp(u[..., 0]), "centre": 10 * jax.nn.sigmoid(u[..., 1]) - 5}

    def fit(key: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        def log_density(u: jax.Array) -> jax.Array:
            log_jacobian = u[0] + jax.nn.log_sigmoid(u[1]) + jax.nn.log_sigmoid(-u[1])
            return spectra.log_density(natural(u), y) + log_jacobian

        keys, quiet = jax.random.split(key, num_draws + 1), get_filter_adapt_info_fn()
        warmup = blackjax.window_adaptation(blackjax.nuts, log_density, adaptation_info_fn=quiet)
        (state, tuned), _ = warmup.run(keys[0], jnp.array([np.log(2), 0]), NUM_WARMUP)
        kernel = blackjax.nuts(log_density, **tuned)

        def step(state: Any, key: jax.Array) -> Any:
            state = kernel.step(key, state)[0]
            return state, state.position

        return natural(lax.scan(step, state, keys[1:])[1][None])

    def call() -> dict[str, np.ndarray]:
        keys = jax.random.split(jax.random.key(0), len(data)).reshape(-1, BATCH_SIZE)
        ys = jnp.asarray(data).reshape(*keys.shape, -1)
        compiled = jax.jit(jax.vmap(fit)).lower(keys[0], ys[0]).compile()
        batches = across_cores(lambda batch: compiled(*batch), zip(keys, ys, strict=True))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)

    return call


def five_step_hmc(log_density: Callable, step_size: float) -> tuple[Callable, Callable]:
    """An `init` and a `step` like those of `persistent`. The data may change between steps."""
    import blackjax

    def kernel(position: jax.Array, data: Any) -> Any:
        return blackjax.hmc(lambda z: log_density(z, data), step_size, jnp.ones_like(position), 5)

    def init(key: jax.Array, position: jax.Array, data: Any) -> Any:
        return kernel(position, data).init(position)

    def step(key: jax.Array, state: Any, data: Any) -> Any:
        return kernel(state.position, data).step(key, init(key, state.position, data))[0]

    return init, step
