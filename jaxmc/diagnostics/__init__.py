"""Convergence diagnostics, with the conventions of R's `posterior` package.

Every function takes draws shaped `(chain, draw, ...)`: an array, nested lists of numbers, a
pytree of arrays, or a `Result`. A 1-D array is one chain. The answer has the same tree structure,
without the two leading axes. Draws that are constant or not finite give NaN.

Concrete draws are worked on in NumPy, a few variables at a time, and give float64 whatever JAX's
precision is. All functions but `summary` also work under `jax.jit` and `jax.vmap`, where they
compute in JAX's default float type.
"""

from jaxmc.diagnostics.measures import (
    autocorrelation,
    ess_bulk,
    ess_tail,
    mcse_mean,
    mcse_quantile,
    mcse_sd,
    nested_rhat,
    rhat,
)
from jaxmc.diagnostics.summarize import summary
from jaxmc.diagnostics.table import Summary

__all__ = [
    "Summary",
    "autocorrelation",
    "ess_bulk",
    "ess_tail",
    "mcse_mean",
    "mcse_quantile",
    "mcse_sd",
    "nested_rhat",
    "rhat",
    "summary",
]
