"""Seconds from the call to the draws on every model of the corpus, compiling included.

Each run has a new process, with imports and the building of the model apart, and is stopped at a
limit. jaxmc and NumPyro get the model as it was written, nutpie its PyMC form if it has one, and
stanli its Stan program in posteriordb. Where NumPyro fails in float32, it gets a second run in
float64, and only that is counted if it is right. `--keys` runs jaxmc alone. The figure goes to
`build/`.
"""

import signal
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import peers, tables
from benchmarks.models import corpus
from benchmarks.options import Options
from benchmarks.peers import first_answer
from benchmarks.processes import in_new_process
from benchmarks.scoring import worst_ess
from benchmarks.timing import time_once

LIMIT_SECONDS = 60
SAMPLERS = ("jaxmc", "NumPyro", "nutpie", "stanli")
FIGURE = Path("build/corpus.png")


class Outcome(NamedTuple):
    """`is_right` is None for a model with no reference answer."""

    seconds: float
    ess: float = 0.0
    is_right: bool | None = False
    note: str = ""

    @property
    def has_finished(self) -> bool:
        return self.seconds < LIMIT_SECONDS

    def __str__(self) -> str:
        if not self.has_finished:
            return self.note or f"over {LIMIT_SECONDS}"
        notes = ["wrong"] * (self.is_right is False) + [self.note] * bool(self.note)
        return ", ".join([f"{self.seconds:.2g} ({self.ess:,.0f})", *notes])


def measure(sampler: str, name: str, posteriordb: Path, seed: int, is_double: bool) -> Outcome:
    jax.config.update("jax_enable_x64", is_double)
    call = getattr(first_answer, f"with_{sampler.lower()}")(name, posteriordb, seed)
    signal.alarm(LIMIT_SECONDS)  # It ends the process, whatever code that is in.
    (draws, note), seconds, _ = time_once(call)
    signal.alarm(0)
    accuracy = corpus.accuracy(name, draws)
    ess = worst_ess(np.dstack([x.reshape(*x.shape[:2], -1) for x in draws.values()]))
    return Outcome(seconds, ess, accuracy and bool(accuracy.right), note)


def run(sampler: str, name: str, posteriordb: Path, seed: int, is_double: bool = False) -> Outcome:
    began, num_devices = time.monotonic(), 4 if sampler == "NumPyro" else 1
    try:
        arguments = sampler, name, posteriordb, seed, is_double
        return in_new_process(measure, *arguments, num_devices=num_devices)
    except Exception as error:
        is_late = isinstance(error, BrokenProcessPool) and time.monotonic() - began > LIMIT_SECONDS
        if not is_late:
            tables.announce(f"{sampler} failed: {error!r}")
        return Outcome(LIMIT_SECONDS, note="" if is_late else "failed")


def with_second_chance(first: Outcome, name: str, posteriordb: Path, seed: int) -> Outcome:
    """NumPyro's outcome, or that in float64. Through PyMC it is in float64 already."""
    if first.is_right or not corpus.has_answer(name) or corpus.is_written_in_pymc(name):
        return first
    second = run("NumPyro", name, posteriordb, seed, is_double=True)
    return second._replace(note="float64") if second.is_right else first


def samplers_for(name: str, options: Options) -> list[str]:
    has_form = {"nutpie": corpus.has_pymc_form(name), "stanli": name in corpus.real_names()}
    wanted = SAMPLERS[: 1 if options.keys else 2 if options.quick else None]
    return [x for x in wanted if has_form.get(x, True) and peers.installed(x.lower())]


def totals(sampler: str, outcomes: dict[str, dict[str, Outcome]]) -> dict[str, Any]:
    """A peer's speed is compared where both are right, and again with no regard to its answer."""
    pairs = [
        (x["jaxmc"], x[sampler])
        for name, x in outcomes.items()
        if sampler in x and corpus.has_answer(name)
    ]

    def speed(pairs: list[tuple[Outcome, Outcome]]) -> str:
        ratios = np.array([theirs.seconds / ours.seconds for ours, theirs in pairs])
        if sampler == "jaxmc" or not pairs:
            return ""
        mean = tables.format_ratio(np.exp(np.log(ratios).mean()))
        return f"{mean}, sooner on {(ratios > 1).sum()} of {len(ratios)}"

    return {
        "sampler": sampler,
        "models with an answer": len(pairs),
        "right": sum(bool(theirs.is_right) for _, theirs in pairs),
        "wrong": sum(theirs.has_finished and not theirs.is_right for _, theirs in pairs),
        "unfinished": sum(not theirs.has_finished for _, theirs in pairs),
        "jaxmc's speed where both are right": speed(
            [x for x in pairs if x[0].is_right and x[1].is_right]
        ),
        "on all, with the limit as a time": speed(pairs),
    }


def draw(outcomes: dict[str, dict[str, Outcome]], file: Path) -> None:
    from matplotlib.figure import Figure

    names = sorted(outcomes, key=lambda name: outcomes[name]["jaxmc"].seconds)
    axes = Figure((11, 4.4), layout="constrained").subplots()
    colours = dict(zip(SAMPLERS, ("#1f5fa8", "#e08a1e", "#2a9d6f", "#9a55b5"), strict=True))
    for shift, (sampler, colour) in enumerate(colours.items()):
        axes.plot([], [], "o", color=colour, label=sampler)
        for place, name in enumerate(names):
            if found := outcomes[name].get(sampler):
                marker = "^" if not found.has_finished else "x" if found.is_right is False else "o"
                fill = colour if found.is_right else "none"
                axes.plot(
                    place + 0.17 * (shift - 1.5), found.seconds, marker, color=colour, mfc=fill
                )
    for marker, label in (("x", "wrong"), ("^", "unfinished"), ("o", "no reference")):
        axes.plot([], [], marker, color="grey", mfc="none", label=label)
    axes.set(
        yscale="log",
        ylabel="seconds to the draws, compiling included",
        xlim=(-0.7, len(names) - 0.3),
    )
    axes.set_xticks(range(len(names)), names, rotation=55, ha="right", rotation_mode="anchor")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=7, frameon=False)
    file.parent.mkdir(exist_ok=True)
    axes.figure.savefig(file, dpi=90)


def main(options: Options) -> None:
    if options.posteriordb is None or not all(map(peers.installed, ("numpyro", "pymc"))):
        print("Skipped: this needs NumPyro, PyMC and --posteriordb PATH.\n")
        return
    outcomes: dict[str, dict[str, Outcome]] = {}
    for name in options.select(dict.fromkeys(corpus.names())):
        for seed in range(options.keys or 1):
            found = {
                x: run(x, name, options.posteriordb, seed) for x in samplers_for(name, options)
            }
            if first := found.get("NumPyro"):
                found["NumPyro"] = with_second_chance(first, name, options.posteriordb, seed)
            outcomes[f"{name}, key {seed}" if seed else name] = found
            tables.announce(f"{name} gave {found!r}")
    blank = dict.fromkeys(SAMPLERS, "")
    tables.print_table([{"seconds (least ESS)": name} | blank | x for name, x in outcomes.items()])
    if not options.keys:
        tables.print_table([totals(sampler, outcomes) for sampler in SAMPLERS])
        draw(outcomes, FIGURE)
