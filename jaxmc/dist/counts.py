"""Distributions of the number of successes or events."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import stats
from jax.scipy.special import gammaln, logit

from jaxmc.dist.base import Distribution, floats, nan_unless, on_support, without_gradient
from jaxmc.dist.count_variates import draw_counts
from jaxmc.dist.parameters import COUNT, NONNEGATIVE, NUMBER, PROBABILITY, parameter, require_one
from jaxmc.noise import Noise, Shape


class _Trials(Distribution):
    """Independent trials whose chance of success is given as `probs` or as `logits`."""

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        require_one(self, probs=probs, logits=logits)
        self._probs = parameter(self, "probs", probs, PROBABILITY)
        self._logits = parameter(self, "logits", logits, NUMBER)

    @property
    def probs(self) -> Array:
        """The chance of success."""
        if self._probs is None:
            return jax.nn.sigmoid(*floats(self._logits))
        (probs,) = floats(self._probs)
        return nan_unless(PROBABILITY.holds(probs), probs)

    @property
    def logits(self) -> Array:
        """The log odds of success."""
        return logit(self.probs) if self._logits is None else jnp.asarray(self._logits, float)

    def _rarer_outcome(self) -> tuple[Array, Array]:
        """Whether failure is the rarer outcome, and the rarer one's chance, to all its digits."""
        if self._probs is None:
            (logits,) = without_gradient(self, self.logits)
            return logits > 0, jax.nn.sigmoid(-abs(logits))
        (probs,) = without_gradient(self, self.probs)
        return probs > 0.5, jnp.minimum(probs, 1 - probs)

    def _log_sequence(self, successes: Array, failures: Array) -> Array:
        """The log probability of one particular order of outcomes."""
        # An outcome that never occurs adds nothing, even if it is impossible.
        if self._probs is None:
            log_success = jax.nn.log_sigmoid(jnp.where(successes > 0, self.logits, 0))
            log_failure = jax.nn.log_sigmoid(jnp.where(failures > 0, -self.logits, 0))
        else:
            log_success = jnp.log(jnp.where(successes > 0, self.probs, 1))
            log_failure = jnp.log1p(jnp.where(failures > 0, -self.probs, 0))
        return successes * log_success + failures * log_failure


class Bernoulli(_Trials):
    """1 with probability `probs`, otherwise 0. Give either `probs` or the log odds `logits`."""

    @property
    def mean(self) -> Array:
        return self.probs

    def log_prob(self, value: Any) -> Array:
        (value,) = floats(value)
        return on_support((value == 0) | (value == 1), value, self._log_sequence(value, 1 - value))

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        flipped, chance = self._rarer_outcome()
        draw = ((noise.uniform(shape) < chance) ^ flipped).astype(int)
        return jnp.where(jnp.isnan(chance), -1, draw)


class Binomial(_Trials):
    """The successes in `total_count` trials. Give either `probs` or the log odds `logits`.

    A `total_count` that JAX's default int type cannot hold gives draws of -1.
    """

    def __init__(self, total_count: Any = 1, probs: Any = None, logits: Any = None) -> None:
        self.total_count = parameter(self, "total_count", total_count, COUNT)
        super().__init__(probs, logits)
        self._check_shapes()

    @property
    def mean(self) -> Array:
        return jnp.asarray(self.total_count, float) * self.probs

    def log_prob(self, value: Any) -> Array:
        # `stats.binom` takes no logits, and converting them would lose the far tails.
        value, trials = floats(value, self.total_count)
        inside = COUNT.holds(value) & (value <= trials)
        count = jnp.where(inside, value, 0)
        orders = gammaln(trials + 1) - gammaln(count + 1) - gammaln(trials - count + 1)
        log_mass = on_support(inside, value, orders + self._log_sequence(count, trials - count))
        return nan_unless(COUNT.holds(trials), log_mass)

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        flipped, chance = self._rarer_outcome()
        (trials,) = without_gradient(self, *floats(self.total_count))
        total = jnp.asarray(self.total_count).astype(int)
        valid = COUNT.holds(trials) & (total.astype(float) == trials) & (chance >= 0)
        rare = draw_counts(noise, shape, valid, trials * chance, trials, chance)
        return jnp.where(flipped & (rare >= 0), total - rare, rare)


class Poisson(Distribution):
    """The Poisson distribution with mean `rate`.

    A rate within 1% of the limit of JAX's default int type, or above it, gives draws of -1.
    """

    def __init__(self, rate: Any) -> None:
        self.rate = parameter(self, "rate", rate, NONNEGATIVE)

    @property
    def mean(self) -> Array:
        return jnp.asarray(self.rate, float)

    def log_prob(self, value: Any) -> Array:
        value, rate = floats(value, self.rate)
        inside = COUNT.holds(value)
        log_mass = stats.poisson.logpmf(jnp.where(inside, value, 0), rate)
        return nan_unless(NONNEGATIVE.holds(rate), on_support(inside, value, log_mass))

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        (rate,) = without_gradient(self, *floats(self.rate))
        return draw_counts(noise, shape, NONNEGATIVE.holds(rate), rate)
