"""Tuners, which learn a kernel's numbers from all chains at once during warm-up.

A kernel's `tuner` method returns one, and `chain` joins several. The arrays that a tuner sees
have the chain axis last.
"""

from jaxmc.tuning.history import metric_tuner
from jaxmc.tuning.metric import Dense, Diagonal, LowRank, Metric
from jaxmc.tuning.step_size import step_size_tuner
from jaxmc.tuning.tuner import Clock, Observation, Tuner, chain

__all__ = [
    "Clock",
    "Dense",
    "Diagonal",
    "LowRank",
    "Metric",
    "Observation",
    "Tuner",
    "chain",
    "metric_tuner",
    "step_size_tuner",
]
