"""Many-chain MCMC for JAX: fast, checked, with first-class Gibbs sampling and gradients."""

from jaxmc import diagnostics, dist, plot, testing
from jaxmc.checks.problems import Problem, SamplingWarning
from jaxmc.gradients.estimate import Estimate
from jaxmc.gradients.evidence import EvidenceFit, maximize_evidence
from jaxmc.gradients.expectation import expectation
from jaxmc.gradients.sensitivity import sensitivity
from jaxmc.interop.numpyro_model import from_numpyro
from jaxmc.kernels.base import Info, Kernel, State
from jaxmc.kernels.elliptical_slice import elliptical_slice
from jaxmc.kernels.ensemble import ensemble
from jaxmc.kernels.gibbs.conditional import conditional, conditional_draw
from jaxmc.kernels.gibbs.discrete import discrete
from jaxmc.kernels.gibbs.sweep import gibbs, mixture
from jaxmc.kernels.hmc import hmc, mala
from jaxmc.kernels.integer_walk import integer_walk
from jaxmc.kernels.metropolis_hastings import metropolis_hastings
from jaxmc.kernels.random_walk import random_walk
from jaxmc.kernels.repeat import repeat
from jaxmc.kernels.slice_sampler import slice_sampler
from jaxmc.kernels.tempering.tempered import tempered
from jaxmc.model.constraints import (
    circular,
    correlation_cholesky,
    integers,
    interval,
    ordered,
    positive,
    positive_definite,
    positive_ordered,
    simplex,
    sum_to_zero,
    unit_vector,
)
from jaxmc.model.external import external
from jaxmc.model.starts import per_chain
from jaxmc.model.target import Target
from jaxmc.run.call import interrupted
from jaxmc.run.result import Result
from jaxmc.run.sample import load, resume, sample

__version__ = "0.1.0"

__all__ = [
    "Estimate",
    "EvidenceFit",
    "Info",
    "Kernel",
    "Problem",
    "Result",
    "SamplingWarning",
    "State",
    "Target",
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
    "from_numpyro",
    "gibbs",
    "hmc",
    "integer_walk",
    "integers",
    "interrupted",
    "interval",
    "load",
    "mala",
    "maximize_evidence",
    "metropolis_hastings",
    "mixture",
    "ordered",
    "per_chain",
    "plot",
    "positive",
    "positive_definite",
    "positive_ordered",
    "random_walk",
    "repeat",
    "resume",
    "sample",
    "sensitivity",
    "simplex",
    "slice_sampler",
    "sum_to_zero",
    "tempered",
    "testing",
    "unit_vector",
]
