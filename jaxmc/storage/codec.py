"""Trees as JSON plus a list of arrays, with no pickle. No code is stored or run."""

import collections
import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxmc.core.pytrees import STORED_TYPES, Opaque, is_key, stored_name


@dataclasses.dataclass(frozen=True)
class NotStored:
    """Stands where one of the user's functions or objects was."""

    def __call__(self, *args: Any) -> Any:
        raise ValueError(
            "This kernel was loaded from disk, where functions are not stored. Build it again, "
            "and pass it as kernel=."
        )

    def __getattr__(self, name: str) -> Any:
        if name in ("init", "step", "sample", "log_prob"):
            return self
        raise AttributeError(name)


def encode(node: Any, arrays: list[np.ndarray]) -> Any:
    """A description of `node` for JSON. Its arrays are appended to `arrays`."""

    def each(children: Any) -> list[Any]:
        return [encode(child, arrays) for child in children]

    if isinstance(node, jax.ShapeDtypeStruct):
        return {"shape": list(node.shape), "dtype": node.dtype.name}
    if is_key(node):
        return {**encode(jax.random.key_data(node), arrays), "key": str(jax.random.key_impl(node))}
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        arrays.append(np.asarray(node))
        return {"array": len(arrays) - 1}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if name := stored_name(type(node)):
        parts: dict[str, Any] = {"class": name, "fields": {}, "static": {}}
        for field in dataclasses.fields(node):
            part = parts["static" if field.metadata.get("static") else "fields"]
            part[field.name] = encode(getattr(node, field.name), arrays)
        return parts
    if isinstance(node, dict):
        kind = "ordered" if isinstance(node, collections.OrderedDict) else "dict"
        keys = [key.item() if isinstance(key, np.generic) else key for key in node]
        return {kind: each(keys), "values": each(node.values())}
    if type(node) in (list, tuple):
        return {type(node).__name__: each(node)}
    if jax.tree_util.all_leaves([node]):
        return {"not_stored": isinstance(node, Opaque)}
    # The user's own containers come back as plain ones that hold their leaves in the same order.
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    names = [jax.tree_util.keystr(path, simple=True) for path, _ in children]
    values = each(child for _, child in children)
    if names and all(name.isidentifier() for name in names):
        return {"record": type(node).__name__, "names": names, "values": values}
    return {"tuple": values}


def decode(node: Any, arrays: list[np.ndarray]) -> Any:
    def each(children: list[Any]) -> list[Any]:
        return [decode(child, arrays) for child in children]

    def by_name(children: dict[str, Any]) -> dict[str, Any]:
        return {name: decode(child, arrays) for name, child in children.items()}

    match node:
        case {"array": index, "key": impl}:
            return jax.random.wrap_key_data(arrays[index], impl=impl)
        case {"array": index}:
            return arrays[index]
        case {"shape": shape, "dtype": dtype}:
            return jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype))
        case {"class": name, "fields": fields, "static": fixed}:
            return _rebuild(name, by_name(fields), by_name(fixed))
        case {"dict": keys, "values": values}:
            return dict(zip(each(keys), each(values), strict=True))
        case {"ordered": keys, "values": values}:
            return collections.OrderedDict(zip(each(keys), each(values), strict=True))
        case {"record": name, "names": names, "values": values}:
            return _record(name, tuple(names))(*each(values))
        case {"list": children}:
            return each(children)
        case {"tuple": children}:
            return tuple(each(children))
        case {"not_stored": is_opaque}:
            return Opaque(NotStored()) if is_opaque else NotStored()
    return node


def _rebuild(name: str, fields: dict[str, Any], fixed: dict[str, Any]) -> Any:
    try:
        return STORED_TYPES[name](**fields, **fixed)
    except (KeyError, TypeError):
        # A kernel that is not imported, or has since changed, must not cost anyone their draws.
        return _record(name, tuple(fields))(*fields.values())


@functools.cache
def _record(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
