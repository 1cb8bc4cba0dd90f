"""Long runs in bounded memory, each in a new process: streamed moments, and 4 GB on disk."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import jaxmc
from benchmarks import peers, tables
from benchmarks.models import large, textbook
from benchmarks.models.model import compare
from benchmarks.options import Options
from benchmarks.processes import in_new_process, peak_megabytes
from benchmarks.scoring import describe_problems, sample
from benchmarks.timing import time_once

NUM_CHAINS = 256
MOMENTS_DIMENSION, MOMENTS_STEPS = 20, 200_000
# Eight schools has ten float32 variables, so this many draws make 4 GB.
STORED_DRAWS = 400_000
NUM_COMPILING_DRAWS = 10_000


def stream_moments(num_steps: int) -> dict[str, Any]:
    model = large.independent_gaussian(MOMENTS_DIMENSION)
    options = {"kernel": jaxmc.random_walk(), "num_chains": NUM_CHAINS, "keep": "moments"}
    result, seconds, _ = time_once(lambda: sample(model.arguments, num_draws=num_steps, **options))
    estimate = np.asarray(result.mean["x"]), np.asarray(result.std["x"])
    return {
        'steps with keep="moments"': num_steps,
        "s, with compiling": seconds,
        "peak MB": peak_megabytes(),
        "answer (mean, sd error)": compare(estimate, (model.reference_mean, model.reference_sd)),
        "problems": describe_problems(result),
    }


def store_draws(folder: Path | None) -> dict[str, Any]:
    model = textbook.eight_schools()

    def run(num_draws: int, name: str) -> Any:
        options = {"num_draws": num_draws, "checkpoint": folder and folder / name}
        return sample(model.arguments, num_chains=NUM_CHAINS, **options)

    # A short run compiles; it has a checkpoint of its own, or the long run would continue it.
    run(NUM_COMPILING_DRAWS, "short")
    result, seconds, _ = time_once(lambda: run(STORED_DRAWS, "long"))
    files = (folder / "long").rglob("*") if folder else ()
    estimate = tuple(np.array([x["mu"], x["tau"]]) for x in (result.mean, result.std))
    return {
        "eight schools, draws": "in a checkpoint" if folder else "in memory",
        "run s": seconds,
        "peak MB": peak_megabytes(),
        "disk MB": sum(file.stat().st_size for file in files) / 1e6,
        "mu and tau": compare(estimate, (model.reference_mean[-2:], model.reference_sd[-2:])),
        "problems": describe_problems(result),
    }


def moments_table() -> None:
    lengths = (MOMENTS_STEPS // 10, MOMENTS_STEPS)
    tables.print_table([in_new_process(stream_moments, length) for length in lengths])


def checkpoint_table() -> None:
    if not peers.installed("zarr"):
        return
    with tempfile.TemporaryDirectory() as folder:
        rows = [in_new_process(store_draws, where) for where in (None, Path(folder))]
    extra = [{"extra time": f"{row['run s'] / rows[0]['run s'] - 1:+.0%}"} for row in rows]
    tables.print_table([row | column for row, column in zip(rows, extra, strict=True)])


def main(options: Options) -> None:
    cases = {"moments": moments_table, "checkpoint": checkpoint_table}
    for name, print_table in options.select(cases).items():
        tables.announce(name)
        print_table()
