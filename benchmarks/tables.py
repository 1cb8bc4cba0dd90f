"""Markdown output."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from tabulate import tabulate

from benchmarks.scoring import Score

T = TypeVar("T")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        cells = [{heading: _cell(value) for heading, value in row.items()} for row in rows]
        print(tabulate(cells, "keys", "github", disable_numparse=True), end="\n\n", flush=True)


def format_ratio(ratio: float) -> str:
    return f"{_cell(float(ratio))}×" + (" LOSS" if ratio < 1 else "")


def print_ratio_summary(ratios_by_peer: Mapping[str, Sequence[float]]) -> None:
    with np.errstate(divide="ignore"):
        print_table(
            [
                {
                    "jaxmc against": peer,
                    "geometric mean": format_ratio(np.exp(np.log(ratios).mean())),
                    "least": format_ratio(min(ratios)),
                    "wins": f"{sum(ratio >= 1 for ratio in ratios)} of {len(ratios)}",
                }
                for peer, ratios in ratios_by_peer.items()
            ]
        )


def announce(case: str) -> None:
    print(f"Running {case}", file=sys.stderr, flush=True)


def compare(
    cases: Mapping[str, T], run: Callable[[T], Mapping[str, Score]], unit: str = "ESS"
) -> dict[str, dict[str, float]]:
    """Print the scores that `run` gives each case, and return jaxmc's ratios by peer and case."""
    rows, ratios = [], defaultdict(dict)
    for name, case in cases.items():
        announce(name)
        scores = run(case)
        for sampler, score in scores.items():
            is_peer = sampler != "jaxmc"
            if is_peer:
                ratios[sampler][name] = scores["jaxmc"].rate / score.rate if score.rate else np.inf
            rows.append(
                {
                    "case": name,
                    "sampler": sampler,
                    "compile s": score.compile_seconds,
                    "run s": score.seconds,
                    unit: score.work,
                    f"{unit}/s": score.rate,
                    "jaxmc's speed": format_ratio(ratios[sampler][name]) if is_peer else "",
                    "answer (mean, sd error)": score.accuracy,
                    "notes": score.note,
                }
            )
    print_table(rows)
    print_ratio_summary({peer: list(by_case.values()) for peer, by_case in ratios.items()})
    return ratios
