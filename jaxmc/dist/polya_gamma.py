"""The Polya-Gamma distribution (Polson, Scott and Windle 2013)."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc, ndtri

from jaxmc.dist.base import Distribution, floats, nan_unless, without_gradient
from jaxmc.dist.parameters import COUNT, FINITE, parameter
from jaxmc.dist.rejection import until_accepted
from jaxmc.noise import Noise, Shape

# The envelope is inverse Gaussian below this point and exponential above it.
_CUT = 0.64
# At this tilt the exponential piece has no weight left, and exp(2 * tilt) is still finite.
_STEEP = 20.0


class PolyaGamma(Distribution):
    """The Polya-Gamma distribution PG(b, c), which makes logistic regression conjugate.

    `b` is a whole number of trials, and `c` is the log odds. A draw is the sum of `b` exact
    draws of PG(1, c), so its time grows with the largest `b`. There is no `log_prob`.
    """

    def __init__(self, b: Any, c: Any) -> None:
        self.b = parameter(self, "b", b, COUNT)
        self.c = parameter(self, "c", c, FINITE)
        self._check_shapes()

    @property
    def mean(self) -> Array:
        b, c = floats(self.b, self.c)
        is_small = abs(c) < 1e-4
        safe = jnp.where(is_small, 1, c)
        return b * jnp.where(is_small, 1 / 4 - c**2 / 48, jnp.tanh(safe / 2) / (2 * safe))

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        b, c = without_gradient(self, *floats(self.b, self.c))
        if isinstance(self.b, np.ndarray) and np.all(self.b == 1):
            return _draw_one(noise.at(0), shape, FINITE.holds(c), c)
        return _draw_sum(noise, shape, b, c)


@partial(jax.jit, static_argnums=1)
def _draw_one(noise: Noise, shape: Shape, wanted: Array, c: Array) -> Array:
    return until_accepted(noise, shape, wanted, _propose, abs(c) / 2) / 4


@partial(jax.jit, static_argnums=1)
def _draw_sum(noise: Noise, shape: Shape, b: Array, c: Array) -> Array:
    valid = COUNT.holds(b) & FINITE.holds(c)
    terms = jnp.where(valid, b, 0).astype(jnp.int32)

    def add(index: Array, total: Array) -> Array:
        term = _draw_one(noise.at(index), shape, index < terms, c)
        return total + jnp.where(index < terms, term, 0)

    return nan_unless(valid, lax.fori_loop(0, terms.max(initial=0), add, jnp.zeros(shape)))


def _propose(noise: Noise, shape: Shape, tilt: Array) -> tuple[Array, Array]:
    """Devroye's (2009) envelope for 4 PG(1, 2 tilt), drawn without an inner loop.

    An inverse Gaussian is one of two roots of an equation in a normal number. Where that root
    falls above the cut, the exponential piece takes the turn instead of a retry. Fewer than 0.1%
    of proposals then fail at small tilts, and 4.3% at worst.
    """
    place, choice, level = noise.uniform((3, *shape))
    tried, below, above = _masses(jnp.minimum(tilt, _STEEP))
    total = jnp.maximum(tried, below + above)

    is_tried = place * total < tried
    normal = -ndtri(jnp.minimum(place * total, 1) / 2)
    smaller = (2 / (normal + jnp.sqrt(normal**2 + 4 * tilt))) ** 2
    ratio = tilt * smaller
    leave_chance = jnp.where(is_tried, ratio / (1 + ratio), 1)
    leaves = choice < leave_chance
    root = jnp.where(leaves, 1 / (tilt * ratio), smaller)
    is_below = is_tried & (~leaves | (root < _CUT))

    # Given that it left the smaller root, `choice / leave_chance` is a fresh uniform number.
    tail = _CUT - jnp.log(choice / leave_chance) / _tail_rate(tilt)
    draw = jnp.where(is_below, root, tail)
    # The exponential piece may get more turns than its mass calls for, so thin those.
    level = jnp.where(is_below, level, level * (total - below) / above)
    # The density over its envelope. Later terms of the series are below double precision.
    decay = jnp.exp(jnp.where(is_below, -4 / draw, -(math.pi**2) * draw))
    return level < 1 - 3 * decay + 5 * decay**3 - 7 * decay**6, draw


def _masses(tilt: Array) -> tuple[Array, Array, Array]:
    """Three masses, in units of the whole inverse Gaussian.

    They are of the normal numbers whose smaller root lies below the cut, of the envelope below
    the cut, and of the envelope above it.
    """
    width = math.sqrt(2 * _CUT)
    near, far = erfc((1 - _CUT * tilt) / width), erfc((1 + _CUT * tilt) / width)
    rate = _tail_rate(tilt)
    above = math.pi / 4 * jnp.exp(tilt - rate * _CUT) / rate
    return jnp.minimum(near, 1), (near + jnp.exp(2 * tilt) * far) / 2, above


def _tail_rate(tilt: Array) -> Array:
    return math.pi**2 / 8 + tilt**2 / 2
