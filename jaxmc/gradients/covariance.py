"""Posterior means whose derivatives follow the covariance identity.

    d E[g] = E[d g] + Cov(g, d log p)

Here g is the user's function plus a multiple of the score, which has mean zero for every value of
the inputs. Where the posterior is nearly Gaussian that removes most of the Monte Carlo error from
the mean and from its derivative. Draws are visited one per chain at a time, and recomputed on the
way back, so memory never grows as draws times inputs.
"""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxmc.core.jaxprs import concrete, refusing_derivative
from jaxmc.core.pytrees import PyTree, is_float, precision, take
from jaxmc.gradients.edges import MOVING_EDGE, has_moving_edge
from jaxmc.gradients.integrand import Inputs, Integrand, over_draws, subset, with_inputs

# Over steps of this many sd, a smooth score's third differences are below this share of its first.
_PROBE_STEP, _MOST_ROUGHNESS = 0.04, 0.03
# Up to this many numbers, the whole Jacobian in one pass over the draws beats a pass each way.
_MOST_FORWARD_INPUTS = 4

_refuse_second = refusing_derivative(
    "Second derivatives of an expectation or an evidence are not supported: they need third "
    "moments that the rule leaves out. Take finite differences of the gradient with one key."
)


def _fit_controls(integrand: Integrand, inputs: Inputs, draws: PyTree) -> Array:
    """The multiples of the score that cancel most of each value; zero unless its mean is zero."""
    some, blank = subset(draws), jnp.zeros(integrand.dimension)
    values, coordinates = over_draws(
        lambda x: (integrand.values(inputs, x)[0], integrand.slopes(inputs, x, blank)[0]), some
    )
    offsets = coordinates - coordinates.mean((0, 1))
    step = _PROBE_STEP * jnp.roll(offsets, 1, 1)
    probed, log_densities = lax.map(
        lambda shifts: over_draws(partial(integrand.slopes, inputs), some, shifts)[1:],
        jnp.stack([*(count * step for count in range(4)), offsets]),
    )
    scores, beyond = probed[0], log_densities[4]
    # At a kink, as in a Laplace density, the score jumps, and its own derivative would be wrong.
    first, third = (jnp.square(jnp.diff(probed[:4], n, 0)).mean((0, 1, 2)) for n in (1, 3))
    is_smooth = (third <= _MOST_ROUGHNESS**2 * first).all()
    # An undeclared edge or a jump breaks Stein's identities, and would bias the estimate.
    identities = jnp.concatenate([scores, offsets * scores + 1], -1).mean(0)
    most_z = 1 + math.sqrt(2 * math.log(400 * identities.shape[1] + 1))
    holds = abs(identities.mean(0)) * len(identities) ** 0.5 < most_z * identities.std(0)
    scores, values = ((x - x.mean((0, 1))).reshape(beyond.size, -1) for x in (scores, values))
    norms = jnp.linalg.norm(scores, axis=0)
    scores = scores / norms
    gram = scores.T @ scores + 1e-6 * jnp.eye(integrand.dimension)
    multiples = -jnp.linalg.solve(gram, scores.T @ values) / norms[:, None]
    is_safe = holds.all() & jnp.isfinite(beyond).all() & (beyond.size >= 8 * integrand.dimension)
    return jnp.where(is_safe & is_smooth & jnp.isfinite(multiples).all(), multiples, 0)


@partial(jax.vmap, in_axes=(None, None, None, 0))
def _controlled(integrand: Integrand, inputs: Inputs, multiples: Array, x: PyTree) -> Any:
    value, log_density = integrand.values(inputs, x)
    if integrand.dimension == 0:
        return value, log_density
    score = integrand.slopes(inputs, x, jnp.zeros(integrand.dimension))[1]
    return value + jnp.where(
        jnp.isfinite(score) & multiples.any(), score, 0
    ) @ multiples, log_density


def _chain_means(term: Callable[[PyTree], PyTree], draws: PyTree) -> PyTree:
    """The mean over draws of `term`, which takes one draw of every chain."""
    num_draws = jax.tree.leaves(draws)[0].shape[1]

    @jax.checkpoint
    def at(index: Array) -> PyTree:
        return term(jax.tree.map(lambda leaf: leaf[:, index], draws))

    def add(totals: PyTree, index: Array) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, totals, at(index)), None

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(at, 0))
    totals, _ = lax.scan(add, zeros, jnp.arange(num_draws))
    return jax.tree.map(lambda total: total / num_draws, totals)


