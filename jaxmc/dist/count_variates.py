"""Binomial variates, and Poisson variates as their limit with endless trials."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmc.dist.rejection import until_accepted
from jaxmc.dist.series import log_poisson
from jaxmc.noise import Noise, Shape

# The hat function is valid from this mean on. Below it, a search takes few steps.
SMALL_MEAN = 10


@partial(jax.jit, static_argnums=1)
def draw_counts(noise: Noise, shape: Shape, valid: Array, mean: Array, *binomial: Array) -> Array:
    """Poisson counts, or binomial ones given `trials` and a `chance` of at most 1/2.

    The result is -1 where the parameters are not `valid`, or a draw could overflow the int type.
    """
    valid = valid & (mean < 0.99 * jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).max)
    is_small = mean < SMALL_MEAN
    small = until_accepted(noise.fork("small"), shape, valid & is_small, _search, mean, *binomial)
    offset = until_accepted(noise, shape, valid & ~is_small, _propose, mean, *binomial)
    # Adding as integers reaches the counts above 2^24 that float32 skips.
    offset = jnp.where(is_small, small, offset)
    draw = jnp.where(is_small, 0, mean).astype(int) + offset.astype(int)
    return jnp.where(jnp.isnan(offset), -1, draw)


def hat(uniform: Array, mean: Array, chance: Array | float) -> tuple[Array, Array]:
    """A point's distance from the mean, and a bound on the probability of the count below it.

    This is Hörmann's (1993) transformed rejection, BTRS. The probability of the mode is replaced
    by a bound on it, which saves evaluating it.
    """
    variance = mean * (1 - chance)
    slope = 1.15 + 2.53 * jnp.sqrt(variance)
    tails = -0.0873 + 0.0248 * slope + 0.01 * chance
    edge = jnp.minimum(uniform, 1 - uniform)
    distance = (2 * tails / edge + slope) * (uniform - 0.5) + 0.5
    height = (2.83 + 5.1 / slope) * (0.4 + 0.02 / variance)
    return distance, height / (tails / edge**2 + slope)


def _propose(noise: Noise, shape: Shape, mean: Array, *binomial: Array) -> tuple[Array, Array]:
    """A count, as its offset from the whole part of the mean."""
    place, level = noise.uniform((2, *shape))
    distance, bound = hat(place, mean, binomial[1] if binomial else 0.0)
    whole = jnp.floor(mean)
    offset = jnp.floor(distance + (mean - whole))
    count, excess = whole + offset, offset - (mean - whole)
    log_mass = log_poisson(count, excess)
    if binomial:
        # A binomial is a Poisson count of successes and one of failures, given their total.
        trials = binomial[0]
        log_mass += log_poisson(trials - count, -excess) - log_poisson(trials, 0 * trials)
    return jnp.log(level * bound) < log_mass, offset


def _search(noise: Noise, shape: Shape, mean: Array, *binomial: Array) -> tuple[Array, Array]:
    """Inversion: spend a uniform number on the probabilities of 1, 2, 3 and so on."""
    if binomial:
        trials, chance = binomial
        log_none, odds = trials * jnp.log1p(-chance), chance / (1 - chance)
    else:
        log_none = -mean
    # Starting from the chance of any event keeps its digits when it is tiny.
    any_event = jnp.where(mean < SMALL_MEAN, -jnp.expm1(log_none), 0)
    # Rounding can leave a sliver that no count claims. The search gives up on it here.
    negligible = any_event * jnp.finfo(mean.dtype).eps * 2.0**-10

    def is_open(state: tuple[Array, ...]) -> Array:
        _, _, mass, left = state
        return ((left > 0) & (mass > negligible)).any()

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        index, count, mass, left = state
        for _ in range(4):
            mass = mass * ((trials - index) * odds if binomial else mean) / (index + 1)
            index, count, left = index + 1, count + (left > 0), left - mass
        return index, count, mass, left

    left = any_event - noise.uniform(shape)
    start: tuple[Array, ...] = (jnp.zeros(()), jnp.zeros(shape), jnp.exp(log_none), left)
    _, count, _, left = lax.while_loop(is_open, advance, start)
    return left <= 0, count
