"""NumPyro's NUTS at the best of its settings, compiled from start to finish.

This drives the kernel behind `MCMC(NUTS(...))` in a few long compiled stretches, so that a setting
can be dropped once it has lost: a diagonal metric can take a hundred times as long as a dense one.
"""

import contextlib
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc import HMCState, hmc

from benchmarks.models import Model
from benchmarks.models.unconstrained import Unconstrained
from benchmarks.scoring import Score, score_draws
from benchmarks.timing import NUM_CORES, across_cores, compile_ahead, time_warm

NUM_CHAINS, NUM_WARMUP, NUM_DRAWS = 4, 1000, 2500
# Tail ESS stays near or below the number of draws, even where bulk ESS exceeds it.
MOST_ESS_PER_DRAW = 1.25

Progress = tuple[HMCState, jax.Array]


class Nuts:
    """A program that advances `width` chains together; further chains are further calls."""

    def __init__(
        self,
        model: Model,
        dense: bool,
        width: int,
        num_warmup: int = NUM_WARMUP,
        num_draws: int = NUM_DRAWS,
    ) -> None:
        self.model, self.dense, self.width = model, dense, width
        self.free = free = Unconstrained(model)
        self.num_steps = num_warmup + num_draws
        init_kernel, step = hmc(lambda flat: -free.log_density(flat), algo="NUTS")

        def start_chain(key: jax.Array) -> HMCState:
            start_key, run_key = jax.random.split(key)
            position = free.starts(start_key, 1)[0]
            return init_kernel(
                position, num_warmup, dense_mass=dense, trajectory_length=None, rng_key=run_key
            )

        def start(key: jax.Array) -> Progress:
            # A single chain is not vmapped, which would turn its branches into selects.
            if width == 1:
                state = start_chain(key)
            else:
                state = jax.vmap(start_chain)(jax.random.split(key, width))
            return state, jnp.zeros((num_draws, width, free.init.size))

        def step_and_store(index: jax.Array, progress: Progress) -> Progress:
            state = (step if width == 1 else jax.vmap(step))(progress[0])
            row, positions = jnp.maximum(index - num_warmup, 0), state.z.reshape(width, -1)
            return state, jax.lax.dynamic_update_index_in_dim(progress[1], positions, row, 0)

        def advance(progress: Progress, begin: int, end: int) -> Progress:
            return jax.lax.fori_loop(begin, end, step_and_store, progress)

        self._start, start_seconds, _ = compile_ahead(start, jax.random.key(0))
        self._advance, advance_seconds, _ = compile_ahead(
            advance, self._start(jax.random.key(0)), 0, 0
        )
        self.compile_seconds = start_seconds + advance_seconds

    def _run(self, key: jax.Array, deadline: float) -> np.ndarray:
        progress, begin = self._start(key), 0
        while begin < self.num_steps:
            end = self.num_steps if deadline == math.inf else min(2 * begin + 32, self.num_steps)
            progress, begin = jax.block_until_ready(self._advance(progress, begin, end)), end
            if time.perf_counter() > deadline:
                raise TimeoutError
        return np.asarray(progress[1]).swapaxes(0, 1)

    def score(
        self, num_chains: int = NUM_CHAINS, time_limit: float = math.inf, threaded: bool = False
    ) -> Score:
        """Raises `TimeoutError` if one run takes longer than `time_limit` seconds."""
        keys = list(jax.random.split(jax.random.key(0), num_chains // self.width))
        map_keys = across_cores if threaded else map

        def run() -> list[np.ndarray]:
            deadline = time.perf_counter() + time_limit
            return list(map_keys(lambda key: self._run(key, deadline), keys))

        timed = time_warm(run, self.compile_seconds)
        draws = self.free.natural(np.concatenate(timed.value))
        return score_draws(self.model, draws, timed, str(self))

    def __str__(self) -> str:
        metric = "dense" if self.dense else "diagonal"
        return f"{metric}, {'sequential' if self.width == 1 else 'vectorised'}"


def scores(model: Model, on_all_cores: bool) -> dict[str, Score]:
    """The best of dense and diagonal, sequential and vectorised; the note gives the others."""
    # Warm-up cannot estimate a dense metric from fewer draws than it has dimensions.
    metrics = (True, False) if Unconstrained(model).init.size < NUM_WARMUP else (False,)
    finished: dict[Nuts, Score] = {}
    for dense in metrics:
        for width in (1, NUM_CHAINS):
            program = Nuts(model, dense, width)
            with contextlib.suppress(TimeoutError):
                finished[program] = program.score(time_limit=_time_to_beat(finished, dense))

    winner = max(finished, key=lambda program: finished[program].rate)
    best = finished.pop(winner)
    others = [f"{program}: {score.rate:,.0f}/s" for program, score in finished.items()]
    results = {"NumPyro NUTS": best._replace(note="; ".join([best.note, *others]))}
    if on_all_cores:
        width = max(1, winner.width // NUM_CORES)
        program = winner if width == winner.width else Nuts(model, winner.dense, width)
        results["NumPyro NUTS, all cores"] = program.score(threaded=True)
    return results


def _time_to_beat(finished: dict[Nuts, Score], dense: bool) -> float:
    """How long a further setting may run before it has surely lost to a finished one."""
    most_ess = MOST_ESS_PER_DRAW * NUM_CHAINS * NUM_DRAWS
    # Vectorising changes the time of a metric, but not its expected ESS.
    limits = [
        score.seconds if program.dense == dense else most_ess / score.rate
        for program, score in finished.items()
        if score.rate > 0
    ]
    return min(limits, default=math.inf)