@partial(jax.jit, static_argnums=0)
def _fit(integrand: Integrand, inputs: Inputs, draws: PyTree) -> tuple[Array, Array]:
    """The control multiples, and a rough mean that keeps sums of the values small."""
    last = jax.vmap(lambda x: integrand.values(inputs, x)[0])(take(draws, np.s_[:, -1]))
    rough = jnp.nan_to_num(last.mean(0), posinf=0, neginf=0)
    if integrand.dimension == 0:
        return jnp.zeros((0, rough.size)), rough
    return _fit_controls(integrand, inputs, draws), rough


@partial(jax.jit, static_argnums=0)
def _means(integrand: Integrand, inputs: Inputs, draws: PyTree) -> Array:
    multiples, rough = _fit(integrand, inputs, draws)
    return rough + _chain_means(
        lambda xs: _controlled(integrand, inputs, multiples, xs)[0] - rough, draws
    )


@partial(jax.jit, static_argnums=(0, 1))
def _means_and_tangents(
    integrand: Integrand, moving: tuple[int, ...], inputs: Inputs, draws: PyTree, tangents: Any
) -> tuple[Array, Array]:
    multiples, rough = _fit(integrand, inputs, draws)

    def controlled(xs: PyTree, *values: Array) -> Any:
        return _controlled(integrand, with_inputs(inputs, moving, values), multiples, xs)

    def along(tangents: list[Array]) -> tuple[Array, Array]:
        def term(xs: PyTree) -> tuple[Array, Array, Array]:
            primals = [inputs[index] for index in moving]
            (values, _), (slopes, changes) = jax.jvp(partial(controlled, xs), primals, tangents)
            return values - rough, slopes + (values - rough) * changes[:, None], changes

        values, uncentred, changes = _chain_means(term, draws)
        # Both factors are centred over all chains: centring within one would be biased.
        mean = values.mean(0)
        centring = mean * changes[:, None] + (values - mean) * changes.mean()
        return rough + values, uncentred - centring

    flat, unravel = ravel_pytree(tangents)
    if 0 < flat.size <= _MOST_FORWARD_INPUTS:
        # Code with a custom_vjp, such as odeint, has no forward mode, and raises here.
        with contextlib.suppress(TypeError):
            basis = jax.vmap(unravel)(jnp.eye(flat.size, dtype=flat.dtype))
            means, jacobian = jax.vmap(along, out_axes=(None, 0))(basis)
            return means, jnp.tensordot(flat.astype(jacobian.dtype), jacobian, 1)
    return along(tangents)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def chain_means(integrand: Integrand, inputs: Inputs, draws: PyTree) -> Array:
    """Each chain's estimate, shaped (chain, value). It is differentiable in `inputs`, once."""
    return _means(integrand, inputs, draws)


@partial(chain_means.defjvp, symbolic_zeros=True)
def _chain_means_jvp(integrand: Integrand, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _checked(_means_and_tangents, integrand, primals, tangents)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_normaliser_changes(integrand: Integrand, inputs: Inputs, draws: PyTree) -> Array:
    """A zero for each chain, with the derivative of the log of the density's integral.

    That is the mean of the derivative of the log density, by Fisher's identity.
    """
    return jnp.zeros(len(jax.tree.leaves(draws)[0]))


@partial(log_normaliser_changes.defjvp, symbolic_zeros=True)
def _log_normaliser_jvp(integrand: Integrand, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _checked(_zeros_and_mean_scores, integrand, primals, tangents)


def _zeros_and_mean_scores(
    integrand: Integrand, moving: tuple[int, ...], inputs: Inputs, draws: PyTree, tangents: Any
) -> tuple[Array, Array]:
    def log_densities(xs: PyTree, *values: Array) -> Array:
        return jax.vmap(partial(integrand.values, with_inputs(inputs, moving, values)))(xs)[1]

    def scores(xs: PyTree) -> Array:
        return jax.jvp(partial(log_densities, xs), [inputs[i] for i in moving], tangents)[1]

    means = _chain_means(scores, draws)
    return jnp.zeros(means.shape, means.dtype), means


def _checked(
    rule: Callable[..., tuple[Array, Array]], integrand: Integrand, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    """The values and derivatives that a rule gives, unless an edge moves with the inputs."""
    inputs, draws = _refuse_second(primals[0]), primals[1]
    moving = tuple(
        index
        for index, tangent in enumerate(tangents[0])
        if not isinstance(tangent, SymbolicZero) and is_float(inputs[index])
    )
    with precision():
        has_edge = has_moving_edge(integrand, moving, inputs, draws)
    if concrete(has_edge):
        raise ValueError(MOVING_EDGE)
    changes = [tangents[0][index] for index in moving]
    # Under grad of jit this rule is traced late, when the caller's settings hold again.
    with precision():
        values, derivatives = rule(integrand, moving, inputs, draws, changes)
    # Under jit nothing can be raised, so the derivative is made useless instead of wrong.
    return values, derivatives * jnp.where(has_edge, jnp.nan, 1)
