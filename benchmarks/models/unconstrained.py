"""A model as a density on a flat real vector, which is how the peers take it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.models.model import Model, Position


class Unconstrained:
    """Uses jaxmc's transforms, so that every sampler faces the same geometry."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._data = jax.device_put(model.data)
        free = {name: jnp.asarray(value, float) for name, value in model.init.items()}
        free |= {name: c.unconstrain(free[name]) for name, c in model.constraints.items()}
        self.init, self._unravel = ravel_pytree(free)

    def constrain(self, flat: jax.Array) -> tuple[Position, jax.Array]:
        position, log_jacobian = self._unravel(flat), jnp.zeros(())
        for name, constraint in self.model.constraints.items():
            position[name], term = constraint.constrain(position[name])
            log_jacobian += jnp.sum(term)
        return position, log_jacobian

    def log_density(self, flat: jax.Array) -> jax.Array:
        position, log_jacobian = self.constrain(flat)
        # The data are constants of the peer's program, so its compiler may fold them.
        return self.model.log_density(position, self._data) + log_jacobian

    def starts(self, key: jax.Array, num_chains: int, radius: float = 2.0) -> jax.Array:
        """Uniform around `init`; a radius of 2 is the default of Stan and NumPyro."""
        shape = (num_chains, self.init.size)
        return self.init + jax.random.uniform(key, shape, minval=-radius, maxval=radius)

    def natural(self, flat_draws: jax.Array | np.ndarray) -> Position:
        """Map a (chain, draw, dimension) array to draws on the natural scale."""
        return jax.vmap(jax.vmap(self.constrain))(jnp.asarray(flat_draws, self.init.dtype))[0]
