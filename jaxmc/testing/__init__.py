"""Statistical tests for people who write kernels, conditionals or log densities.

Each returns an `Outcome` that prints well and can be asserted:

    assert jaxmc.testing.invariance(key, kernel, log_density, draw)

`invariance` is exact, needs no mixing and is the one to start with. `geweke` lets a small error
build up over many steps. `calibration` tests the whole of `sample`, warm-up included.
"""

from jaxmc.testing.exact_start import invariance
from jaxmc.testing.outcome import Outcome
from jaxmc.testing.ranks import calibration
from jaxmc.testing.successive import geweke

__all__ = ["Outcome", "calibration", "geweke", "invariance"]
