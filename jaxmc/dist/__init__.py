"""Distributions with exact, fast draws, under NumPyro's names and argument order."""

from jaxmc.dist.base import Distribution
from jaxmc.dist.normal import LogNormal, MultivariateNormal, Normal

__all__ = ["Distribution", "LogNormal", "MultivariateNormal", "Normal"]
