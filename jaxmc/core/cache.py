"""Compile programs in the background and keep them, so that compiling overlaps other work."""

import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np

from jaxmc.core.pytrees import PyTree, backend, precision, shapes_of

T = TypeVar("T")

_MOST_REMEMBERED = 256
_LEAST_FOR_WIDE = 32
_remembered: OrderedDict[Hashable, Any] = OrderedDict()


def remembered(key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, or what it gave for an equal key under these settings. No failure is kept."""
    key = (key, jax.enable_x64.value, jax.default_device.value, backend())
    value = _remembered.pop(key, None)
    if value is None or (isinstance(value, Future) and value.done() and value.exception()):
        value = make()
    _remembered[key] = value
    while len(_remembered) > _MOST_REMEMBERED:
        _remembered.popitem(last=False)
    return value


def signature(tree: PyTree) -> Hashable:
    """All that a compiled program knows about an argument."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(purpose: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(num_cores(), f"jaxmc-{purpose}")


def in_background(purpose: str, fn: Callable[..., T], *args: Any) -> Future[T]:
    """Run `fn` in a worker thread under this thread's JAX settings."""
    is_double, device = jax.enable_x64.value, jax.default_device.value
    checks_keys = jax.debug_key_reuse.value

    def work() -> T:
        with precision(is_double), jax.default_device(device), jax.debug_key_reuse(checks_keys):
            return fn(*args)

    return _pool(purpose).submit(work)


def compile_soon(
    fn: jax.stages.Wrapped, *args: PyTree, is_brief: bool = False, num_chains: int = 1
) -> Future[Any]:
    """The jitted `fn`, compiled for arguments shaped like `args`. Its `shapes` are the outputs'.

    A program that `is_brief` is left unoptimised, which would take longer than it saves.
    """
    options: dict[str, Any] = {}
    if backend() == "cpu":
        # Whole programs already compile side by side, so splitting each only adds work. Levels
        # above 1 take half as long again, for code that is no faster.
        options["xla_cpu_parallel_codegen_split_count"] = 1
        options["xla_backend_optimization_level"] = 0 if is_brief else 1
        # XLA leaves half of each register unused on a CPU with AVX-512. Others ignore this.
        options["xla_cpu_prefer_vector_width"] = 512 if num_chains >= _LEAST_FOR_WIDE else 256
    # Only compiling moves to another thread. Tracing runs the user's code, which may use global
    # state, as NumPyro's handlers do.
    lowered = fn.lower(*shapes_of(args))
    future = in_background("compile", lowered.compile, options)
    vars(future)["shapes"] = lowered.out_info
    return future
