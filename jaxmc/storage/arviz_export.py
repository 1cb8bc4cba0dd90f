"""Hand arrays to ArviZ, under its names, with their dimensions and labels."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, leaf_names
from jaxmc.core.variables import require_known
from jaxmc.model.data import as_arrays
from jaxmc.model.source import Annotations

Arrays = dict[str, np.ndarray]
Dims = dict[str, list[str]]

_STAT_NAMES = {"acceptance": "acceptance_rate", "num_gradients": "n_steps"}
# An unnamed array is called "y" in these groups, and "x" in any other.
_OF_OBSERVATIONS = ("log_likelihood", "posterior_predictive", "predictions", "observed_data")


def require_arviz() -> Any:
    try:
        import arviz
    except ImportError as error:
        raise ImportError('This needs ArviZ: pip install ".[arviz]" in jaxmc.') from error
    return arviz


def _is_tree() -> bool:
    """Whether ArviZ's container is a DataTree, as it is from 1.0."""
    return int(require_arviz().__version__.split(".")[0]) >= 1


def _legal(name: Any) -> Any:
    """A DataTree reads a slash as a path."""
    return name.replace("/", ".") if isinstance(name, str) and _is_tree() else name


def _named(tree: PyTree, bare_name: str) -> Arrays:
    """Every leaf under a name of its own. Where two collide, the less literal one gains a `_`."""
    paths, leaves = [path for path, _ in jax.tree.leaves_with_path(tree)], jax.tree.leaves(tree)
    wanted = [bare_name] if paths == [()] else leaf_names(tree)
    names: dict[str, int] = {}
    for index in sorted(range(len(paths)), key=lambda i: len(paths[i]) + wanted[i].count("/")):
        name = _legal(wanted[index])
        while name in names:
            name += "_"
        names[name] = index
    return {name: np.asarray(leaves[names[name]]) for name in sorted(names, key=names.__getitem__)}


def _sample_stats(stats: Arrays) -> Arrays:
    found: dict[str, Any] = {}
    by_stat: dict[str, list[np.ndarray]] = {}
    for name, values in stats.items():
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
    trees: Mapping[str, PyTree],
    coords: Mapping[str, Any] | None,
    dims: Mapping[str, Any] | None,
    known: Annotations,
    attrs: Mapping[str, Mapping[str, Any]],
) -> Any:
    """`trees` and `attrs` are by group. `known` is what the model says, and yields to the rest."""
    groups = {}
    for group, tree in trees.items():
        arrays = _named(as_arrays(tree, group), "y" if group in _OF_OBSERVATIONS else "x")
        groups[group] = _sample_stats(arrays) if group.endswith("sample_stats") else arrays
    axes = _dims(groups, known, dims or {})
    labels = {_legal(k): x for k, x in known.coords.items()}
    # xarray would read a tuple of labels as (dimensions, values).
    given = {_legal(k): x if hasattr(x, "shape") else list(x) for k, x in (coords or {}).items()}
    datasets = {
        group: _dataset(group, arrays, axes, labels, given).assign_attrs(attrs[group])
        for group, arrays in groups.items()
        if arrays
    }
    if not _is_tree():
        return require_arviz().InferenceData(**datasets)
    from xarray import DataTree

    return DataTree.from_dict(datasets)


def _own_shapes(group: str, arrays: Arrays) -> dict[str, tuple[int, ...]]:
    """Each array's shape, without any axes of chains and draws."""
    return {name: x.shape[0 if group.endswith("_data") else 2 :] for name, x in arrays.items()}


def _dims(groups: dict[str, Arrays], known: Annotations, given: Mapping[str, Any]) -> Dims:
    names = {name for arrays in groups.values() for name in arrays}
    fitting = {n: x for n, x in known.dims.items() if _legal(n) in names and not names & set(x)}
    axes = {
        _legal(name): [*map(_legal, [x] if isinstance(x, str) else x)]
        for name, x in {**fitting, **given}.items()
    }
    require_known(axes, sorted(names), "dims")
    drawn = groups["posterior"].keys()
    if taken := drawn & {"chain", "draw"}.union(*(axes.get(name, ()) for name in drawn)):
        raise ValueError(f"ArviZ keeps the name {taken.pop()!r} for an axis. Rename that variable.")
    # An input with an entry for each observation shares that axis, which is how plots pair them.
    rows = {
        len(x): (axes.get(name) or [f"{name}_dim_0"])[0]
        for name, x in groups.get("observed_data", {}).items()
        if x.ndim
    }
    inputs = groups.get("constant_data", {}).items()
    return {name: [rows[len(x)]] for name, x in inputs if x.ndim and len(x) in rows} | axes


def _dataset(
    group: str, arrays: Arrays, axes: Dims, labels: Mapping[str, Any], given: Mapping[str, Any]
) -> Any:
    """The model's `labels` are used where they fit, and for predictions not along the rows."""
    own: Dims = {}
    lengths: dict[str, int] = {}
    for name, shape in _own_shapes(group, arrays).items():
        # The log density of a multivariate value has only its leading axes.
        own[name] = list(axes.get(name, ()))[: len(shape)]
        lengths |= dict(zip(own[name], shape, strict=False))
    new_rows = {x[0] for x in own.values() if x and group == "predictions"}
    coords = {
        k: list(x) for k, x in labels.items() if len(x) == lengths.get(k) and k not in new_rows
    }
    is_for_new_inputs = group in ("predictions", "posterior_predictive")
    coords |= {k: x for k, x in given.items() if len(x) == lengths.get(k) or not is_for_new_inputs}
    # ArviZ 0 knows only some of the groups, so each is converted as one of these two.
    kind, from_dict = (
        "observed_data" if group.endswith("_data") else "posterior",
        require_arviz().from_dict,
    )
    options = {"coords": coords or None, "dims": own}
    with warnings.catch_warnings():
        # ArviZ takes more chains than draws for swapped axes, but here that is ordinary.
        warnings.filterwarnings("ignore", ".*(More chains|chain dimension to be longer)")
        if _is_tree():
            return from_dict({kind: arrays}, **options)[kind].to_dataset()
        return from_dict(**{kind: arrays}, **options)[kind]
