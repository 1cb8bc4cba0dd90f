"""Hashes that tell whether a model is the one that a stored run was made with."""

import dataclasses
import hashlib
import sys
from typing import Any

import jax
import numpy as np

from jaxmc.core.fingerprints import Traced, digest_arrays
from jaxmc.core.pytrees import AnyArray, PyTree, stored_name
from jaxmc.model.data import Fixed, cast
from jaxmc.noise import Noise
from jaxmc.state.run import Run, Settings
from jaxmc.storage.schema import Saved, state_leaves

_PARTS = {
    "data": "data",
    "constraints": "constraints",
    "kernel": "kernel",
    "code": "log_density, keep or kernel functions",
    "start": "init",
    "start_code": "init",
    "key": "key",
    "options": "number of chains, steps or draws, keep or dtype",
}


def _hash(text: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8)


def _outline(node: Any) -> Any:
    """A tree's classes, names and plain settings, without its arrays and functions."""
    if isinstance(node, Fixed):
        return node.value if isinstance(node.value, str) else None
    if dataclasses.is_dataclass(node):
        name = next(filter(None, map(stored_name, type(node).__mro__)), type(node).__name__)
        pairs = ((field, getattr(node, field.name)) for field in dataclasses.fields(node))
        given = (
            x for field, x in pairs if not field.metadata.get("optional") or x != field.default
        )
        return name, [*map(_outline, given)]
    if isinstance(node, dict):
        return sorted((str(name), _outline(value)) for name, value in node.items())
    if isinstance(node, list | tuple):
        return [_outline(entry) for entry in node]
    return node if isinstance(node, str | int | float) else None


def hash_tree(tree: Any) -> np.ndarray:
    arrays = cast(tree)
    return _hash(f"{_outline(arrays)}{digest_arrays(arrays)}")


def identify(trees: dict[str, PyTree], traces: dict[str, list[Any]]) -> dict[str, PyTree]:
    """A hash of each part of a model, and one of the releases that traced it."""
    digests = {
        name: "".join(each.fingerprint.digest for each in found if isinstance(each, Traced))
        for name, found in traces.items()
    }
    digests["versions"] = f"{jax.__version__} {sys.modules['jaxmc'].__version__}"
    return {n: hash_tree(x) for n, x in trees.items()} | {n: _hash(x) for n, x in digests.items()}


def witness(run: Run) -> tuple[PyTree, AnyArray]:
    """Positions, with the chain axis last, and the log densities that the run's model gave them."""
    positions, known = run.identity.get("witness", (run.states.position, run.states.log_density))
    structure = jax.tree.structure(run.states.position)
    return jax.tree.unflatten(structure, jax.tree.leaves(positions)), known


def densities_agree(found: AnyArray, known: AnyArray) -> bool:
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


def require_same_on_all_hosts(hashes: dict[str, AnyArray]) -> None:
    from jax.experimental import multihost_utils

    for part, found in multihost_utils.process_allgather(hashes).items():
        if part in _PARTS and (others := np.flatnonzero((found != found[0]).any(1))).size:
            raise ValueError(
                f"Process {others[0]} has a different {_PARTS[part]} from process 0. Every process "
                "samples the same posterior, so give each the whole data and the same call."
            )


def require_same_call(
    saved: Saved, settings: Settings, noise: Noise, most_draws: int, where: str
) -> None:
    before, now = vars(saved.settings), vars(settings)
    differences = [
        f"{name} was {before[name]}, not {now[name]}" for name in now if before[name] != now[name]
    ]
    if not np.array_equal(saved.run.noise.words, noise.words):
        differences.append("its key was another")
    if saved.run.moments.count > most_draws:
        differences.append(f"it already has {saved.run.moments.count} draws")
    if differences:
        raise ValueError(
            f"{where} is of a different call: {'; '.join(differences)}. Repeat that call to "
            "continue it, open it with jaxmc.load, or give another path."
        )


def refill(like: PyTree, stored: PyTree, axes: int | None = None) -> PyTree:
    """The stored numbers in the structure of `like`, or None if they do not fit it.

    With `axes`, only so many leading ones must agree.
    """
    wanted, leaves = jax.tree.leaves(like), state_leaves(stored)
    if [x.shape[:axes] for x in wanted] != [x.shape[:axes] for x in leaves]:
        return None
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
