"""BlackJAX's Metropolis-adjusted microcanonical sampler after its late-adjusted warm-up (LAPS).

BlackJAX's `laps` compiles anew on every call and returns neither draws nor a metric, so its two
phases are joined here, at its default settings, into one program that goes on to sample.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from blackjax.adaptation import laps, laps_burn_in
from blackjax.mcmc import adjusted_mclmc, integrators
from blackjax.mcmc.hmc import HMCState

from benchmarks.models import Model
from benchmarks.models.unconstrained import Unconstrained
from benchmarks.peers.lockstep import run_chains
from benchmarks.scoring import Score, score_draws
from benchmarks.timing import time_jitted

NUM_CHAINS = 128
NUM_UNADJUSTED, NUM_ADJUSTED, NUM_DRAWS = 500, 30, 250


def _adapt(step: Callable, adaptation: Any, key: jax.Array, states: Any, num_steps: int) -> tuple:
    def advance(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        states, tuning = carry
        keys = jax.random.split(key, NUM_CHAINS)
        states, info = jax.vmap(step, (0, 0, None))(keys, states, tuning)
        statistics = jax.vmap(adaptation.summary_statistics_fn, (0, 0, None))(states, info, key)
        tuning, _ = adaptation.update(tuning, jax.tree.map(lambda x: x.mean(0), statistics))
        return (states, tuning), None

    keys = jax.random.split(key, num_steps)
    return jax.lax.scan(advance, (states, adaptation.initial_state), keys)[0]


def _burn_in(free: Unconstrained, key: jax.Array) -> tuple[HMCState, Any]:
    start_key, run_key = jax.random.split(key)
    positions = free.starts(start_key, NUM_CHAINS)
    log_densities, gradients = jax.vmap(jax.value_and_grad(free.log_density))(positions)
    # Chains set off uphill along coordinates where they are too spread out, else downhill.
    signs = jnp.where((-positions * gradients).mean(0) < 1, -1, 1)
    velocities = signs * gradients / jnp.linalg.norm(gradients, axis=1, keepdims=True)
    states = integrators.IntegratorState(positions, velocities, log_densities, gradients)

    dimension = free.init.size
    adaptation = laps_burn_in.Adaptation(dimension, True, alpha=1.9, bias_type=3)
    # The chosen bias estimate never reads this costly statistic, so it may as well be skipped.
    all_statistics = adaptation.summary_statistics_fn
    adaptation.summary_statistics_fn = lambda *arguments: (
        all_statistics(*arguments) | {"equipartition_fullrank": jnp.zeros((1, 1))}
    )
    step = laps_burn_in.build_kernel(free.log_density, dimension)
    states, tuning = _adapt(step, adaptation, run_key, states, NUM_UNADJUSTED)
    return HMCState(states.position, states.logdensity, states.logdensity_grad), tuning


def score(model: Model) -> Score:
    free = Unconstrained(model)
    coefficients, acceptance = (
        (integrators.omelyan_coefficients, 0.9)
        if free.init.size > 200
        else (integrators.mclachlan_coefficients, 0.7)
    )
    kernel = adjusted_mclmc.build_kernel(integrators.generate_isokinetic_integrator(coefficients))

    def run(key: jax.Array) -> jax.Array:
        burn_in_key, tuning_key, run_key = jax.random.split(key, 3)
        states, burnt_in = _burn_in(free, burn_in_key)
        variances = burnt_in.inverse_mass_matrix

        def step(key: jax.Array, state: HMCState, tuning: Any) -> tuple:
            length = (tuning.steps_per_sample,)
            return kernel(key, state, free.log_density, tuning.step_size, length, variances, 1.25)

        rescaled = burnt_in._replace(step_size=burnt_in.step_size / jnp.sqrt(variances.mean()))
        adaptation = laps.Adaptation(rescaled, NUM_ADJUSTED, acc_prob_target=acceptance)
        states, tuning = _adapt(step, adaptation, tuning_key, states, NUM_ADJUSTED)
        return run_chains(lambda key, state: step(key, state, tuning), run_key, states, NUM_DRAWS)

    timed = time_jitted(run, jax.random.key(0))
    return score_draws(model, free.natural(timed.value), timed, f"{NUM_CHAINS} × {NUM_DRAWS}")
