"""BlackJAX's ChEES-tuned HMC on many chains, with its optional diagonal metric switched on."""

import blackjax
import jax
import optax
from blackjax.adaptation.base import get_filter_adapt_info_fn

from benchmarks.models import Model
from benchmarks.models.unconstrained import Unconstrained
from benchmarks.peers.lockstep import run_chains
from benchmarks.scoring import Score, score_draws
from benchmarks.timing import time_jitted

NUM_WARMUP = 500


def score(model: Model, num_chains: int = 128, num_draws: int = 250) -> Score:
    free = Unconstrained(model)

    def run(key: jax.Array) -> jax.Array:
        start_key, warmup_key, run_key = jax.random.split(key, 3)
        warmup = blackjax.chees_adaptation(
            free.log_density,
            num_chains,
            mass_matrix_estimation="diagonal",
            adaptation_info_fn=get_filter_adapt_info_fn(),
        )
        # The optimiser is that of Hoffman, Radul and Sountsov (2021).
        optimiser = optax.adam(0.025, b1=0, b2=0.95)
        starts = free.starts(start_key, num_chains)
        (states, tuned), _ = warmup.run(warmup_key, starts, 0.1, optimiser, NUM_WARMUP)
        return run_chains(blackjax.dhmc(free.log_density, **tuned).step, run_key, states, num_draws)

    timed = time_jitted(run, jax.random.key(0))
    return score_draws(model, free.natural(timed.value), timed, f"{num_chains} × {num_draws}")
