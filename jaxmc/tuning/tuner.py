"""What a tuner is, what it sees, and the one schedule that all tuners keep to.

A tuner sees all chains at once and never reads the model, so nothing is gained by compiling it
with one. jaxmc's own are `portable`: on the host they run as plain NumPy, and under `jit` or on an
accelerator the same lines are traced. Any other tuner is traced.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from jaxmc.core.pytrees import AnyArray, PyTree, default_float, namespace, pytree

# Fractions of a round of warm-up.
SEARCH_ENDS = 0.4
METRIC_ENDS = 0.8
#: The progress of a `Phase` once warm-up is over.
FROZEN = 2.0
# An endless round is held where every tuner still learns. Once its target has been at rest for this
# many steps, it is held where only step sizes do, so that the chains become exact.
_STILL_LEARNING, _AGE_AT_REST = 0.52, 300
_LONGEST_FUSED_SUM = 32

#: The kernel that a tuner belongs to, and whatever the tuner carries from step to step.
Tuned = Any
Memory = PyTree
F = TypeVar("F", bound=Callable[..., Any])


@pytree
class Clock:
    """Step `step` of a round of warm-up that is `length` steps long."""

    step: AnyArray
    length: AnyArray

    @property
    def fraction(self) -> AnyArray:
        """How much of the round is done once this step is."""
        return (self.step + 1) / self.length

    @property
    def searching(self) -> AnyArray:
        """Whether chains may still be far from the posterior."""
        return self.fraction < SEARCH_ENDS

    @property
    def steps_since_search(self) -> AnyArray:
        return namespace(self).maximum(self.fraction - SEARCH_ENDS, 0) * self.length

    def stride(self, times: int) -> AnyArray:
        """The gap between events that happen about `times` times in a round."""
        return namespace((self.length, times)).maximum(self.length // times, 1)

    def every(self, times: int) -> AnyArray:
        """Whether this step is one of about `times` evenly spaced ones."""
        return self.step % self.stride(times) == 0

    def passes(self, fraction: float) -> AnyArray:
        """Whether this is the step that takes the round past this fraction."""
        return (self.step / self.length <= fraction) & (self.fraction > fraction)


@pytree
class EndlessClock(Clock):
    """The clock of chains that follow a moving target: a search, and then no end to the round.

    `step` counts from the start of the last search, and `age` the steps that still say something
    about the present target.
    """

    age: AnyArray

    LENGTH: ClassVar[int] = 200
    SEARCH_STEPS: ClassVar[int] = int(SEARCH_ENDS * LENGTH)

    @staticmethod
    def at(step: AnyArray, age: AnyArray) -> "EndlessClock":
        return EndlessClock(step, np.int32(EndlessClock.LENGTH), age)

    @property
    def fraction(self) -> AnyArray:
        xp = namespace(self)
        held = xp.where(self.age < _AGE_AT_REST, _STILL_LEARNING, (METRIC_ENDS + 1) / 2)
        return xp.minimum((self.step + 1) / self.length, held)

    @property
    def steps_since_search(self) -> AnyArray:
        return self.age


class Phase(NamedTuple):
    """When in a run a step is taken. A kernel is told through its method `during`.

    Attributes:
        progress: The share of this round of warm-up that is done, or `FROZEN` for the draws.
        is_still: Asks a kernel that `can_stand_still` to evaluate the density where it stands.
        is_start: Says that the chains are only being placed, and that warm-up will follow.
    """

    progress: AnyArray
    is_still: bool = False
    is_start: bool = False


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
    context: AnyArray | None = None

    @cached_property
    def explained(self) -> AnyArray | float:
        """The part of each chain's coordinates that the other blocks predict linearly.

        Taking it away leaves the conditional spread, which is what a Gibbs block can move within.
        """
        size, num_chains = (0, 0) if self.context is None else self.context.shape
        if self.context is None or size == 0 or num_chains < 4 * size + 8:
            return 0.0
        xp = namespace((self.context, self.states))
        given, own = (x - x.mean(1, keepdims=True) for x in (self.context, self.states.coordinates))
        given = finite_or_zero(given / xp.linalg.norm(given, axis=1, keepdims=True))
        gram = given @ given.T + 1e-5 * xp.eye(size, dtype=given.dtype)
        return finite_or_zero(xp.linalg.solve(gram, given @ own.T).T @ given)


class Tuner(NamedTuple):
    """A pair of pure functions that each return `(kernel, memory)`.

    Attributes:
        init: `init(kernel, states)` fills in the kernel's numbers and starts the memory.
        update: `update(kernel, memory, observation)` improves them after a step of warm-up.
            None if there is nothing to learn.
    """

    init: Callable[[Tuned, PyTree], tuple[Tuned, Memory]] = lambda kernel, states: (kernel, None)
    update: Callable[[Tuned, Memory, Observation], tuple[Tuned, Memory]] | None = None


def portable(update: F, *parts: Tuner) -> F:
    """Mark an update as written for NumPy and JAX alike, if those of the tuners it calls are."""
    vars(update)["is_portable"] = all(is_portable(part) for part in parts)
    return update


def is_portable(tuner: Tuner) -> bool:
    return tuner.update is None or getattr(tuner.update, "is_portable", False)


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

    return Tuner(init, portable(update, *tuners) if any(x.update for x in tuners) else None)


def nested(inner: Tuner, view: Callable[[Observation], Observation] = lambda seen: seen) -> Tuner:
    """A tuner for a kernel that holds another as its field `kernel`."""

    def init(outer: Tuned, states: PyTree) -> tuple[Tuned, Memory]:
        kernel, memory = inner.init(outer.kernel, states)
        return dataclasses.replace(outer, kernel=kernel), memory

    def update(outer: Tuned, memory: Memory, seen: Observation) -> tuple[Tuned, Memory]:
        assert inner.update is not None
        kernel, memory = inner.update(outer.kernel, memory, view(seen))
        return dataclasses.replace(outer, kernel=kernel), memory

    return Tuner(init, portable(update, inner) if inner.update else None)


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


def mean(values: AnyArray) -> AnyArray:
    """The mean over the last axis."""
    *lead, size = values.shape
    if namespace(values) is np:
        return np.add.reduce(values, -1, default_float()) / size
    # XLA compiles three kernels for a long sum, and one for this.
    width = math.gcd(size, _LONGEST_FUSED_SUM)
    return values.reshape(*lead, size // width, width).sum((-2, -1), dtype=float) / size


def finite_or_zero(values: AnyArray) -> AnyArray:
    xp = namespace(values)
    return xp.where(xp.isfinite(values), values, 0)


def clip(values: AnyArray, low: AnyArray, high: AnyArray) -> AnyArray:
    """As NumPy's own, which takes five times as long for a single number."""
    xp = namespace((values, low, high))
    return xp.minimum(xp.maximum(values, low), high)
