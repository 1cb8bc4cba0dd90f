"""Empirical Bayes: climb the log evidence by Fisher's identity, with persistent chains."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.arguments import require_count
from jaxmc.core.pytrees import PyTree, is_traced, on_host, precision
from jaxmc.gradients.convergence import judge_climb
from jaxmc.gradients.edges import MOVING_EDGE
from jaxmc.gradients.expectation import require_density
from jaxmc.gradients.persistent import Persistent, persistent
from jaxmc.model.data import as_arrays, cast, clean_data, fix_integers, fix_settings, unfix
from jaxmc.model.findings import Problem, SamplingWarning
from jaxmc.model.starts import per_chain
from jaxmc.run.following import PersistentState, WarmStart
from jaxmc.run.result import Result
from jaxmc.run.sample import sample

if TYPE_CHECKING:
    import optax


@dataclass(frozen=True)
class EvidenceFit:
    """What `maximize_evidence` returns.

    Attributes:
        params: The mean of the last quarter of the optimiser's steps.
        history: The parameters after every step, each leaf led by the step.
        posterior: A full run at `params`.
        problems: The posterior's, and `not_converged` if the parameters were short of the top.
    """

    params: PyTree
    history: PyTree
    posterior: Result
    problems: tuple[Problem, ...]


def maximize_evidence(
    key: Array,
    log_density: Callable[..., Any],
    init: Any,
    params: PyTree,
    optimizer: "optax.GradientTransformation | None" = None,
    *,
    num_steps: int = 500,
    steps_per_update: int = 4,
    log_prior: Callable[..., Any] | None = None,
    data: Mapping[str, Any] | None = None,
    **sample_options: Any,
) -> EvidenceFit:
    """Find the parameters that maximise the integral of the density over the position.

    Args:
        log_density: Called as `log_density(position, params)`. It must include every term that
            depends on the parameters, normalising constants too.
        params: Where to start; any pytree of unconstrained real numbers, or an Equinox module.
        optimizer: Any from optax that needs only gradients. The default is Adam, with a rate that
            decays from 0.05.
        num_steps: The optimiser's steps.
        steps_per_update: The chains' steps before each of them.
        log_prior: The part of `log_density` whose normalising constant is unknown, as for an
            Ising model. A second set of chains samples it, to estimate that constant's gradient.
        data: A dict of constants. `params` must then be a dict too, and functions receive the
            two merged, as their last argument.
        sample_options: As for `sample`.
    """
    import optax

    require_density(log_density)
    # Under jit even a sum of constants is traced.
    if is_traced((key, init, params, data, jnp.zeros(()) + 0)):
        raise TypeError(
            "maximize_evidence compiles its own loop, and cannot run under jit, vmap or grad. "
            "Call it outside them, or write the loop with jaxmc.persistent."
        )
    num_steps = require_count("num_steps", num_steps, 8)
    steps_per_update = require_count("steps_per_update", steps_per_update, 1)
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.05, num_steps, 0.05))
    params = jax.tree.map(
        lambda leaf: np.asarray(leaf, float), as_arrays(fix_settings(params), "params")
    )
    _require_gradients_only(optimizer, params)
    data = clean_data(data)
    if data is not None and not (
        isinstance(params, dict) and isinstance(data, dict) and not set(data) & set(params)
    ):
        raise ValueError("With data=, both it and params must be dicts, with different names.")

    merged = partial(_merged, data)
    densities = [log_density] if log_prior is None else [log_density, log_prior]
    *keys, final_key = jax.random.split(key, len(densities) + 1)
    brief: dict[str, Any] = {
        **sample_options,
        "num_draws": 1,
        "checkpoint": None,
        "target_ess": None,
    }
    with warnings.catch_warnings(action="ignore", category=SamplingWarning):
        pairs = zip(keys, densities, strict=True)
        starts = [sample(k, density, init, data=merged(params), **brief) for k, density in pairs]
    samplers = [
        persistent(
            density, constraints=sample_options.get("constraints"), num_steps=steps_per_update
        )
        for density in densities
    ]
    with precision(any(start.settings.dtype == "float64" for start in starts)):
        climb = jax.jit(partial(_climb, samplers, optimizer, num_steps))
        warm_starts = [WarmStart(start.last, start.kernel) for start in starts]
        inputs = cast((params, fix_integers(data), warm_starts))
        history, state = on_host(climb(jax.random.fold_in(final_key, 1), *inputs))
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(history)):
        raise FloatingPointError(
            "The parameters became NaN or infinite. Lower the optimiser's learning rate, and "
            "learn positive quantities on a log scale."
        )
    if (state.log_density == -np.inf).any():
        raise ValueError(MOVING_EDGE)
    fitted = jax.tree.map(lambda leaf: leaf[-num_steps // 4 :].mean(0), history)
    final, options = per_chain(state.position), {**sample_options, "kernel": state.kernel}
    posterior = sample(final_key, log_density, final, data=merged(fitted), **options)
    unfinished = judge_climb(posterior, fitted, history, merged, log_prior is None)
    for problem in unfinished:
        warnings.warn(SamplingWarning(problem), stacklevel=2)
    return EvidenceFit(unfix(fitted), unfix(history), posterior, unfinished + posterior.problems)


def _require_gradients_only(optimizer: Any, params: PyTree) -> None:
    try:
        jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x), cast(params))
    except TypeError as error:
        raise TypeError(
            "maximize_evidence knows only noisy gradients of the evidence, not its value, so it "
            "cannot use an optimiser that needs one, such as optax.lbfgs, optax.polyak_sgd or "
            f"reduce_on_plateau. Use optax.adam or optax.sgd with a schedule. optax said: {error}"
        ) from error


def _merged(data: Any, params: PyTree) -> PyTree:
    return params if data is None else {**data, **params}


def _climb(
    samplers: list[Persistent],
    optimizer: Any,
    num_steps: int,
    key: Array,
    params: PyTree,
    data: Any,
    starts: list[WarmStart],
) -> tuple[PyTree, PersistentState]:
    """The history of the parameters, and the last state of the posterior's chains.

    Any second sampler is that of the prior, whose normalising constant divides the evidence.
    """

    def loss(params: PyTree, states: list[PersistentState]) -> Array:
        pairs = zip(samplers, states, strict=True)
        joint, *prior = (x.mean_log_density(state, _merged(data, params)) for x, state in pairs)
        return sum(prior) - joint

    def update(carry: Any, keys: Array) -> tuple[Any, PyTree]:
        params, memory, states = carry
        triples = zip(samplers, keys, states, strict=True)
        states = [x.step(key, state, _merged(data, params)) for x, key, state in triples]
        updates, memory = optimizer.update(jax.grad(loss)(params, states), memory, params)
        params = jax.tree.map(lambda x, step: x + step.astype(x.dtype), params, updates)
        return (params, memory, states), params

    keys = jax.random.split(key, (num_steps + 1, len(samplers)))
    triples = zip(samplers, keys[0], starts, strict=True)
    states = [x.init(key, start, _merged(data, params)) for x, key, start in triples]
    (_, _, states), history = lax.scan(update, (params, optimizer.init(params), states), keys[1:])
    return history, states[0]
