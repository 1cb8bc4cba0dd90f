"""Sample exactly with a density that can only be estimated (Andrieu and Roberts 2009).

The key of the estimate is part of each chain's state. A step proposes a new key at the same
position, and then moves the position with the key held, so any kernel or sweep sees an ordinary
density (Murray and Graham 2016).
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.pytrees import AnyArray, PyTree, default_float, instances, pytree, select
from jaxmc.kernels.base import (
    ChainState,
    Info,
    Judge,
    Kernel,
    Spec,
    State,
    Stats,
    Wrapper,
    with_more_evaluations,
)
from jaxmc.kernels.custom import spec_of
from jaxmc.kernels.metropolis import acceptance_probability
from jaxmc.kernels.tempering.tempered import Tempered
from jaxmc.model.findings import Problem
from jaxmc.model.target import Luck, Noisy, Target
from jaxmc.noise import Noise
from jaxmc.tuning.tuner import (
    Memory,
    Observation,
    Phase,
    Tuner,
    chain,
    clip,
    mean,
    nested,
    portable,
)

# One step in this many makes a second estimate, to measure the noise by.
_MEASURED_EVERY = 8
# The sd of the log estimate that is most efficient (Doucet et al. 2015), and that beyond which a
# chain waits hundreds of steps for an estimate as lucky as its last.
_BEST_NOISE, _MOST_NOISE = 1.2, 2.2
_LEAST_RATE, _RATE_MEMORY = 0.1, 20
_FEWEST_CHAINS = 16


def noisy(fn: Callable[..., Any]) -> Noisy:
    """A density for `sample`, where `fn(key, position[, data])` is the log of an unbiased estimate.

    That may be a particle filter's or an importance sampler's, with the prior added. The draws are
    exact, since each chain keeps its estimate until a new one is accepted. The default kernel is a
    random walk, and any other works too, alone or in a sweep.
    """
    if not callable(fn):
        raise TypeError(f"noisy takes a function of a key and the position, not {fn!r}.")
    return Noisy(fn)


@pytree
class NoisyState(State):
    """`log_density` is the estimate with the key that has these `words`."""

    words: Array
    inner: ChainState


@pytree(stored_as="pseudo_marginal")
class PseudoMarginal(Wrapper, Judge):
    """`renewal_rate` is the share of new estimates that warm-up saw accepted."""

    kernel: Kernel
    renewal_rate: AnyArray

    @staticmethod
    def around(kernel: Kernel) -> "PseudoMarginal":
        if instances(kernel, Tempered):
            raise ValueError("tempered cannot take a noisy density. Use another kernel.")
        return PseudoMarginal(kernel, np.ones((), default_float()))

    def _seen(self, target: Target, words: AnyArray) -> Target:
        return target.replace(luck=Luck(words, self.renewal_rate))

    def enter(
        self,
        target: Target,
        position: PyTree,
        previous: NoisyState | None = None,
        log_density: Array | None = None,
    ) -> NoisyState:
        assert target.luck
        words = jnp.asarray(previous.words if previous else target.luck.words)
        seen = self._seen(target, words)
        log_density = seen(position) if log_density is None else log_density
        inner = self.kernel.enter(seen, position, previous and previous.inner, log_density)
        return NoisyState(position, log_density, words, inner)

    def move(self, noise: Noise, target: Target, state: NoisyState) -> tuple[NoisyState, Info]:
        def estimate(index: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            words = jax.random.key_data(keys.at(index).key())
            return words, self._seen(target, words)(state.position), found[1]

        keys, is_measured = noise.fork("estimate"), noise.jitter()[0] < 1 / _MEASURED_EVERY
        start = (state.words, state.log_density, state.log_density)
        words, fresh, other = lax.fori_loop(0, 1 + is_measured, estimate, start)
        renewal = acceptance_probability(fresh - state.log_density)
        kept = (state.words, state.log_density)
        words, known = select(noise.uniform() < renewal, (words, fresh), kept)

        seen = self._seen(target, words)
        inner = self.kernel.enter(seen, state.position, state.inner, known)
        inner, info = self.kernel.move(noise.fork("position"), seen, inner)
        known = seen(inner.position) if inner.log_density is None else inner.log_density
        variance = jnp.nan_to_num((fresh - other) ** 2 / 2, posinf=0) * is_measured
        own = {"renewal": renewal, "noise_variance": variance, "noise_measured": is_measured}
        info = with_more_evaluations(Info(info.stats | own, info.feedback), 1 + is_measured)
        return NoisyState(inner.position, known, words, inner), info

    def during(self, phase: Phase) -> Kernel:
        return replace(self, kernel=self.kernel.during(phase))

    def spec(self, target: Target, position: PyTree, num_chains: int | None) -> Spec:
        inner = spec_of(self.kernel, target, position, num_chains)
        least = inner.least_chains if inner.group_size > 1 else _FEWEST_CHAINS
        # No map or scout can be fitted to one estimate.
        return replace(inner, scale_free=(), least_chains=least)

    def tuner(self, target: Target, position: PyTree) -> Tuner:
        inner = self.kernel.tuner(target, position)
        own = nested(inner, lambda seen: replace(seen, states=seen.states.inner))

        @portable
        def update(self: PseudoMarginal, memory: Memory, seen: Observation) -> tuple[Any, Memory]:
            rate = (
                self.renewal_rate + (mean(seen.stats["renewal"]) - self.renewal_rate) / _RATE_MEMORY
            )
            return replace(self, renewal_rate=clip(rate, _LEAST_RATE, 1).astype(rate.dtype)), memory

        def init(self: PseudoMarginal, states: NoisyState) -> tuple[Any, Memory]:
            return own.init(self, states.inner)

        return chain(own._replace(init=init), Tuner(update=update))

    def problems(self, stats: Stats, num_steps: int) -> Iterator[Problem]:
        noise = (stats["noise_variance"].sum() / stats["noise_measured"].sum()) ** 0.5
        if noise > _MOST_NOISE:
            yield Problem(
                "too_noisy",
                f"The log of the estimate has an sd of {noise:.2g}, so chains cling to their "
                f"luckiest estimates and the draws cannot be trusted. An sd of {_BEST_NOISE} is "
                f"best: use about {(noise / _BEST_NOISE) ** 2:.2g} times as many particles.",
            )
