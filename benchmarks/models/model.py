"""A posterior with its reference answer, and the test of whether draws are right."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Position = dict[str, Any]
Data = dict[str, Any]
Moments = tuple[np.ndarray, np.ndarray]
Report = Callable[[Position, Data], jax.Array]

TOLERANCE = 0.06


class Accuracy(NamedTuple):
    mean_error: float
    """The worst error of a mean, in reference standard deviations."""
    sd_error: float
    """The worst relative error of a standard deviation."""
    right: bool

    def __str__(self) -> str:
        verdict = "right" if self.right else "WRONG"
        return f"{verdict} ({self.mean_error:.3f}, {self.sd_error:.3f})"


@dataclass(frozen=True, eq=False)
class Model:
    """`log_density(p, data)` is on the natural scale; `report(p, data)` is the flat vector whose
    posterior means and standard deviations the reference gives."""

    name: str
    log_density: Callable[[Position, Data], jax.Array]
    init: Position
    data: Data
    constraints: dict[str, Any]
    report: Report
    reference_mean: np.ndarray = field(default_factory=lambda: np.array(np.nan))
    reference_sd: np.ndarray = field(default_factory=lambda: np.array(np.nan))
    # Added to the tolerance where the reference has a Monte Carlo error of its own.
    mean_allowance: np.ndarray | float = 0.0
    sd_allowance: np.ndarray | float = 0.0

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of the default `jaxmc.sample` call."""
        return {
            "log_density": self.log_density,
            "init": self.init,
            "data": self.data,
            "constraints": self.constraints,
        }

    def for_float64(self) -> "Model":
        """A copy. JAX remembers how it converted a NumPy array, and float32 runs would get that."""
        return copy.deepcopy(self)

    def reported(self, draws: Position) -> np.ndarray:
        """Map draws, with leaves led by (chain, draw), to a (chain, draw, variable) array."""
        report_chain = jax.jit(jax.vmap(self.report, (0, None)))
        draws = jax.device_get(draws)
        num_chains = len(jax.tree.leaves(draws)[0])
        chains = ({name: x[chain] for name, x in draws.items()} for chain in range(num_chains))
        return np.stack([report_chain(chain, self.data) for chain in chains])

    def accuracy(self, draws: Position) -> Accuracy:
        """Right means every mean within 0.06 reference sd and every sd within 6%."""
        return self.accuracy_of_reported(self.reported(draws))

    def accuracy_of_reported(self, values: np.ndarray) -> Accuracy:
        reference = (self.reference_mean, self.reference_sd)
        return compare(moments(values), reference, self.mean_allowance, self.sd_allowance)


def moments(values: np.ndarray) -> Moments:
    """The mean and sd of each variable of a (chain, draw, variable) array, in float64."""
    mean = values.mean((0, 1), dtype=np.float64)
    return mean, np.sqrt(np.mean([np.mean((chain - mean) ** 2, 0) for chain in values], 0))


def compare(
    estimate: Moments,
    reference: Moments,
    mean_allowance: np.ndarray | float = 0.0,
    sd_allowance: np.ndarray | float = 0.0,
) -> Accuracy:
    (mean, sd), (reference_mean, reference_sd) = estimate, reference
    mean_error = np.abs(mean - reference_mean) / reference_sd
    sd_error = np.abs(sd / reference_sd - 1)
    right = (mean_error <= TOLERANCE + mean_allowance) & (sd_error <= TOLERANCE + sd_allowance)
    return Accuracy(float(mean_error.max()), float(sd_error.max()), bool(right.all()))


def flatten(*values: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(value) for value in values])


def report_variables(*names: str) -> Report:
    """The report that lays these variables end to end."""
    return lambda p, data: flatten(*(p[name] for name in names))
