"""Hashes that tell whether a model is the one that a stored run was made with."""

import dataclasses
import functools
import hashlib
import importlib.metadata
from typing import Any

import jax
import numpy as np

from jaxmc.core.jaxprs import digest_arrays
from jaxmc.model.data import Fixed, cast
from jaxmc.run.analysis import Analysis
from jaxmc.state.run import Model, Run

_PARTS = {
    "data": "data",
    "constraints": "constraints",
    "kernel": "kernel",
    "code": "log_density, keep or kernel functions",
    "start": "init",
    "start_code": "init",
}


def _hash(text: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8)


def _outline(node: Any) -> Any:
    """A tree's classes, names and plain settings, without its arrays and functions."""
    if isinstance(node, Fixed):
        return node.value if isinstance(node.value, str) else None
    if dataclasses.is_dataclass(node):
        return type(node).__name__, [
            _outline(getattr(node, f.name)) for f in dataclasses.fields(node)
        ]
    if isinstance(node, dict):
        return sorted((str(name), _outline(value)) for name, value in node.items())
    if isinstance(node, list | tuple):
        return [_outline(entry) for entry in node]
    return node if isinstance(node, str | int | float) else None


def hash_tree(tree: Any) -> np.ndarray:
    arrays = cast(tree)
    return _hash(f"{_outline(arrays)}{digest_arrays(arrays)}")


@functools.cache
def _versions() -> str:
    try:
        return f"{jax.__version__} {importlib.metadata.version('jaxmc')}"
    except importlib.metadata.PackageNotFoundError:
        return jax.__version__


def identify(model: Model, analysis: Analysis) -> dict[str, np.ndarray]:
    return {
        "data": hash_tree(model.target.data),
        "constraints": hash_tree(model.target.constraints),
        "kernel": hash_tree(model.kernel or analysis.default_kernel),
        "code": _hash(analysis.digest),
        "start": hash_tree(model.start.typed(analysis.position)),
        "start_code": _hash(analysis.start_digest),
        "versions": _hash(_versions()),
    }


def witness(run: Run) -> tuple[Any, Any]:
    """Positions, with the chain axis last, and the log densities that the run's model gave them."""
    positions, known = run.identity.get("witness", (run.states.position, run.states.log_density))
    structure = jax.tree.structure(run.states.position)
    return jax.tree.unflatten(structure, jax.tree.leaves(positions)), known


def densities_agree(found: Any, known: Any) -> bool:
    return np.allclose(found, known, rtol=1e-5, atol=0.02)


def require_same(
    stored: dict[str, Any], given: dict[str, Any], ignored: set[str], where: str
) -> None:
    # Another release traces the same function differently; the log densities are compared instead.
    if not np.array_equal(stored.get("versions", ()), given["versions"]):
        ignored = ignored | {"code", "start_code"}
    for part, words in _PARTS.items():
        if part in stored and part not in ignored and not np.array_equal(stored[part], given[part]):
            raise ValueError(
                f"{where} was made with a different {words}, so its chains cannot be continued. "
                "Pass the same as before, or start a new run (at another path, for a checkpoint)."
            )
