"""Many-chain MCMC for JAX: fast, checked, with first-class Gibbs sampling and gradients."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxmc import diagnostics, dist, tuning
from jaxmc.core.pytrees import pytree, static
from jaxmc.gradients.estimate import Estimate
from jaxmc.gradients.evidence import EvidenceFit, maximize_evidence
from jaxmc.gradients.expectation import expectation
from jaxmc.gradients.persistent import Persistent, persistent
from jaxmc.gradients.sensitivity import sensitivity
from jaxmc.interop.fit import fit
from jaxmc.interop.numpyro_model import from_numpyro
from jaxmc.interop.pymc_model import from_pymc
from jaxmc.kernels.base import Info, Kernel, Spec, State
from jaxmc.kernels.elliptical_slice import elliptical_slice
from jaxmc.kernels.ensemble import ensemble
from jaxmc.kernels.gibbs.automatic import gibbs
from jaxmc.kernels.gibbs.conditional import conditional, conditional_draw
from jaxmc.kernels.gibbs.discrete import discrete
from jaxmc.kernels.gibbs.sweep import mixture
from jaxmc.kernels.hamiltonian.adaptive import hmc, mala
from jaxmc.kernels.hamiltonian.integrator import leapfrog
from jaxmc.kernels.hamiltonian.nuts import nuts
from jaxmc.kernels.integer_walk import integer_walk
from jaxmc.kernels.metropolis import accept_or_reject
from jaxmc.kernels.metropolis_hastings import metropolis_hastings
from jaxmc.kernels.pseudo_marginal import noisy
from jaxmc.kernels.random_walk import random_walk
from jaxmc.kernels.repeat import repeat
from jaxmc.kernels.slice_sampler import slice_sampler
from jaxmc.kernels.tempering.tempered import tempered
from jaxmc.loading import load
from jaxmc.many.result import ManyResult
from jaxmc.many.sample import sample_many
from jaxmc.model.constraints import (
    circular,
    integers,
    interval,
    ordered,
    positive,
    positive_ordered,
    simplex,
    sum_to_zero,
    unit_vector,
)
from jaxmc.model.coordinates import Coordinates, Point
from jaxmc.model.external import external
from jaxmc.model.findings import Check, Problem, SamplingWarning
from jaxmc.model.matrix_constraints import correlation_cholesky, positive_definite
from jaxmc.model.source import prior_predictive
from jaxmc.model.starts import per_chain
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.run.following import PersistentState
from jaxmc.run.result import Result
from jaxmc.run.sample import resume, sample
from jaxmc.run.session import interrupted
from jaxmc.sequential.result import SmcResult, smc

if TYPE_CHECKING:
    from jaxmc import plot, testing

__version__ = "0.5.0"

__all__ = [
    "Check",
    "Coordinates",
    "Estimate",
    "EvidenceFit",
    "Info",
    "Kernel",
    "ManyResult",
    "Noise",
    "Persistent",
    "PersistentState",
    "Point",
    "Problem",
    "Result",
    "SamplingWarning",
    "SmcResult",
    "Spec",
    "State",
    "Target",
    "accept_or_reject",
    "circular",
    "conditional",
    "conditional_draw",
    "correlation_cholesky",
    "diagnostics",
    "discrete",
    "dist",
    "elliptical_slice",
    "ensemble",
    "expectation",
    "external",
    "fit",
    "from_numpyro",
    "from_pymc",
    "gibbs",
    "hmc",
    "integer_walk",
    "integers",
    "interrupted",
    "interval",
    "leapfrog",
    "load",
    "mala",
    "maximize_evidence",
    "metropolis_hastings",
    "mixture",
    "noisy",
    "nuts",
    "ordered",
    "per_chain",
    "persistent",
    "plot",
    "positive",
    "positive_definite",
    "positive_ordered",
    "prior_predictive",
    "pytree",
    "random_walk",
    "repeat",
    "resume",
    "sample",
    "sample_many",
    "sensitivity",
    "simplex",
    "slice_sampler",
    "smc",
    "static",
    "sum_to_zero",
    "tempered",
    "testing",
    "tuning",
    "unit_vector",
]


def __getattr__(name: str) -> ModuleType:
    # These load SciPy's statistics, which takes longer than importing all the rest.
    if name in ("plot", "testing"):
        return importlib.import_module(f"jaxmc.{name}")
    raise AttributeError(f"module 'jaxmc' has no attribute {name!r}")
