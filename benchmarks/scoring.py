"""From a timed run to the figures that samplers are compared on."""

from typing import Any, NamedTuple

import jax
import numpy as np

import jaxmc
from benchmarks.models import Accuracy, Model
from benchmarks.timing import Timed, time_second_call
from jaxmc import diagnostics


class Score(NamedTuple):
    work: float
    """What the run achieved: effective draws, unless a suite says otherwise."""
    seconds: float
    compile_seconds: float
    accuracy: Accuracy
    note: str = ""

    @property
    def rate(self) -> float:
        return self.work / self.seconds


def worst_ess(values: np.ndarray) -> float:
    """The least bulk or tail ESS of any variable in a (chain, draw, variable) array."""
    least = np.minimum(diagnostics.ess_bulk(values), diagnostics.ess_tail(values)).min()
    # A variable that never moved has no ESS, and has earned none.
    return float(np.nan_to_num(least))


def score(values: np.ndarray, timed: Timed, accuracy: Accuracy, note: str = "") -> Score:
    return Score(worst_ess(values), timed.seconds, timed.compile_seconds, accuracy, note)


def score_draws(model: Model, draws: Any, timed: Timed, note: str = "") -> Score:
    values = model.reported(draws)
    return score(values, timed, model.accuracy_of_reported(values), note)


def describe_problems(result: Any) -> str:
    return ", ".join(sorted({str(problem.kind) for problem in result.problems}))


def describe_run(result: Any) -> str:
    num_chains, num_draws = jax.tree.leaves(result.draws)[0].shape[:2]
    problems = describe_problems(result)
    return f"{num_chains} × {num_draws}" + (f"; PROBLEMS: {problems}" if problems else "")


def sample(arguments: dict[str, Any], seed: int = 0, **options: Any) -> Any:
    return jaxmc.sample(jax.random.key(seed), **arguments, progress=False, **options)


def score_jaxmc(model: Model, **options: Any) -> Score:
    """Score the whole `jaxmc.sample` call, warm-up and checks included."""
    timed = time_second_call(lambda: sample(model.arguments, **options))
    return score_draws(model, timed.value.draws, timed, describe_run(timed.value))
