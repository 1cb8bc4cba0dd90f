"""What a tuner is, what it sees, and the one schedule that all tuners keep to."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.core.pytrees import PyTree, pytree

# Fractions of a round of warm-up.
SEARCH_ENDS = 0.4
METRIC_ENDS = 0.8
#: The progress that jaxmc's own kernels take to mean that warm-up is over.
FROZEN = 2.0
_LONGEST_FUSED_SUM = 32

#: The kernel that a tuner belongs to, and whatever the tuner carries from step to step.
Tuned = Any
Memory = PyTree


@pytree
class Clock:
    """Step `step` of a round of warm-up that is `length` steps long."""

    step: Array
    length: Array

    @property
    def fraction(self) -> Array:
        """How much of the round is done once this step is."""
        return (self.step + 1) / self.length

    @property
    def searching(self) -> Array:
        """Whether chains may still be far from the posterior."""
        return self.fraction < SEARCH_ENDS

    def stride(self, times: int) -> Array:
        """The gap between events that happen about `times` times in a round."""
        return jnp.maximum(lax.div(self.length, jnp.int32(times)), 1)

    def every(self, times: int) -> Array:
        """Whether this step is one of about `times` evenly spaced ones."""
        return lax.rem(self.step, self.stride(times)) == 0


@dataclass(frozen=True)
class Observation:
    """All chains after one step of warm-up. Arrays have the chain axis last.

    Attributes:
        states: The kernel's states.
        stats: The `stats` of its `Info`.
        feedback: The `feedback` of its `Info`.
        clock: How far warm-up has come.
        context: In a sweep, some numbers of the other blocks, shaped (number, chain).
    """

    states: PyTree
    stats: dict[str, Any]
    feedback: PyTree
    clock: Clock
    context: Array | None = None

    @cached_property
    def explained(self) -> Array | float:
        # The part of each chain's coordinates that the other blocks predict linearly. Taking it
        # away leaves the conditional spread, which is what a Gibbs block can move within.
        size, num_chains = (0, 0) if self.context is None else self.context.shape
        if self.context is None or size == 0 or num_chains < 4 * size + 8:
            return 0.0
        given, own = (x - x.mean(1, keepdims=True) for x in (self.context, self.states.coordinates))
        given = jnp.nan_to_num(given / jnp.linalg.norm(given, axis=1, keepdims=True), posinf=0)
        gram = given @ given.T + 1e-5 * jnp.eye(size)
        slopes = jax.scipy.linalg.solve(gram, given @ own.T, assume_a="pos")
        return jnp.nan_to_num(slopes.T @ given, posinf=0, neginf=0)


class Tuner(NamedTuple):
    """A pair of pure functions that each return `(kernel, memory)`.

    Attributes:
        init: `init(kernel, states)` fills in the kernel's numbers and starts the memory.
        update: `update(kernel, memory, observation)` improves them after a step of warm-up.
            None if there is nothing to learn.
    """

    init: Callable[[Tuned, PyTree], tuple[Tuned, Memory]] = lambda kernel, states: (kernel, None)
    update: Callable[[Tuned, Memory, Observation], tuple[Tuned, Memory]] | None = None


def chain(*tuners: Tuner) -> Tuner:
    """A tuner that applies these in turn, each to the kernel that the one before returned."""

    def init(kernel: Tuned, states: PyTree) -> tuple[Tuned, Memory]:
        memories = []
        for tuner in tuners:
            kernel, memory = tuner.init(kernel, states)
            memories.append(memory)
        return kernel, memories

    def update(kernel: Tuned, memories: Memory, seen: Observation) -> tuple[Tuned, Memory]:
        memories = list(memories)
        for index, tuner in enumerate(tuners):
            if tuner.update:
                kernel, memories[index] = tuner.update(kernel, memories[index], seen)
        return kernel, memories

    return Tuner(init, update if any(tuner.update for tuner in tuners) else None)


def nested(inner: Tuner, view: Callable[[Observation], Observation] = lambda seen: seen) -> Tuner:
    """A tuner for a kernel that holds another as its field `kernel`."""

    def init(outer: Tuned, states: PyTree) -> tuple[Tuned, Memory]:
        kernel, memory = inner.init(outer.kernel, states)
        return dataclasses.replace(outer, kernel=kernel), memory

    def update(outer: Tuned, memory: Memory, seen: Observation) -> tuple[Tuned, Memory]:
        assert inner.update is not None
        kernel, memory = inner.update(outer.kernel, memory, view(seen))
        return dataclasses.replace(outer, kernel=kernel), memory

    return Tuner(init, update if inner.update else None)


def tunable(kernel: Tuned, name: str) -> Any:
    """The value of the field that a tuner is to learn."""
    fields = dataclasses.fields(kernel) if dataclasses.is_dataclass(kernel) else ()
    names = [field.name for field in fields if not field.metadata.get("static")]
    if name not in names:
        raise TypeError(
            f"A tuner of {type(kernel).__name__} learns the field {name!r}, but the fields that "
            f"can be tuned are {names}. Declare it without static(), or pass field= to the tuner."
        )
    return getattr(kernel, name)


def mean(values: Array) -> Array:
    """The mean over the last axis. XLA compiles three kernels for a long sum, and one for this."""
    *lead, size = values.shape
    width = math.gcd(size, _LONGEST_FUSED_SUM)
    return values.reshape(*lead, size // width, width).sum((-2, -1), dtype=float) / size
