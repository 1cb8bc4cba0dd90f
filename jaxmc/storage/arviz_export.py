"""Hand a result to ArviZ, under its names."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, leaf_names
from jaxmc.core.variables import require_known
from jaxmc.model.data import as_arrays

_STAT_NAMES = {"acceptance": "acceptance_rate", "num_gradients": "n_steps"}


def _named(tree: PyTree, bare_name: str = "x") -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves(tree)
    names = [bare_name] if leaves and leaves[0] is tree else leaf_names(tree)
    return dict(zip(names, map(np.asarray, leaves), strict=True))


def _sample_stats(stats: PyTree) -> dict[str, np.ndarray]:
    found: dict[str, Any] = {}
    by_stat: dict[str, list[np.ndarray]] = {}
    for name, values in _named(stats).items():
        block, dot, stat = name.rpartition(".")
        found[block + dot + _STAT_NAMES.get(stat, stat)] = values
        by_stat.setdefault(stat, []).append(values)
    # ArviZ looks for these at the top level, so the blocks of a sweep are pooled too.
    if "diverging" in by_stat:
        found["diverging"] = np.any(by_stat["diverging"], 0)
    if "acceptance" in by_stat:
        found["acceptance_rate"] = np.mean(by_stat["acceptance"], 0, dtype=np.float32)
    return found


def to_arviz(
    stored: PyTree,
    coords: Mapping[str, Any] | None,
    dims: Mapping[str, Any] | None,
    observations: dict[str, PyTree],
) -> Any:
    try:
        import arviz
    except ImportError as error:
        raise ImportError('to_arviz needs ArviZ: pip install ".[arviz]" in jaxmc.') from error

    if stored is None:
        raise ValueError('ArviZ needs draws, but this run had keep="moments". Sample without it.')
    groups = {"posterior": _named(stored[0])}
    if stats := _sample_stats(stored[1]):
        groups["sample_stats"] = stats
    for group, tree in observations.items():
        if tree is not None:
            groups[group] = _named(as_arrays(tree, group), "y")
    if taken := {"chain", "draw"} & set(groups["posterior"]):
        raise ValueError(f"ArviZ keeps the name {taken.pop()!r} for an axis. Rename that variable.")
    require_known(dims or (), [name for group in groups.values() for name in group], "dims")
    axes = {name: [x] if isinstance(x, str) else list(x) for name, x in (dims or {}).items()}
    options = {"coords": coords, "dims": axes or None}
    with warnings.catch_warnings():
        # ArviZ takes more chains than draws for swapped axes, but here that is ordinary.
        warnings.filterwarnings("ignore", ".*(More chains|chain dimension to be longer)")
        from_dict: Any = arviz.from_dict  # Its signature differs between ArviZ 0 and 1.
        if int(arviz.__version__.split(".")[0]) < 1:
            return from_dict(**groups, **options)
        return from_dict(groups, **options)
