"""The truncated normal distribution."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import stats
from jax.scipy.special import ndtr, ndtri

from jaxmc.dist.base import Distribution, floats, nan_unless, on_support, without_gradient
from jaxmc.dist.parameters import FINITE, NUMBER, POSITIVE, parameter, require
from jaxmc.dist.rejection import until_accepted
from jaxmc.noise import Noise, Shape

# In standard deviations. For intervals farther out or narrower than these, the distribution
# function runs out of digits, while the density is nearly exponential.
_FAR = 5.0
_NARROW = 0.25
# No probability is left this many standard deviations, or exponential means, away.
_REACH = 40.0
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)


class TruncatedNormal(Distribution):
    """`Normal(loc, scale)` restricted to lie between `low` and `high`.

    Either bound may be left out or infinite. Draws lie strictly between the bounds, and stay
    exact however far out or narrow the interval is.
    """

    def __init__(
        self, loc: Any = 0.0, scale: Any = 1.0, *, low: Any = None, high: Any = None
    ) -> None:
        self.loc = parameter(self, "loc", loc, FINITE)
        self.scale = parameter(self, "scale", scale, POSITIVE)
        self.low = parameter(self, "low", -np.inf if low is None else low, NUMBER)
        self.high = parameter(self, "high", np.inf if high is None else high, NUMBER)
        self._check_shapes()
        require(self, np.less, (self.low, self.high), "low below high")

    @property
    def mean(self) -> Array:
        loc, scale, low, high = self._floats()
        span = _standardise(loc, scale, low, high)
        start, end, mass = _central(span)
        central = loc + span.unit * (stats.norm.pdf(start) - stats.norm.pdf(end)) / mass
        offsets, weights = _quadrature(span)
        at_edge = span.edge + span.unit * (offsets * weights).sum(-1) / weights.sum(-1)
        return nan_unless(span.valid, jnp.where(span.from_edge, at_edge, central))

    def log_prob(self, value: Any) -> Array:
        # `stats.truncnorm` cancels on far or narrow intervals.
        (value,) = floats(value)
        loc, scale, low, high = self._floats()
        span = _standardise(loc, scale, low, high)
        central = stats.norm.logpdf(value, loc, scale) - jnp.log(_central(span)[2])
        offset = (value - span.edge) / span.unit
        mass = _quadrature(span)[1].sum(-1)
        at_edge = -offset * (span.start + offset / 2) - jnp.log(mass) - jnp.log(scale)
        inside = (value >= low) & (value <= high) & FINITE.holds(value)
        log_density = on_support(inside, value, jnp.where(span.from_edge, at_edge, central))
        return nan_unless(span.valid, log_density)

    def _floats(self) -> list[Array]:
        return floats(self.loc, self.scale, self.low, self.high)

    def _draw(self, noise: Noise, shape: Shape) -> Array:
        # `jax.random.truncated_normal` returns the largest float beyond 5.4 deviations in float32.
        return _draw(noise, shape, *without_gradient(self, *self._floats()))


class _Span(NamedTuple):
    """The interval in standard deviations, mirrored so that it starts at its denser end."""

    start: Array
    width: Array
    edge: Array  # The denser end, in the caller's units.
    unit: Array  # The scale, negative if mirrored.
    from_edge: Array  # Whether the interval is far or narrow.
    valid: Array


def _standardise(loc: Array, scale: Array, low: Array, high: Array) -> _Span:
    valid = FINITE.holds(loc) & POSITIVE.holds(scale) & (low < high)
    mirrored = high - loc < loc - low
    # Finite stand-ins for absent bounds keep NaN out of gradients.
    edge = jnp.where(mirrored, high, low)
    unit = jnp.where(mirrored, -scale, scale)
    is_open = (edge - loc) / unit < -_REACH
    edge = jnp.where(is_open, loc - _REACH * unit, edge)
    is_wide = high - low > 2 * _REACH * scale
    width = jnp.where(is_wide, 2 * _REACH, jnp.where(is_wide, 0, high - low) / scale)
    start = jnp.where(is_open, -_REACH, (edge - loc) / unit)
    return _Span(start, width, edge, unit, (start > _FAR) | (width < _NARROW), valid)


def _central(span: _Span) -> tuple[Array, Array, Array]:
    """The ends and the probability of an interval that is neither far nor narrow."""
    start = jnp.where(span.from_edge, 0, span.start)
    end = start + jnp.where(span.from_edge, 1, span.width)
    return start, end, ndtr(-start) - ndtr(-end)


def _quadrature(span: _Span) -> tuple[Array, Array]:
    """Offsets from the edge, with weights that integrate the density relative to the edge's."""
    start = jnp.where(span.from_edge, span.start, 0)[..., None]
    reach = jnp.minimum(span.width[..., None], _REACH / jnp.maximum(start, 1))
    nodes, weights = floats((_NODES + 1) / 2, _WEIGHTS / 2)
    offsets = reach * nodes
    return offsets, reach * weights * jnp.exp(-offsets * (start + offsets / 2))


@partial(jax.jit, static_argnums=1)
def _draw(noise: Noise, shape: Shape, loc: Array, scale: Array, low: Array, high: Array) -> Array:
    span = _standardise(loc, scale, low, high)
    limits = jnp.finfo(loc.dtype)
    _, end, mass = _central(span)
    beyond = jnp.minimum(ndtr(-end) + noise.uniform(shape) * mass, 1 - limits.epsneg)
    central = loc - span.unit * ndtri(beyond)
    wanted = span.valid & span.from_edge
    offset = until_accepted(noise, shape, wanted, _propose_offset, span.start, span.width)
    draw = jnp.where(span.from_edge, span.edge + span.unit * offset, central)
    # The neighbour of 0 is subnormal, and would be flushed back to it.
    lowest = jnp.maximum(jnp.nextafter(low, high), low + limits.tiny)
    highest = jnp.minimum(jnp.nextafter(high, low), high - limits.tiny)
    return nan_unless(span.valid, jnp.clip(draw, lowest, highest))


def _propose_offset(noise: Noise, shape: Shape, start: Array, width: Array) -> tuple[Array, Array]:
    """A truncated exponential for exp(-start * offset), accepted with exp(-offset² / 2)."""
    place, level = noise.uniform((2, *shape))
    decay = start * width
    log_height = jnp.where(
        decay > 1,
        jnp.log(place + (1 - place) * jnp.exp(-decay)),
        jnp.log1p(place * jnp.expm1(-decay)),
    )
    is_flat = abs(decay) < jnp.finfo(decay.dtype).eps
    offset = jnp.where(is_flat, place * width, -log_height / start)
    return level < jnp.exp(-(offset**2) / 2), offset
