"""The posteriors that the benchmarks sample, written as a user would write them."""

from benchmarks.models.model import Accuracy, Model

__all__ = ["Accuracy", "Model"]
