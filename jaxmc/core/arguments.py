"""Refuse an option that is out of range, by its name."""

from typing import Any

import jax
import numpy as np


def require_positive(name: str, value: Any) -> None:
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer):
            continue
        array = np.asarray(leaf)
        if array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array > 0)).all():
            raise ValueError(f"{name} must be positive and finite, but got {value!r}.")


def require_count(name: str, value: Any, least: int) -> int:
    """`value` as an int. A float such as 1e4 passes if it is whole."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    array = np.asarray(value)
    is_number = array.shape == () and array.dtype.kind in "iuf"
    if not (is_number and float(array).is_integer() and least <= array < 2**31):
        raise ValueError(f"{name} must be a whole number from {least} to 2**31, not {value!r}.")
    return int(array)


def optional_count(name: str, value: Any, least: int) -> int | None:
    return None if value is None else require_count(name, value, least)
