"""A Metropolis walk on the integers, for counts with no upper bound."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxmc.core.arguments import require_positive
from jaxmc.core.pytrees import PyTree, pytree, static
from jaxmc.kernels.base import Info, Kernel, Spec, State, by_leaf, evaluations
from jaxmc.kernels.metropolis import accept_or_reject, acceptance_probability
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.step_size import steering
from jaxmc.tuning.tuner import Tuner, chain

# The best acceptance rate of a random walk in one dimension.
_GOAL = 0.44
_SCALE_LIMITS = (0.5, 1e8)


def integer_walk(scale: float | None = None) -> Kernel:
    """Metropolis steps on whole numbers, one site after another.

    A step is a Gaussian with standard deviation `scale`, rounded away from zero. None learns a
    scale for each site.
    """
    require_positive("scale", scale)
    return IntegerWalk(scale, learns=scale is None)


@pytree(stored_as="integer_walk")
class IntegerWalk(Kernel):
    scale: Any
    learns: bool = static()

    def _scales(self, size: int) -> Array:
        return jnp.broadcast_to(jnp.asarray(1 if self.scale is None else self.scale, float), size)

    def move(self, noise: Noise, target: Target, state: State) -> tuple[State, Info]:
        sites, unravel = ravel_pytree(state.position)
        steps = self._scales(sites.size) * noise.normal((sites.size,))
        steps = (jnp.sign(steps) * jnp.ceil(jnp.abs(steps))).astype(sites.dtype)

        def update(current: tuple[Array, Array], site: Array) -> tuple[Any, Any]:
            sites, log_density = current
            moved = lax.dynamic_update_index_in_dim(sites, sites[site] + steps[site], site, 0)
            proposal = (moved, target(unravel(moved)))
            log_ratio = proposal[1] - log_density
            current, stats = accept_or_reject(noise.at(site), current, proposal, log_ratio)
            return current, (stats, acceptance_probability(log_ratio))

        start = (sites, state.log_density)
        (sites, log_density), (stats, chances) = lax.scan(update, start, jnp.arange(sites.size))
        stats = {name: value.mean(dtype=float) for name, value in stats.items()}
        return State(unravel(sites), log_density), Info(stats | evaluations(sites.size), chances)

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        return Spec(num_warmup=300, discrete=by_leaf(position, int))

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        size = ravel_pytree(position)[0].size
        fill = Tuner(lambda kernel, _: (replace(kernel, scale=kernel._scales(size)), None))
        learn = steering("scale", lambda seen: seen.feedback - _GOAL, _SCALE_LIMITS)
        return chain(fill, learn) if self.learns else fill
