"""The named variables of a position: a dict's keys, or a named tuple's or dataclass's fields."""

import dataclasses
import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, leaf_names


def variables(position: PyTree) -> dict[str, Any]:
    """The position's variables by name; empty if it has no names."""
    if isinstance(position, Mapping):
        return dict(position)
    if hasattr(position, "_asdict"):
        return position._asdict()
    if dataclasses.is_dataclass(position):
        names = [field.name for field in dataclasses.fields(position) if field.init]
        return {n: getattr(position, n) for n in names if not _is_static(position, n)}
    return {}


def _is_static(position: Any, name: str) -> bool:
    return all(getattr(p[0], "name", name) != name for p, _ in jax.tree.leaves_with_path(position))


def with_variables(position: PyTree, changed: Mapping[str, Any]) -> PyTree:
    """A copy of the position with some variables replaced."""
    if isinstance(position, Mapping):
        merged = {**position, **changed}
        return merged if type(position) is dict else _like(position, merged)
    if hasattr(position, "_replace"):
        return position._replace(**changed)
    return dataclasses.replace(position, **changed)


def _like(mapping: Any, items: dict[str, Any]) -> Any:
    copy = mapping.copy()
    copy.update(items)
    return copy


def require_known(names: Iterable[Any], known: Iterable[Any], where: str) -> None:
    """Raise an error that names the first of `names` that is not a variable."""
    known = list(known)
    for name in names:
        if name in known:
            continue
        if not known:
            raise ValueError(
                f"{where} names {name!r}, but the position has no named variables. "
                f"Give init as a dict, such as {{{name!r}: 0.0}}."
            )
        close = difflib.get_close_matches(str(name), map(str, known), n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{where} names {name!r}, which is not among {known}.{guess}")


def quoted(names: Iterable[Any]) -> str:
    return ", ".join(map(repr, names))


def listed(items: Iterable[Any], most: int = 8, name: Callable[[Any], str] = str) -> str:
    """The first few items in a sentence, and how many more there are."""
    items = list(items)
    shown = ", ".join(map(name, items[:most]))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def describe(position: PyTree, most: int = 8) -> str:
    """A position on one line, such as `mu = 0.3, theta = [1. 2.]`."""
    pairs = list(zip(leaf_names(position), jax.tree.leaves(position), strict=True))
    with np.printoptions(precision=5, threshold=8, edgeitems=2, linewidth=10_000):
        shown = [f"{name} = {np.asarray(value)!s}" for name, value in pairs[:most]]
    return ", ".join(shown + ["..."] * (len(pairs) > most)).replace("\n", "")
