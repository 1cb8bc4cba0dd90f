"""Time and peak memory as a run grows, each run in a new process."""

from typing import Any, NamedTuple

import jax

import jaxmc
from benchmarks import tables
from benchmarks.models.large import independent_gaussian
from benchmarks.options import Options
from benchmarks.processes import in_new_process, peak_megabytes
from benchmarks.scoring import describe_problems, sample
from benchmarks.timing import time_once, time_warm


class Run(NamedTuple):
    dimension: int
    num_chains: int
    num_draws: int
    num_warmup: int | None = 0
    random_walk: bool = False


WALK = Run(dimension=50, num_chains=256, num_draws=2000, random_walk=True)
WIDE = Run(dimension=1000, num_chains=128, num_draws=100, num_warmup=None)
WARMED = Run(dimension=200, num_chains=128, num_draws=200, num_warmup=100)

# The first run of each series is the one that the others are compared with.
SERIES = {
    "random_walk": {
        "base": WALK,
        "10× chains": WALK._replace(num_chains=10 * WALK.num_chains),
        "10× draws": WALK._replace(num_draws=10 * WALK.num_draws),
        "10× dimension": WALK._replace(dimension=10 * WALK.dimension),
    },
    "default_kernel": {"d = 1,000": WIDE, "d = 10,000": WIDE._replace(dimension=10_000)},
    "warmup": {"100 steps": WARMED, "10,000 steps": WARMED._replace(num_warmup=10_000)},
}


def measure(run: Run) -> dict[str, Any]:
    model = independent_gaussian(run.dimension)
    options = {"num_chains": run.num_chains, "num_draws": run.num_draws}
    if run.num_warmup is not None:
        options["num_warmup"] = run.num_warmup
    if run.random_walk:
        options["kernel"] = jaxmc.random_walk(2 / run.dimension**0.5)

    idle = peak_megabytes()
    first_seconds = time_once(lambda: sample(model.arguments, **options)).seconds
    peak = peak_megabytes() - idle
    result, seconds, _ = time_warm(lambda: sample(model.arguments, **options))
    stored = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(result)) / 1e6
    return {
        "compile s": max(first_seconds - seconds, 0.0),
        "run s": seconds,
        "result MB": stored,
        "peak MB above idle": peak,
        "peak / result": peak / stored,
        "problems": describe_problems(result),
    }


def main(options: Options) -> None:
    for name, runs in options.select(SERIES).items():
        tables.announce(name)
        measured = {label: in_new_process(measure, run) for label, run in runs.items()}
        base = next(iter(measured.values()))
        tables.print_table(
            [
                {
                    name: label,
                    "chains × draws × d": "{0.num_chains} × {0.num_draws} × {0.dimension}".format(
                        runs[label]
                    ),
                    "time / first": figures["run s"] / base["run s"],
                    "peak / first": figures["peak MB above idle"] / base["peak MB above idle"],
                    **figures,
                }
                for label, figures in measured.items()
            ]
        )
