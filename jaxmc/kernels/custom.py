"""Kernels that users write: a subclass of `Kernel`, or any object with `init` and `step`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from operator import not_
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmc.core.jaxprs import equations, reached_outputs, repeats_in_loop, trace
from jaxmc.core.pytrees import Opaque, PyTree, leaf_names, pytree, same_structure, static
from jaxmc.core.variables import quoted, variables
from jaxmc.kernels.base import ChainState, Info, Kernel, Spec, State, parts
from jaxmc.kernels.blackjax import from_blackjax
from jaxmc.model.constraints import Integers
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Clock, Observation, Tuner

_RETIRED_HOOKS = "prepare tune warming plan user_code check discrete_types finite_values evidence"


def as_kernel(kernel: Any, where: str) -> Kernel:
    if isinstance(kernel, Kernel) and type(kernel).step is Kernel.step:
        _require_protocol(kernel)
        return kernel
    if algorithm := from_blackjax(kernel):
        return algorithm
    if hasattr(kernel, "init") and hasattr(kernel, "step") and not isinstance(kernel, type):
        return Custom(Opaque(kernel))
    message = f"{where} must be a kernel, with init and step, but got {kernel!r}."
    if callable(kernel):
        message += (
            " Call it to make one, as in jaxmc.random_walk(), or wrap a function of your own in "
            "jaxmc.conditional or jaxmc.conditional_draw. A BlackJAX kernel is given as in "
            "lambda f: blackjax.nuts(f, step_size, inverse_mass_matrix)."
        )
    raise TypeError(message)


def require_pytree(kernel: Kernel | None) -> None:
    for leaf in jax.tree.leaves(kernel):
        if isinstance(leaf, Kernel):
            raise TypeError(
                f"The kernel {type(leaf).__name__} is not a pytree, so it cannot be compiled. Put "
                "@jaxmc.pytree above the class, and list its settings as annotated fields."
            )


def _require_protocol(kernel: Kernel) -> None:
    name = type(kernel).__name__
    hooks = [hook for hook in _RETIRED_HOOKS.split() if callable(getattr(kernel, hook, None))]
    if hooks and is_foreign(kernel):
        raise TypeError(
            f"{name}.{hooks[0]} would never be called. A kernel learns through the method tuner, "
            "which returns a jaxmc.tuning.Tuner, and describes itself through spec."
        )


def is_foreign(kernel: Kernel) -> bool:
    return not type(kernel).__module__.startswith("jaxmc.")


def has_foreign_part(kernel: Kernel) -> bool:
    is_users = is_foreign(kernel) or isinstance(kernel, Custom)
    return is_users or any(map(has_foreign_part, parts(kernel)))


def spec_of(kernel: Kernel, target: Target, position: PyTree, num_chains: int | None) -> Spec:
    """A kernel's spec. All of a user's own subclass counts as the user's code."""
    spec = kernel.spec(target, position, num_chains)
    if not is_foreign(kernel):
        return spec
    return replace(spec, user_code=(*spec.user_code, partial(_exercise, kernel, target, position)))


def _exercise(kernel: Kernel, target: Target, position: PyTree, noise: Noise) -> PyTree:
    """One step of warm-up, with an error for each fault that would otherwise pass unseen."""
    name, tuner = type(kernel).__name__, kernel.tuner(target, position)
    if not isinstance(tuner, Tuner):
        raise TypeError(f"{name}.tuner must return a jaxmc.tuning.Tuner, not {tuner!r}.")

    def as_chains(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf], -1), tree)

    state = kernel.enter(target, position)
    kernel, memory = tuner.init(kernel, as_chains(state))
    kernel = jax.tree.map(jnp.asarray, kernel)
    move = trace(lambda kernel: kernel.move(noise, target, state)[0], kernel)
    if any(repeats_in_loop(eqn, "threefry") for _, eqn in equations(move)):
        raise ValueError(
            f"{name}.move draws the same random numbers in every pass of a loop. Inside the loop, "
            "draw from noise.at(index)."
        )
    moved, info = kernel.move(noise, target, state)
    if tuner.update is None:
        return moved, info
    clock = Clock(jnp.int32(0), jnp.int32(1))
    seen = Observation(as_chains(moved), as_chains(info.stats), as_chains(info.feedback), clock)
    tuned, memory = tuner.update(kernel, memory, seen)
    leaves = jax.tree.leaves(kernel)
    if not same_structure(tuned, kernel):
        raise TypeError(f"The tuner of {name} may change only its numbers, not a static() field.")
    fields = [leaf_name.partition(".")[0] for leaf_name in leaf_names(kernel)]
    changes = zip(fields, leaves, jax.tree.leaves(tuned), strict=True)
    learned = {field for field, old, new in changes if new is not old}
    is_read = [any(reached_outputs(move, [x == field for x in fields])) for field in learned]
    if not learned or not all(is_read):
        what = f"{name}.move never reads {quoted(compress(learned, map(not_, is_read)))}"
        raise ValueError(
            f"The tuner of {name} would do nothing: {what if learned else 'it changes no field'}. "
            "Return dataclasses.replace(kernel, ...) from update, and use those fields in move."
        )
    return moved, info, tuned, memory


@pytree
class CustomState(State):
    inner: Any


@pytree(stored_as="custom")
class Custom(Kernel):
    """In a block of one variable the user's kernel sees that variable's value alone.

    It gets real numbers, except for flags and for variables constrained to `integers`.
    """

    kernel: Opaque = static()

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: ChainState = None,
        log_density: Array | None = None,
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

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        leaves, constraints = jax.tree.leaves(position), target.constraints_of(position)
        discrete = {
            name: bool if leaf.dtype == bool else int
            for name, leaf, each in zip(leaf_names(position), leaves, constraints, strict=True)
            if leaf.dtype == bool or isinstance(each, Integers)
        }

        def user_code(noise: Noise) -> PyTree:
            return self.move(noise, target, self.enter(target, position))

        return Spec(discrete=discrete, user_code=(user_code,))


def _wrap(inner: Any, like: PyTree, target: Target) -> CustomState:
    position = (
        inner.get("position") if isinstance(inner, Mapping) else getattr(inner, "position", None)
    )
    if position is None:
        raise TypeError(f"A kernel's state must have a `position`, but got {inner!r}.")
    position = {target.names[0]: position} if target.is_bare else position
    position = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), position, like)
    return CustomState(position, None, inner)
