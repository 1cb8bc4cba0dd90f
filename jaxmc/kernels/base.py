"""What every kernel is: a frozen pytree that moves one chain, describes itself, and may learn."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.pytrees import (
    AnyArray,
    PyTree,
    default_float,
    instances,
    leaf_names,
    precision,
    pytree,
    stored_name,
)
from jaxmc.model.data import as_arrays, fix_settings
from jaxmc.model.findings import Check, Problem
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import Phase, Tuner

#: What a kernel carries for one chain: a pytree with a `position` and a `log_density`.
ChainState = Any
#: What a step reports, by name, and in a sweep by block and then by name.
Stats = dict[str, Any]
EVALUATIONS = "num_evaluations"


@pytree
class State:
    """One chain. `log_density` is None for kernels that never evaluate it."""

    position: PyTree
    log_density: Any


@pytree
class Info:
    """What one step reports: `stats` for the user and `feedback` for the kernel's tuner."""

    stats: Stats
    feedback: PyTree = None

    def __getitem__(self, name: str) -> Any:
        return self.stats[name]


def evaluations(count: Any) -> Stats:
    """The stat that says how often a step evaluated the density, with or without its gradient."""
    return {EVALUATIONS: jnp.asarray(count, float)}


def with_more_evaluations(info: Info, count: Any) -> Info:
    """What an inner kernel reported, with the evaluations of the kernel around it added."""
    total = evaluations(info.stats.get(EVALUATIONS, 0) + count)
    return Info(info.stats | total, info.feedback)


@dataclass(frozen=True)
class Spec:
    """What a run needs to know about a kernel. `a | b` describes a kernel made of two.

    Attributes:
        num_warmup: The default length of warm-up.
        num_draws: The default number of draws.
        num_chains: The default number of chains.
        least_chains: How far that may be lowered for a costly density.
        group_size: How many consecutive chains read each other's positions.
        discrete: The type of each leaf that is moved as discrete, by its name.
        values: The values of each leaf that has finitely many, by its name.
        scale_free: The names of the leaves whose steps are learned from nothing, so that the
            coordinates may be changed to undo a funnel.
        structured: The names of the leaves whose update depends on which elements share a term.
        crosses_modes: Whether a chain can pass between separated modes.
        summed: The stats that add up over repeated steps. The others are averaged.
        checks: Tests of what the user claimed. Each takes a `Noise` and the number of draws so
            far, and returns a `Check` or None.
        check_evaluations: About how often those tests evaluate the density, over all chains.
        user_code: Calls of the user's functions that the kernel holds, each taking a `Noise`.
            They are traced on every call of `sample`, so that a change in one is seen.
    """

    num_warmup: int = 500
    num_draws: int = 1000
    num_chains: int = 128
    group_size: int = 1
    discrete: Mapping[str, type] = field(default_factory=dict)
    values: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    scale_free: tuple[str, ...] = ()
    summed: tuple[str, ...] = ()
    checks: tuple[Callable[[Noise, Array], Check | None], ...] = ()
    check_evaluations: int = 3000
    user_code: tuple[Callable[[Noise], PyTree], ...] = ()
    least_chains: int = 128
    structured: tuple[str, ...] = ()
    crosses_modes: bool = False

    def __or__(self, other: "Spec") -> "Spec":
        def merged(name: str, ours: Any, theirs: Any) -> Any:
            if isinstance(ours, int):
                return (math.lcm if name == "group_size" else max)(ours, theirs)
            return ours + theirs if isinstance(ours, tuple) else {**ours, **theirs}

        return Spec(**{n: merged(n, x, getattr(other, n)) for n, x in vars(self).items()})


