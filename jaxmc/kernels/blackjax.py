"""A BlackJAX algorithm as a kernel, which needs no import of BlackJAX.

Given as a function of a log density, it moves in unconstrained coordinates, alone or in a sweep.
Given already bound to a density, it moves the position itself, and is checked against the run's.
"""

import contextlib
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.pytrees import Opaque, PyTree, pytree, static
from jaxmc.kernels.base import Info, Kernel, Spec, State, Stats, evaluations
from jaxmc.model.coordinates import Coordinates
from jaxmc.model.findings import Check
from jaxmc.model.target import Target
from jaxmc.noise import Noise

# The fields of BlackJAX's info that the checks read, and their names here.
_STATS = {
    "acceptance_rate": "acceptance",
    "is_divergent": "diverging",
    "energy": "energy",
    "num_integration_steps": "num_gradients",
}
# The fields of its states that follow from the position. Any others, such as a momentum, persist.
_CACHED = ("position", "logdensity", "logdensity_grad")
_MOST_MISMATCH, _ROUNDING = 0.05, 1e-4


def _is_algorithm(value: Any) -> bool:
    """Whether it has BlackJAX's `step(key, state)`, which unlike jaxmc's takes no target."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return callable(value.init) and len(inspect.signature(value.step).parameters) == 2
    return False


def from_blackjax(given: Any) -> Kernel | None:
    """The kernel for an algorithm, or for a function that makes one. None for anything else."""
    if _is_algorithm(given):
        return Blackjax(Opaque(given), is_bound=True)
    with contextlib.suppress(Exception):  # It may be any function of the user's.
        if _is_algorithm(given(lambda position: 0.0)):
            return Blackjax(Opaque(given), is_bound=False)
    return None


@pytree
class BlackjaxState(State):
    inner: Any


@pytree(stored_as="blackjax")
class Blackjax(Kernel):
    given: Opaque = static()
    is_bound: bool = static()

    def _algorithm(self, target: Target, position: PyTree) -> Any:
        if self.is_bound:
            return self.given.value
        space = Coordinates(target, position)
        return self.given.value(lambda free: -space.point(space.flattened(free)).potential)

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: BlackjaxState | None = None,
        log_density: Array | None = None,
    ) -> BlackjaxState:
        free, init = position, self._algorithm(target, position).init
        if not self.is_bound:
            space = Coordinates(target, position)
            free = space.shaped(space.unconstrain(position))
        takes_key = len(inspect.signature(init).parameters) > 1
        inner = init(free, jax.random.key(0)) if takes_key else init(free)
        if previous is not None:
            fresh = {name: getattr(inner, name) for name in _CACHED if name in inner._fields}
            inner = previous.inner._replace(**fresh)
        return BlackjaxState(
            position, target(position) if log_density is None else log_density, inner
        )

    def move(self, noise: Noise, target: Target, state: BlackjaxState) -> tuple[State, Info]:
        inner, info = self._algorithm(target, state.position).step(noise.key(), state.inner)
        position = inner.position
        if not self.is_bound:
            space = Coordinates(target, state.position)
            position = space.constrain(space.flattened(position))[0]
        return BlackjaxState(position, target(position), inner), Info(_stats_of(info))

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        def moved(noise: Noise) -> tuple[Any, Any]:
            return (state := self.enter(target, position)), self.move(noise, target, state)[0]

        def check(noise: Noise, _: Array) -> Check:
            before, after = moved(noise)
            own = after.inner.logdensity - before.inner.logdensity
            mismatch = abs(own - (after.log_density - before.log_density))
            mismatch = jnp.nan_to_num(mismatch, nan=jnp.inf, posinf=jnp.inf)
            message = (
                f"The BlackJAX kernel for {target.label} was built on another density than "
                "log_density with its constraints (off by {size:.3g}). Let jaxmc give it the "
                "density, as in kernel=lambda f: blackjax.nuts(f, step_size, inverse_mass_matrix)."
            )
            allowed = _MOST_MISMATCH + _ROUNDING * abs(before.log_density)
            return Check(mismatch / allowed, mismatch, message)

        return Spec(checks=(check,) if self.is_bound else (), user_code=(moved,))


def _stats_of(info: Any) -> Stats:
    stats = {ours: jnp.asarray(getattr(info, x)) for x, ours in _STATS.items() if hasattr(info, x)}
    return stats | evaluations(stats.get("num_gradients", 1))
