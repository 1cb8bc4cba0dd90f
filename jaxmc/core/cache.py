"""Compile programs in the background and keep them, so that compiling overlaps other work."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmc.core.pytrees import PyTree, full_precision

_REMEMBERED = 128
_compiled: OrderedDict[Any, Future[Any]] = OrderedDict()


def signature(tree: PyTree) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(purpose: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(num_cores(), f"jaxmc-{purpose}")


@contextlib.contextmanager
def precision(is_double: bool) -> Iterator[None]:
    """Compute in float64 or float32, in this thread only."""
    with jax.enable_x64(is_double), full_precision():
        yield


def in_background(purpose: str, fn: Callable[..., Any], *args: Any) -> Future[Any]:
    """Run `fn` in a worker thread under this thread's JAX settings."""
    is_double, device = jax.enable_x64.value, jax.default_device.value
    checks_keys = jax.debug_key_reuse.value

    def work() -> Any:
        with precision(is_double), jax.default_device(device), jax.debug_key_reuse(checks_keys):
            return fn(*args)

    return _pool(purpose).submit(work)


def _compiler_options(is_brief: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    # Whole programs already compile side by side, so splitting each only adds work.
    options: dict[str, Any] = {"xla_cpu_parallel_codegen_split_count": 1}
    if is_brief:
        options["xla_backend_optimization_level"] = 0
    return options


def compile_soon(
    fn: Callable[..., Any],
    args: PyTree,
    digest: str,
    mesh: Mesh | None = None,
    is_brief: bool = False,
    tracing: Callable[[], Any] = contextlib.nullcontext,
    **fixed: Any,
) -> Future[Any]:
    """`fn` compiled for arguments shaped like `args`. `digest` stands for the user's code.

    A program that `is_brief` is left unoptimised, which takes longer than it would save.
    `tracing` makes a context for the trace, if one is needed.
    """
    settings = (jax.enable_x64.value, jax.default_device.value)
    key = (fn, signature(args), digest, settings, *fixed.values())
    if key not in _compiled:
        # Every process needs the whole of every output, to make the same decisions.
        whole = mesh and NamedSharding(mesh, PartitionSpec())
        options: dict[str, Any] = {"in_shardings": whole, "out_shardings": whole} if mesh else {}
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), args)
        # Only compiling moves to another thread. Tracing runs the user's code, which may use
        # global state, as NumPyro's handlers do.
        with tracing():
            lowered = jax.jit(partial(fn, **fixed), **options).lower(*shapes)
        _compiled[key] = in_background("compile", lowered.compile, _compiler_options(is_brief))
    _compiled.move_to_end(key)
    while len(_compiled) > _REMEMBERED:
        _compiled.popitem(last=False)
    return _compiled[key]
