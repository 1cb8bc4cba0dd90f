"""Seconds to 10,000 effective draws in a new process, compiling included and imports apart.

NumPyro makes its cheapest ordinary run, one chain with no progress bar. Either sampler's time for
the draws it still lacks after its first call is projected from the measured cost of further draws.
"""

from pathlib import Path

import jax
import numpy as np

from benchmarks import peers, tables
from benchmarks.models import Accuracy, posteriordb
from benchmarks.models.unconstrained import Unconstrained
from benchmarks.options import Options
from benchmarks.processes import in_new_process
from benchmarks.scoring import describe_run, sample, score_draws
from benchmarks.timing import compile_ahead, time_once

WANTED_ESS = 10_000
NUM_WARMUP, BLOCK = 1000, 1000
MOST_BLOCKS, MOST_FURTHER_SECONDS = 20, 3.0


def time_jaxmc(folder: Path, name: str) -> tuple[float, Accuracy, str]:
    model = posteriordb.load(folder)[name]
    first = time_once(lambda: sample(model.arguments))
    score = score_draws(model, first.value.draws, first)
    seconds = first.seconds
    if score.work < WANTED_ESS:
        # This charges a second warm-up that a longer run would not need.
        further = time_once(lambda: sample(model.arguments)).seconds
        seconds += further * (WANTED_ESS / max(score.work, 1) - 1)
    return seconds, score.accuracy, f"ESS {score.work:,.0f}; {describe_run(first.value)}"


def time_numpyro(folder: Path, name: str) -> tuple[float, Accuracy]:
    from numpyro.infer import MCMC, NUTS

    model = posteriordb.load(folder)[name]
    free = Unconstrained(model)
    kernel = NUTS(potential_fn=lambda flat: -free.log_density(flat))
    mcmc = MCMC(kernel, num_warmup=NUM_WARMUP, num_samples=BLOCK, progress_bar=False)
    start = free.starts(jax.random.key(1), 1)[0]

    def ordinary_run() -> jax.Array:
        mcmc.run(jax.random.key(0), init_params=start)
        return mcmc.get_samples()

    def next_block(state: tuple) -> tuple:
        def step(state: tuple, _: None) -> tuple:
            state = kernel.sample(state, (), {})
            return state, state.z

        return jax.lax.scan(step, state, length=BLOCK)

    first = time_once(ordinary_run)
    state, blocks, durations = mcmc.last_state, [first.value], []
    advance = compile_ahead(next_block, state).value
    while len(blocks) < MOST_BLOCKS and sum(durations) < MOST_FURTHER_SECONDS:
        (state, block), seconds, _ = time_once(lambda state=state: advance(state))
        blocks.append(block)
        durations.append(seconds)

    score = score_draws(model, free.natural(np.concatenate(blocks)[None]), first)
    blocks_needed = len(blocks) * WANTED_ESS / max(score.work, 1)
    return first.seconds + max(blocks_needed - 1, 0) * float(np.mean(durations)), score.accuracy


def main(options: Options) -> None:
    rows, ratios = [], []
    for name in options.posteriors():
        tables.announce(name)
        seconds, accuracy, note = in_new_process(time_jaxmc, options.posteriordb, name)
        row = {"case": name, "jaxmc s": seconds, "jaxmc's answer": accuracy}
        if peers.installed("numpyro"):
            peer_seconds, peer_accuracy = in_new_process(time_numpyro, options.posteriordb, name)
            ratios.append(peer_seconds / seconds)
            row["NumPyro s"], row["NumPyro's answer so far"] = peer_seconds, peer_accuracy
            row["jaxmc's speed"] = tables.format_ratio(ratios[-1])
        rows.append(row | {"notes": note})
    tables.print_table(rows)
    tables.print_ratio_summary({"NumPyro": ratios} if ratios else {})
