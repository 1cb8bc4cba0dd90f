"""Fit a user's own kernel, which has only `init` and `step`, to the kernel protocol."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.pytrees import Opaque, PyTree, leaf_names, pytree, static
from jaxmc.core.variables import variables
from jaxmc.kernels.base import Info, Kernel, State
from jaxmc.model.constraints import Integers
from jaxmc.model.target import Target
from jaxmc.noise import Noise


def as_kernel(kernel: Any, where: str) -> Kernel:
    if isinstance(kernel, Kernel) and type(kernel).step is Kernel.step:
        return kernel
    if hasattr(kernel, "init") and hasattr(kernel, "step") and not isinstance(kernel, type):
        return Custom(Opaque(kernel))
    message = f"{where} must be a kernel, with init and step, but got {kernel!r}."
    if callable(kernel):
        message += (
            " Call it to make one, as in jaxmc.random_walk(), or wrap a function of your own in "
            "jaxmc.conditional or jaxmc.conditional_draw."
        )
    raise TypeError(message)


@pytree
class CustomState(State):
    inner: Any


@pytree
class Custom(Kernel):
    """In a block of one variable the user's kernel sees that variable's value alone.

    It gets real numbers, except for flags and for variables constrained to `integers`.
    """

    kernel: Opaque = static()

    def enter(
        self, target: Target, position: PyTree, previous: Any = None, log_density: Any = None
    ) -> CustomState:
        target = target.replace(is_bare=len(target.names) == 1)
        value = position[target.names[0]] if target.is_bare else position
        return _wrap(self.kernel.value.init(target, value), position, target)

    def move(self, noise: Noise, target: Target, state: CustomState) -> tuple[CustomState, Info]:
        target = target.replace(is_bare=len(target.names) == 1)
        stepped = self.kernel.value.step(noise.key(), target, state.inner)
        if not (type(stepped) is tuple and len(stepped) == 2):
            raise TypeError(f"step of {self.kernel!r} must return (state, info); info may be None.")
        inner, info = stepped
        info = info.stats if isinstance(info, Info) else variables(info) or {"info": info}
        stats = dict(zip(leaf_names(info), map(jnp.asarray, jax.tree.leaves(info)), strict=True))
        return _wrap(inner, state.position, target), Info(stats)

    def user_code(self, noise: Noise, target: Target, position: PyTree) -> Any:
        return self.move(noise, target, self.enter(target, position))[0].position

    def discrete_types(self, target: Target, position: PyTree) -> list[Any]:
        pairs = zip(jax.tree.leaves(position), target.constraints_of(position), strict=True)
        return [
            bool if leaf.dtype == bool else int if isinstance(constraint, Integers) else None
            for leaf, constraint in pairs
        ]


def _wrap(inner: Any, like: PyTree, target: Target) -> CustomState:
    position = (
        inner.get("position") if isinstance(inner, Mapping) else getattr(inner, "position", None)
    )
    if position is None:
        raise TypeError(f"A kernel's state must have a `position`, but got {inner!r}.")
    position = {target.names[0]: position} if target.is_bare else position
    position = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), position, like)
    return CustomState(position, None, inner)
