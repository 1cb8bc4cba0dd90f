"""Standard gamma variates and their derivative with respect to the shape parameter."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma

from jaxmc.dist.batch_last import with_batch_last
from jaxmc.dist.parameters import POSITIVE
from jaxmc.dist.rejection import until_accepted
from jaxmc.dist.series import log1p_remainder
from jaxmc.noise import Noise, Shape

# Fewer elements than this do not fill the vector lanes by themselves.
_SHORT = 64


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@partial(jax.jit, static_argnums=1)
def split_gamma(noise: Noise, shape: Shape, concentration: Array) -> tuple[Array, Array]:
    """Gamma variates as `body * exp(exponent)`, a form that cannot underflow.

    The body is Gamma(concentration + 1), and the exponent is log(uniform) / concentration.
    """
    draw = partial(_draw, shape)
    return (with_batch_last(draw) if 1 < math.prod(shape) < _SHORT else draw)(noise, concentration)


def _draw(shape: Shape, noise: Noise, concentration: Array) -> tuple[Array, Array]:
    valid = POSITIVE.holds(concentration)
    center = concentration + 2 / 3
    step = until_accepted(noise, shape, valid, _propose_step, center)
    # Rounding 1 + step would leave gaps between the draws of a large concentration.
    near_center = center + center * (step * (3 + step * (3 + step)))
    body = jnp.where(step > -1 / 8, near_center, center * (1 + step) ** 3)
    return body, jnp.maximum(-noise.exponential(shape) / concentration, jnp.finfo(body.dtype).min)


def _propose_step(noise: Noise, shape: Shape, center: Array) -> tuple[Array, Array]:
    """Marsaglia and Tsang (2000): v = (1 + step)³ makes center * v a Gamma(center + 1/3)."""
    step = noise.normal(shape) * (lax.rsqrt(center) / 3)
    # The published z²/2 + center - center v + center log v, less the terms that cancel.
    log_acceptance = 3 * (center * log1p_remainder(step, 3))
    return (step > -1) & (noise.uniform(shape) < jnp.exp(log_acceptance)), step


@split_gamma.defjvp
def _split_gamma_jvp(shape: Shape, primals: Any, tangents: Any) -> Any:
    noise, concentration = primals
    body, exponent = split_gamma(noise, shape, concentration)
    slope = _log_slope(jnp.broadcast_to(concentration, shape), body, exponent)
    return (body, exponent), (jnp.zeros_like(body), slope * tangents[1])


def _log_slope(concentration: Array, body: Array, exponent: Array) -> Array:
    """The derivative of the log of a draw with its quantile held fixed."""
    epsilon = jnp.finfo(body.dtype).eps
    draw = body * jnp.exp(exponent)
    is_tiny, is_large = draw < epsilon, concentration > epsilon ** (-1 / 3)
    # Near zero the distribution function is draw^a / Gamma(a + 1).
    tiny = (digamma(concentration + 1) - jnp.log(body) - exponent) / concentration
    # For large a, JAX's series is slow and loses its digits; this is right to order a^-1.5.
    excess = (draw - concentration) / concentration
    log_ratio = jnp.where(excess == 0, 1, jnp.log1p(excess) / excess)
    large = (log_ratio + 1 / (6 * concentration)) / concentration
    usual = ~(is_tiny | is_large)
    slope = lax.random_gamma_grad(jnp.where(usual, concentration, 1), jnp.where(usual, draw, 1))
    return jnp.where(usual, slope / draw, jnp.where(is_tiny, tiny, large))
