"""Differentiable posterior means."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmc.core.jaxprs import concrete, open_closure, refusing_derivative
from jaxmc.core.pytrees import PyTree, default_float, is_traced, leaf_names, precision
from jaxmc.gradients.covariance import chain_means
from jaxmc.gradients.estimate import Estimate
from jaxmc.gradients.integrand import Inputs, Integrand
from jaxmc.model.data import cast, clean_data, fix_integers
from jaxmc.model.starts import per_chain
from jaxmc.model.target import Target
from jaxmc.run.following import WarmStart
from jaxmc.run.result import Result
from jaxmc.run.sample import sample
from jaxmc.run.session import TracedClosure

_LEAST_REWARM = 30

refuse_bounds = refusing_derivative(
    "A constraint's bound depends on a value that is being differentiated, and the derivative "
    "would miss the moving edge. Sample a variable with fixed bounds, such as x / bound."
)


def expectation(
    key: Array,
    fn: Callable[..., PyTree],
    log_density: Callable[..., Any],
    init: Any,
    *,
    full_output: bool = False,
    warm_start: WarmStart | None = None,
    differentiate_fn: bool = True,
    **sample_options: Any,
) -> Any:
    """The posterior mean of `fn(position)`, with right first derivatives for every kernel.

    It is differentiable with respect to `data` and to whatever `fn` and `log_density` close over,
    under `grad`, `jacfwd`, `jacrev`, `jit` and `vmap`. `fn` may return any pytree, and may be a
    step function of the position.

    Args:
        full_output: Return an `Estimate`, which adds the error, the problems and a warm start.
        warm_start: That of an earlier `Estimate`, or of a state from `persistent`. It replaces
            `init` and `kernel`, and by default warm-up is a quarter as long.
        differentiate_fn: False leaves out the derivative of `fn` itself, and keeps that of the
            distribution. It is right only where the first has mean zero, as a local energy's has
            in variational Monte Carlo, and then takes away its noise.
        sample_options: As for `sample`, except `keep`.
    """
    require_density(log_density)
    if "keep" in sample_options:
        raise TypeError("expectation needs the draws, so it takes no keep=. Use thin= instead.")
    data, constraints = clean_data(sample_options.get("data")), sample_options.get("constraints")
    options = {**sample_options, "data": data, "constraints": refuse_bounds(constraints)}
    if warm_start is not None:
        init = per_chain(warm_start.positions)
        options = {"num_warmup": warm_start.num_warmup, **options, "kernel": warm_start.kernel}
    result = constant_sample(key, log_density, init, options)
    by_chain = means_by_chain(fn, Target(log_density, data, constraints), result, differentiate_fn)
    rewarm = max(result.settings.num_warmup // 4, _LEAST_REWARM)
    carried = WarmStart(result.last, result.kernel, warm_start.num_warmup if warm_start else rewarm)
    estimate = Estimate(by_chain, result, carried)
    return estimate if full_output else estimate.value


def require_density(log_density: Any) -> None:
    if log_density is None:
        raise ValueError(
            "Derivatives come from the joint density, so log_density cannot be None, even with "
            "exact conditionals. Pass it, with every term that depends on what is differentiated."
        )


def constant_sample(key: Array, log_density: Any, init: Any, options: dict[str, Any]) -> Result:
    """A run that no derivative flows through: on the host if its inputs' values are known."""
    known_key, known_init, known = jax.tree.map(concrete_or_same, (key, init, options))
    if not is_traced((known_key, known_init, known)):
        with jax.core.eval_context(), contextlib.suppress(TracedClosure):
            return sample(known_key, log_density, known_init, **known)
    opened, closed_over = open_closure(lambda: sample(key, log_density, init, **options))
    return opened(jax.lax.stop_gradient(closed_over))


def concrete_or_same(leaf: Any) -> Any:
    return leaf if (value := concrete(leaf)) is None else value


def means_by_chain(
    fn: Callable[..., PyTree], target: Target, result: Result, differentiate_fn: bool = True
) -> PyTree:
    """Each chain's mean of `fn` in a finished run, differentiable in what `target` holds."""
    ambient = default_float()
    with precision(result.settings.dtype == "float64"):
        integrand, inputs, shaped = integrand_for(fn, target, result, differentiate_fn)
        means = chain_means(integrand, inputs, jax.tree.map(jnp.asarray, result.draws))
        means = means.astype(ambient)
    return shaped(means)


def integrand_for(
    fn: Callable[..., PyTree], target: Target, result: Result, differentiate_fn: bool = True
) -> tuple[Integrand, Inputs, Callable[[Array], PyTree]]:
    position = result.layout.kept.tree

    def build(target: Target) -> tuple[Integrand, Inputs, Callable[[Array], PyTree]]:
        # As arrays, the data become inputs of the integrand rather than part of its code.
        target = jax.tree.map(jnp.asarray, cast(target))
        example = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), position)
        names = result.kernel.spec(target, example, None).discrete
        discrete = tuple(name in names for name in leaf_names(position))
        seen = (lambda value: value) if differentiate_fn else jax.lax.stop_gradient
        return Integrand.of(lambda x: seen(target.call(fn, x)), target, position, discrete)

    try:
        integrand, inputs, shaped = build(target)
    except (TypeError, IndexError, ValueError):
        integrand, inputs, shaped = build(target.replace(data=fix_integers(target.data)))
    return integrand, [jnp.asarray(value) for value in inputs], shaped
