"""What a parameter must satisfy, as one rule that serves both error messages and NaN masks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmc.core.pytrees import element_name, is_traced


class Rule(NamedTuple):
    """`holds` works on NumPy and JAX arrays alike, and is false at NaN."""

    wording: str
    holds: Callable[[Any], Any]


FINITE = Rule("finite", lambda x: abs(x) < np.inf)
NUMBER = Rule("a number or infinite", lambda x: x == x)
POSITIVE = Rule("positive and finite", lambda x: (x > 0) & (x < np.inf))
NONNEGATIVE = Rule("finite and at least 0", lambda x: (x >= 0) & (x < np.inf))
PROBABILITY = Rule("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
LOG_WEIGHT = Rule("finite or -inf", lambda x: x < np.inf)
COUNT = Rule("a whole number, at least 0", lambda x: NONNEGATIVE.holds(x) & (x == x.round()))


def parameter(owner: object, name: str, value: Any, rule: Rule) -> Any:
    """`value` as an array, checked if it is known. None passes through.

    Known values become NumPy doubles, so they lose nothing before the float type is chosen.
    """
    if value is None:
        return None
    if is_traced(value):
        return jnp.asarray(value)
    known = np.asarray(value, np.float64)
    failures = np.flatnonzero(~rule.holds(known))
    if failures.size:
        where = element_name(name, known.shape, int(failures[0]))
        raise ValueError(
            f"{type(owner).__name__} got {where} = {known.flat[failures[0]]:g}. "
            f"Pass {name} that is {rule.wording}."
        )
    # Counts stay integers, because float32 holds those exactly only up to 2^24.
    return known.astype(np.int32) if rule is COUNT and np.all(known < 2**31) else known


def require(owner: object, holds: Callable[..., Any], values: tuple[Any, ...], need: str) -> None:
    """Check a condition that ties several numbers together, if all of them are known."""
    if not is_traced(values) and not np.all(holds(*values)):
        shown = " and ".join(np.array2string(value, threshold=12) for value in values)
        raise ValueError(f"{type(owner).__name__} needs {need}, but got {shown}.")


def require_one(owner: object, **options: Any) -> None:
    """Check that exactly one of several ways to give a parameter was used."""
    given = [name for name, value in options.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            f"{type(owner).__name__} got {' and '.join(given) or 'none of its alternatives'}. "
            f"Pass exactly one of {', '.join(options)}."
        )


def require_vector(owner: object, name: str, value: Any) -> None:
    if value.ndim == 0 or value.shape[-1] == 0:
        raise ValueError(
            f"{type(owner).__name__} got {name} of shape {value.shape}. "
            "Pass a vector with one entry per class, or a batch of such vectors."
        )
