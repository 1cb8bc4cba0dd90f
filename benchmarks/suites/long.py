"""Long runs in bounded memory, each in a new process: streamed moments, and 4 GB on disk."""

import math
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxmc
from benchmarks import peers, tables
from benchmarks.models import large, posteriordb, textbook
from benchmarks.models.model import compare
from benchmarks.options import Options
from benchmarks.processes import in_new_process, peak_megabytes
from benchmarks.scoring import describe_problems, sample
from benchmarks.timing import time_once

NUM_CHAINS = 256
MOMENTS_DIMENSION, MOMENTS_STEPS = 20, 200_000
STORED_BYTES = 4e9
NUM_COMPILING_DRAWS, NUM_CHECKED = 2000, 1000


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


def store_draws(name: str, data: Path | None, folder: Path | None) -> dict[str, Any]:
    model = posteriordb.load(data)[name] if data else textbook.eight_schools()

    def run(num_draws: int, name: str) -> Any:
        options = {"num_draws": num_draws, "checkpoint": folder and folder / name}
        return sample(model.arguments, num_chains=NUM_CHAINS, **options)

    # A short run compiles; it has a checkpoint of its own, or the long run would continue it.
    short = run(NUM_COMPILING_DRAWS, "short")
    bytes_per_draw = short.layout.per_draw.bytes() * NUM_CHAINS
    result, seconds, _ = time_once(lambda: run(math.ceil(STORED_BYTES / bytes_per_draw), "long"))
    peak, files = peak_megabytes(), (folder / "long").rglob("*") if folder else ()
    return {
        "case": name,
        "draws": "in a checkpoint" if folder else "in memory",
        "run s": seconds,
        "peak MB": peak,
        "disk MB": sum(file.stat().st_size for file in files) / 1e6,
        "last draws": model.accuracy(jax.tree.map(lambda x: x[:, -NUM_CHECKED:], result.draws)),
        "problems": describe_problems(result),
    }


def moments_table(options: Options) -> None:
    lengths = (MOMENTS_STEPS // 10, MOMENTS_STEPS)
    tables.print_table([in_new_process(stream_moments, length) for length in lengths])


def checkpoint_table(options: Options) -> None:
    if not peers.installed("zarr"):
        return
    # Eight schools makes draws about as fast as a disk takes them; arK has 200 observations.
    rows = []
    for name in ("eight_schools", "arK") if options.posteriordb else ("eight_schools",):
        with tempfile.TemporaryDirectory() as folder:
            plain, stored = (
                in_new_process(store_draws, name, options.posteriordb, where)
                for where in (None, Path(folder))
            )
        rows += [plain, stored | {"extra time": f"{stored['run s'] / plain['run s'] - 1:+.0%}"}]
    tables.print_table(rows)


def main(options: Options) -> None:
    cases = {"moments": moments_table, "checkpoint": checkpoint_table}
    for name, print_table in options.select(cases).items():
        tables.announce(name)
        print_table(options)
