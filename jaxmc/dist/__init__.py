"""Distributions with exact, fast draws, under NumPyro's names and argument order.

Gradients flow through `sample` for the normal, uniform, exponential, gamma and Wishart families.
The discrete distributions, `TruncatedNormal` and `PolyaGamma` raise an error instead.
"""

from jaxmc.dist.base import Distribution
from jaxmc.dist.categorical import Categorical
from jaxmc.dist.counts import Bernoulli, Binomial, Poisson
from jaxmc.dist.elementary import Exponential, Uniform
from jaxmc.dist.gamma import Beta, Dirichlet, Gamma, InverseGamma
from jaxmc.dist.normal import LogNormal, MultivariateNormal, Normal
from jaxmc.dist.polya_gamma import PolyaGamma
from jaxmc.dist.truncated_normal import TruncatedNormal
from jaxmc.dist.wishart import Wishart

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "Gamma",
    "InverseGamma",
    "LogNormal",
    "MultivariateNormal",
    "Normal",
    "Poisson",
    "PolyaGamma",
    "TruncatedNormal",
    "Uniform",
    "Wishart",
]
