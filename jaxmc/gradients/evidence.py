"""Empirical Bayes: climb the log evidence by Fisher's identity, with persistent chains."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxmc.checks.problems import Problem, SamplingWarning
from jaxmc.core.cache import precision
from jaxmc.core.pytrees import PyTree, default_float, is_traced, on_host, take
from jaxmc.gradients.convergence import judge_climb
from jaxmc.gradients.edges import MOVING_EDGE
from jaxmc.gradients.expectation import require_density
from jaxmc.kernels.base import require_count
from jaxmc.model.data import as_arrays, clean_data
from jaxmc.model.starts import per_chain
from jaxmc.run import loops
from jaxmc.run.analysis import analyse
from jaxmc.run.result import Result
from jaxmc.run.sample import sample
from jaxmc.tuning.clock import METRIC_ENDS, SEARCH_ENDS, Clock

# The posterior moves with the parameters, so tuners stay in the middle of a round this long.
_ROUND = 200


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
    optimizer: optax.GradientTransformation | None = None,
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
        params: Where to start; any pytree of unconstrained real numbers.
        optimizer: Any from optax. The default is Adam, with a rate that decays from 0.05.
        num_steps: The optimiser's steps.
        steps_per_update: The chains' steps before each of them.
        log_prior: The part of `log_density` whose normalising constant is unknown, as for an
            Ising model. A second set of chains samples it, to estimate that constant's gradient.
        data: A dict of constants. `params` must then be a dict too, and functions receive the
            two merged, as their last argument.
        sample_options: As for `sample`.
    """
    require_density(log_density)
    # Under jit even a sum of constants is traced.
    if is_traced((key, init, params, data, jnp.zeros(()) + 0)):
        raise TypeError(
            "maximize_evidence compiles its own loop, and cannot run under jit, vmap or grad. "
            "Call it outside them, or write the loop with jaxmc.expectation."
        )
    num_steps = require_count("num_steps", num_steps, 8)
    steps_per_update = require_count("steps_per_update", steps_per_update, 1)
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.05, num_steps, 0.05))
    params = jax.tree.map(lambda leaf: np.asarray(leaf, float), as_arrays(params, "params"))
    data = clean_data(data)
    if data is not None and not (
        isinstance(params, dict) and isinstance(data, dict) and not set(data) & set(params)
    ):
        raise ValueError("With data=, both it and params must be dicts, with different names.")

    def merged(params: PyTree, data: Any = data) -> PyTree:
        return params if data is None else {**data, **params}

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
    with precision(any(start.settings.dtype == "float64" for start in starts)):
        history, (kernel, positions, dropped) = _climb(
            starts, params, optimizer, num_steps, steps_per_update, data is None
        )
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(history)):
        raise FloatingPointError(
            "The parameters became NaN or infinite. Lower the optimiser's learning rate, and "
            "learn positive quantities on a log scale."
        )
    if dropped:
        raise ValueError(MOVING_EDGE)
    fitted = jax.tree.map(lambda leaf: leaf[-num_steps // 4 :].mean(0), history)
    final = per_chain(jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), positions))
    options = {**sample_options, "kernel": kernel}
    posterior = sample(final_key, log_density, final, data=merged(fitted), **options)
    unfinished = judge_climb(posterior, fitted, history, merged, log_prior is None)
    for problem in unfinished:
        warnings.warn(SamplingWarning(problem), stacklevel=2)
    return EvidenceFit(fitted, history, posterior, unfinished + posterior.problems)


def _climb(
    starts: list[Result], params: PyTree, optimizer: Any, num_steps: int, moves: int, is_whole: bool
) -> tuple[PyTree, tuple[Any, PyTree, Any]]:
    """The history of the parameters, the first set of chains' last kernel and positions, and
    whether any of them was left outside the support."""
    lanes = jnp.arange(starts[0].settings.num_chains, dtype=jnp.uint32)
    models = [start.model for start in starts if start.model]
    pairs = zip(models, starts, strict=True)
    jobs = [analyse(m, len(lanes)).inputs(m, s.run.noise.fork("climb"))[0] for m, s in pairs]
    first, last = int(_ROUND * SEARCH_ENDS), int(_ROUND * METRIC_ENDS)

    def advance(job: Any, params: PyTree, chains: Any, index: Array) -> tuple[Any, PyTree]:
        def target_at(params: PyTree) -> Any:
            return job.target.replace(data=params if is_whole else {**job.target.data, **params})

        kernel, tuning, states = chains
        moved = replace(job, target=target_at(params))
        states = moved.map(lambda x: kernel.enter(moved.target, x.position, x), states)
        clock = Clock(first + index * moves % (last - first), jnp.int32(_ROUND))
        chains = loops.warm(
            moved, kernel, tuning, states, lanes, index * moves, clock, jnp.int32(moves)
        )

        def mean_log_density(params: PyTree) -> Array:
            return jax.vmap(target_at(params).unchecked, -1)(chains[2].position).mean()

        return chains, jax.grad(mean_log_density)(params)

    @jax.jit
    def loop(jobs: list[Any], params: PyTree, runs: list[Any]) -> Any:
        def update(carry: Any, index: Array) -> tuple[Any, PyTree]:
            params, memory, chains = carry
            pairs = zip(jobs, chains, strict=True)
            chains, (posterior, *priors) = zip(
                *(advance(j, params, c, index) for j, c in pairs), strict=True
            )
            descent = jax.tree.map(lambda own, *others: sum(others) - own, posterior, *priors)
            updates, memory = optimizer.update(descent, memory, params)
            params = optax.apply_updates(params, updates)
            return (params, memory, chains), params

        chains = tuple(
            (*kernel.prepare(job.target, take(states.position, (..., 0)), len(lanes)), states)
            for job, (kernel, states) in zip(jobs, runs, strict=True)
        )
        start = (params, optimizer.init(params), chains)
        (_, _, chains), history = lax.scan(update, start, jnp.arange(num_steps, dtype=jnp.int32))
        kernel, _, states = chains[0]
        dropped = states.log_density is not None and (states.log_density == -jnp.inf).any()
        return history, (kernel, states.position, dropped)

    params = jax.tree.map(lambda leaf: leaf.astype(default_float()), params)
    return on_host(loop(jobs, params, [(start.kernel, start.run.states) for start in starts]))
