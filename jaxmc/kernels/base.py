"""What every kernel is: a frozen pytree that moves one chain and learns from many."""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import PyTree, default_float, full_precision, leaf_names, pytree, static
from jaxmc.model.data import as_arrays
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.clock import Clock


@pytree
class State:
    """One chain. `log_density` is None for kernels that never evaluate it."""

    position: PyTree
    log_density: Any


@pytree
class Info:
    """What one step reports: `stats` for the user and `feedback` for the kernel's tuner."""

    stats: dict[str, Any]
    feedback: Any = None

    def __getitem__(self, name: str) -> Any:
        return self.stats[name]


@pytree
class Check:
    """A test of the user's code, failed if any chain's `severity` exceeds 1.

    `message` has a place for `size`, the figure to show.
    """

    severity: Array
    size: Array
    message: str = static()


@dataclass(frozen=True)
class Plan:
    """A kernel's default run, and how many of its chains must move together."""

    num_warmup: int
    num_draws: int
    team: int = 1
    num_chains: int = 128

    def __or__(self, other: "Plan") -> "Plan":
        longest = max(self.num_warmup, other.num_warmup), max(self.num_draws, other.num_draws)
        return Plan(
            *longest, math.lcm(self.team, other.team), max(self.num_chains, other.num_chains)
        )


class Part(NamedTuple):
    """An elementary kernel, with the target and variables that it sees."""

    kernel: "Kernel"
    target: Target
    position: PyTree


class Kernel:
    """A Markov transition for one chain.

    `init` and `step` are for your own loops. A subclass defines `move`, and whichever of the
    other methods it has a use for.
    """

    #: Whether it moves freely in unconstrained coordinates, so that another move may do so too.
    uses_coordinates: ClassVar[bool] = False

    def init(self, target: Target, position: PyTree) -> Any:
        """The state of one chain at a position."""
        position = typed_position(self, target, position)
        target.validate(position)
        with full_precision():
            return self.enter(target, jax.tree.map(jnp.asarray, position))

    def step(self, key: Array, target: Target, state: Any) -> tuple[Any, Info]:
        """Move one chain once. The target may differ from the one that made the state."""
        with full_precision():
            return self.move(Noise.of(key), target, self.enter(target, state.position, state))

    def enter(
        self, target: Target, position: PyTree, previous: Any = None, log_density: Any = None
    ) -> Any:
        """The state at a position, with every cached value fresh.

        `previous` is this chain's last state, and `log_density` the position's if it is known.
        """
        return State(position, target(position) if log_density is None else log_density)

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        """One transition from a state whose cached values are fresh."""
        raise NotImplementedError

    def prepare(self, target: Target, position: PyTree, num_chains: int) -> tuple[Self, Any]:
        """The kernel with every tunable number filled in, and its tuner's memory or None."""
        return self, None

    def tune(self, tuning: Any, feedback: Any, clock: Clock) -> tuple[Self, Any]:
        """A better kernel, given all chains' feedback with the chain axis last."""
        return self, tuning

    def warming(self, clock: Clock) -> Self:
        """The kernel for one step of warm-up, which need not leave the target invariant."""

        def is_inner(node: Any) -> bool:
            return isinstance(node, Kernel) and node is not self

        return jax.tree.map(
            lambda n: n.warming(clock) if is_inner(n) else n, self, is_leaf=is_inner
        )

    def parts(self, target: Target, position: PyTree) -> Iterator[Part]:
        yield Part(self, target, position)

    def plan(self, target: Target, position: PyTree, num_chains: int | None) -> Plan:
        return Plan(num_warmup=500, num_draws=1000)

    def user_code(self, noise: Noise, target: Target, position: PyTree) -> Any:
        """Call each of the user's functions that this kernel holds, and return what they give."""
        return ()

    def discrete_types(self, target: Target, position: PyTree) -> list[Any]:
        """For each leaf, its type if this kernel treats it as discrete, or None."""
        return [None] * len(jax.tree.leaves(position))

    def finite_values(self) -> tuple[Any, ...] | None:
        """The values that this kernel's variables range over, if they are finitely many."""
        return None

    def check(self, noise: Noise, target: Target, position: PyTree) -> Check | None:
        """Test what the user claimed, before sampling. It runs mapped over the chains."""
        return None

    def evidence(self, averages: dict[str, Any]) -> tuple[Any, Any] | None:
        """The log normalising constant and its standard error, from each chain's mean stats."""
        return None


class Composite(Kernel):
    """A kernel made of others. It asks its parts for whatever is a matter of the parts."""

    def _members(self, target: Target, position: PyTree) -> list[Part]:
        raise NotImplementedError

    def parts(self, target: Target, position: PyTree) -> Iterator[Part]:
        for kernel, narrowed, block in self._members(target, position):
            yield from kernel.parts(narrowed, block)

    def plan(self, target: Target, position: PyTree, num_chains: int | None) -> Plan:
        plan = Plan(0, 1)
        for kernel, narrowed, block in self._members(target, position):
            plan = plan | kernel.plan(narrowed, block, num_chains)
        return plan

    def user_code(self, noise: Noise, target: Target, position: PyTree) -> Any:
        return [kernel.user_code(noise, *rest) for kernel, *rest in self._members(target, position)]


def discrete_leaves(kernel: Kernel, target: Target, position: PyTree) -> dict[str, Any]:
    """The types of the discrete leaves of a position, by leaf name."""
    found: dict[str, Any] = {}
    for part in kernel.parts(target, position):
        types = part.kernel.discrete_types(part.target, part.position)
        pairs = zip(leaf_names(part.position), types, strict=True)
        found |= {name: dtype for name, dtype in pairs if dtype is not None}
    return found


def typed_position(kernel: Kernel, target: Target, position: PyTree) -> PyTree:
    """A position as arrays: real numbers, however they were typed, unless they are discrete."""
    position = as_arrays(position, "init")
    leaves, structure = jax.tree.flatten(position)
    if not leaves or not all(isinstance(x, numbers.Real | np.ndarray | jax.Array) for x in leaves):
        raise TypeError(f"A position must be made of numbers and arrays, but got {position!r}.")
    leaves = [leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf) for leaf in leaves]
    discrete = discrete_leaves(kernel, target, jax.tree.unflatten(structure, leaves))
    types = [discrete.get(name, default_float()) for name in leaf_names(position)]
    typed = [
        leaf.astype(jax.dtypes.canonicalize_dtype(dtype))
        for leaf, dtype in zip(leaves, types, strict=True)
    ]
    return jax.tree.unflatten(structure, typed)


def require_positive(name: str, value: Any) -> None:
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer):
            continue
        array = np.asarray(leaf)
        if array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array > 0)).all():
            raise ValueError(f"{name} must be positive and finite, but got {value!r}.")


def require_count(name: str, value: Any, least: int) -> int:
    """`value` as an int. A float such as 1e4 passes if it is whole."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    array = np.asarray(value)
    is_number = array.shape == () and array.dtype.kind in "iuf"
    if not (is_number and float(array).is_integer() and least <= array < 2**31):
        raise ValueError(f"{name} must be a whole number from {least} to 2**31, not {value!r}.")
    return int(array)
