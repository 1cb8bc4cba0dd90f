"""Many-chain MCMC for JAX."""

from jaxmc.constraints import (
    correlation_cholesky,
    integers,
    interval,
    ordered,
    positive,
    positive_definite,
    positive_ordered,
    simplex,
)

__all__ = [
    "SamplingWarning",
    "correlation_cholesky",
    "integers",
    "interval",
    "ordered",
    "positive",
    "positive_definite",
    "positive_ordered",
    "simplex",
]


class SamplingWarning(UserWarning):
    """A run found a problem."""
