"""Chain-steps per second with a fixed kernel: 1,024 chains, 4,000 steps, every draw kept."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc
from benchmarks import peers, tables
from benchmarks.models import Model, textbook
from benchmarks.models.unconstrained import Unconstrained
from benchmarks.options import Options
from benchmarks.peers.lockstep import run_chains
from benchmarks.scoring import Score, describe_problems, sample
from benchmarks.timing import (
    NUM_CORES,
    Timed,
    across_cores,
    compile_ahead,
    time_second_call,
    time_warm,
)

NUM_CHAINS, NUM_STEPS = 1024, 4000
# Nothing is tuned or discarded while timing, so the answers are checked on the later steps.
NUM_UNCHECKED = 1500

# From a key and (chain, dimension) starts to (chain, draw, dimension) draws.
Peer = Callable[[jax.Array, jax.Array], jax.Array]


class Case(NamedTuple):
    model: Model
    kernel: Any
    peer: Peer | None
    peer_name: str


def random_walk_case(model: Model, scale: float) -> Case:
    log_density = Unconstrained(model).log_density

    def peer(key: jax.Array, starts: jax.Array) -> jax.Array:
        import blackjax

        walk = blackjax.normal_random_walk(log_density, jnp.asarray(scale))
        return run_chains(walk.step, key, jax.vmap(walk.init)(starts), NUM_STEPS)

    kernel = jaxmc.random_walk(scale)
    return Case(model, kernel, peer if peers.installed("blackjax") else None, "BlackJAX")


def gibbs_case() -> Case:
    def mean_and_sd(other: jax.Array) -> tuple[jax.Array, jax.Array]:
        return 4 / (1 + other**2), 1 / jnp.sqrt(1 + other**2)

    def draw(key: jax.Array, other: jax.Array) -> jax.Array:
        mean, sd = mean_and_sd(other)
        return mean + sd * jax.random.normal(key)

    def sweep(key: jax.Array, state: tuple) -> tuple[tuple, None]:
        x_key, y_key = jax.random.split(key)
        x = draw(x_key, state[1])
        return (x, draw(y_key, x)), None

    def peer(key: jax.Array, starts: jax.Array) -> jax.Array:
        return run_chains(sweep, key, tuple(starts.T), NUM_STEPS, keep=jnp.stack)

    def given(other: str) -> Any:
        return jaxmc.conditional(lambda p, data: jaxmc.dist.Normal(*mean_and_sd(p[other])))

    kernel = jaxmc.gibbs({"x": given("y"), "y": given("x")})
    return Case(textbook.two_modes(), kernel, peer, "plain JAX")


def score_steps(model: Model, draws: Any, timed: Timed, note: str) -> Score:
    accuracy = model.accuracy({name: x[:, NUM_UNCHECKED:] for name, x in draws.items()})
    work = float(NUM_CHAINS * NUM_STEPS)
    return Score(work, timed.seconds, timed.compile_seconds, accuracy, note)


def score_peer(case: Case, generator: str, num_threads: int) -> Score:
    free = Unconstrained(case.model)
    keys = list(jax.random.split(jax.random.key(0, impl=generator), num_threads))
    starts = jnp.tile(free.init, (NUM_CHAINS // num_threads, 1))
    run, compile_seconds, _ = compile_ahead(case.peer, keys[0], starts)
    timed = time_warm(lambda: across_cores(lambda key: run(key, starts), keys), compile_seconds)
    note = f"{case.peer_name}, {generator}, {num_threads} thread{'s' * (num_threads > 1)}"
    return score_steps(case.model, free.natural(np.concatenate(timed.value)), timed, note)


def fastest_generator() -> str:
    try:
        jax.random.key(0, impl="philox4x32")
    except ValueError:
        return "threefry2x32"
    return "philox4x32"


def score_all(case: Case, quick: bool) -> dict[str, Score]:
    model = case.model
    starts = {name: np.repeat([x], NUM_CHAINS, 0) for name, x in model.init.items()}
    arguments = model.arguments | {"init": jaxmc.per_chain(starts), "kernel": case.kernel}
    timed = time_second_call(lambda: sample(arguments, num_warmup=0, num_draws=NUM_STEPS))
    scores = {"jaxmc": score_steps(model, timed.value.draws, timed, describe_problems(timed.value))}
    if case.peer:
        scores["peer"] = score_peer(case, "threefry2x32", 1)
    if case.peer and not quick:
        scores["peer at its best"] = score_peer(case, fastest_generator(), NUM_CORES)
    return scores


def main(options: Options) -> None:
    cases = (
        random_walk_case(textbook.poisson_rate(), scale=1.0),
        random_walk_case(textbook.eight_schools(), scale=0.75),
        gibbs_case(),
    )
    selected = options.select({case.model.name: case for case in cases})
    tables.compare(selected, lambda case: score_all(case, options.quick), unit="steps")
