"""Notice when something that a function reads from outside itself has changed.

JAX keys its caches on a function's identity, so after `y = new_data` a compiled sampler would go
on using the old `y`. Tracing afresh on every call would notice, but costs more than a small run.
"""

import functools
import gc
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

_MOST_OBJECTS = 5000
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Snapshot:
    """What a function can reach now. Equal snapshots mean that tracing would give the same."""

    def __init__(self, root: Any) -> None:
        # Holding the objects keeps their ids from being given to new ones.
        self._seen: dict[int, Any] = {}
        self._marks: list[Any] = []
        pending = [root]
        while pending and len(self._marks) < _MOST_OBJECTS:
            pending.extend(self._visit(pending.pop()))
        self._is_complete = not pending

    def matches(self, other: "Snapshot") -> bool:
        return self._is_complete and other._is_complete and self._marks == other._marks

    def _visit(self, value: Any) -> list[Any]:
        if value is None or isinstance(value, int | float | str | bytes | np.generic):
            self._marks.append(repr(value))
            return []
        if isinstance(value, list | tuple | set | frozenset | Mapping):
            self._marks.append((type(value), len(value)))
        elif hasattr(type(value), "__array__") and not isinstance(value, jax.Array):
            self._marks.append(_contents(value))
            return []
        else:
            self._marks.append(id(value))
        if id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        return list(_reachable(value))


def _contents(value: Any) -> Any:
    array = np.asarray(value)
    raw = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return array.shape, array.dtype, hashlib.sha1(raw).digest(), repr(getattr(value, "columns", ""))


def _is_library(module_name: str | None) -> bool:
    path = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    return path.startswith(_INSTALLED) or (module_name or "").split(".")[0] in ("jaxmc", "builtins")


def _names(code: types.CodeType) -> list[str]:
    inner = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _reachable(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from (entry for pair in value.items() for entry in pair)
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value
    elif isinstance(value, types.FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
        held = [entry for cell in value.__closure__ or () for entry in gc.get_referents(cell)]
        names = [] if _is_library(value.__globals__.get("__name__")) else _names(value.__code__)
        held += [value.__globals__[name] for name in names if name in value.__globals__]
        yield from held
        for module in held:
            if isinstance(module, types.ModuleType) and not _is_library(module.__name__):
                yield from (vars(module).get(name) for name in names)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, property | staticmethod | classmethod):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, type):
        for cls in value.__mro__:
            yield from () if _is_library(cls.__module__) else vars(cls).values()
    elif not isinstance(value, types.ModuleType | types.CodeType | jax.Array):
        yield type(value)
        yield from getattr(value, "__dict__", {}).values()
        yield from (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))