class Kernel:
    """A Markov transition for one chain.

    `init` and `step` are for your own loops. A subclass is declared with `@jaxmc.pytree`, and
    defines `move` and whichever of `enter`, `spec` and `tuner` it has a use for.
    """

    def init(self, target: Target, position: PyTree) -> ChainState:
        """The state of one chain at a position."""
        with precision():
            position = typed_position(self, target, position)
            return self.enter(target, jax.tree.map(jnp.asarray, position))

    def step(self, key: Array, target: Target, state: ChainState) -> tuple[ChainState, Info]:
        """Move one chain once. The target may differ from the one that made the state."""
        with precision():
            return self.move(Noise.of(key), target, self.enter(target, state.position, state))

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: ChainState = None,
        log_density: Array | None = None,
    ) -> ChainState:
        """The state at a position, with every cached value fresh.

        `previous` is this chain's last state, and `log_density` the position's if it is known.
        """
        return State(position, target(position) if log_density is None else log_density)

    def move(self, noise: Noise, target: Target, state: ChainState) -> tuple[ChainState, Info]:
        """One transition from a state whose cached values are fresh."""
        raise NotImplementedError(f"{type(self).__name__} must define move(noise, target, state).")

    def during(self, phase: Phase) -> "Kernel":
        """The kernel as it moves at this point of a run. By default only its parts may differ.

        Like a tuner, it is written for NumPy and JAX alike. Its structure must not depend on the
        progress, so that one compiled program serves the whole run.
        """

        def is_part(node: Any) -> bool:
            return node is not self and isinstance(node, Kernel)

        return jax.tree.map(lambda x: x.during(phase) if is_part(x) else x, self, is_leaf=is_part)

    @property
    def can_stand_still(self) -> bool:
        """Whether a step whose phase `is_still` gives the `Point` at the state's coordinates.

        The compiled steps then serve to evaluate the density, which need not be compiled again.
        """
        return False

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        """What a run needs to know. `num_chains` is None until it has been chosen."""
        return Spec()

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        """What learns this kernel's numbers during warm-up. By default nothing does."""
        return Tuner()

    def __str__(self) -> str:
        return (stored_name(type(self)) or type(self).__name__).replace("_", " ")


class Collapsed:
    """The state of a kernel that sums some variables out. `marginal` is that of the others."""

    @property
    def marginal(self) -> ChainState:
        raise NotImplementedError


class Nested(Kernel):
    """A kernel that holds another, and has the same state."""

    kernel: Kernel

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: ChainState = None,
        log_density: Array | None = None,
    ) -> ChainState:
        return self.kernel.enter(target, position, previous, log_density)


class Wrapper(Nested):
    """Something that `sample` puts around a `kernel`, whose tuned numbers it shows as its own."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "kernel":
            raise AttributeError(name)
        return getattr(self.kernel, name)

    def __str__(self) -> str:
        return f"{super().__str__()} {self.kernel}"


class Judge:
    """A kernel whose stats only it can read. They are each chain's means over the draws."""

    def problems(self, stats: Stats, num_steps: int) -> Iterator[Problem]:
        raise NotImplementedError

    def evidence(self, stats: Stats) -> tuple[AnyArray, AnyArray]:
        """The log normalising constant and its standard error, if it estimates them."""
        return None, None


def parts(kernel: Kernel) -> list[Kernel]:
    """The kernels that this one is directly made of."""
    return instances(jax.tree.leaves(kernel, is_leaf=lambda node: node is not kernel), Kernel)


def by_leaf(position: PyTree, value: Any) -> dict[str, Any]:
    """The same value for every leaf of a position, by the leaves' names."""
    return dict.fromkeys(leaf_names(position), value)


def typed_position(kernel: Kernel, target: Target, position: PyTree) -> PyTree:
    """A position as arrays: real numbers, however they were typed, unless they are discrete."""
    position = as_arrays(fix_settings(position), "init")
    leaves, structure = jax.tree.flatten(position)
    if not leaves or not all(isinstance(x, numbers.Real | np.ndarray | jax.Array) for x in leaves):
        raise TypeError(f"A position must be made of numbers and arrays, but got {position!r}.")
    leaves = [leaf if isinstance(leaf, jax.core.Tracer) else np.asarray(leaf) for leaf in leaves]
    position = jax.tree.unflatten(structure, leaves)
    target.validate(position)
    discrete = kernel.spec(target, position, None).discrete
    types = [discrete.get(name, default_float()) for name in leaf_names(position)]
    typed = [
        leaf.astype(jax.dtypes.canonicalize_dtype(dtype))
        for leaf, dtype in zip(leaves, types, strict=True)
    ]
    return jax.tree.unflatten(structure, typed)
