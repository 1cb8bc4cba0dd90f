"""Read the state of an earlier format as a record of today's."""

import re
from typing import Any

import jax
import numpy as np

from jaxmc.checks.probes import rounding_check
from jaxmc.checks.states import invalid_density
from jaxmc.storage import codec

# Format 1 knew a class by its Python name. These differ from today's name by more than their case.
_RENAMED = {
    "FixedWalk": "fixed_random_walk",
    "Diagonal": "diagonal_metric",
    "Dense": "dense_metric",
    "LowRank": "low_rank_metric",
}


def _renamed(node: Any) -> Any:
    if isinstance(node, list):
        return [*map(_renamed, node)]
    if not isinstance(node, dict):
        return node
    node = {key: _renamed(value) for key, value in node.items()}
    if "class" in node:
        name = _RENAMED.get(node["class"]) or re.sub(r"\B(?=[A-Z])", "_", node["class"]).lower()
        node["class"] = name
        if name == "hmc":
            del node["fields"]["progress"]
        if name == "gradient_point":
            # These are shaped like its pace, and soon forget how they began.
            node["fields"]["misses"] = node["fields"]["usual"] = node["fields"]["pace"]
    return node


def from_format_1(tree: Any, arrays: list[np.ndarray]) -> dict[str, Any]:
    """Its tuners' memory is dropped, so an unfinished warm-up goes on with a fresh one."""
    run, kept, stats = codec.decode(_renamed(tree), arrays)
    tally, dtype = run.tally, run.tally.segment.sums.dtype
    rounding = rounding_check(np.nan_to_num(run.rounding, posinf=np.inf), dtype)
    checks = (*run.checks, rounding, invalid_density(np.isnan(run.rounding)))
    # These hashes covered jaxmc's own code and classes, so the densities are compared instead.
    outdated = ("kernel", "code", "start_code")
    return {
        "key": run.noise.words,
        "iteration": run.iteration,
        "goal": run.goal,
        "kernel": run.kernel,
        "tuning": None,
        "position": run.states.position,
        "log_density": run.states.log_density,
        "state": jax.tree.leaves(run.states),
        "warmup": run.watch._asdict(),
        "count": tally.count,
        **{name: getattr(tally, name)._asdict() for name in tally._fields[1:]},
        "checks": [vars(check) for check in checks],
        "identity": {name: x for name, x in run.identity.items() if name not in outdated},
        "kept": kept,
        "stats": stats,
        "circles": (),
    }
