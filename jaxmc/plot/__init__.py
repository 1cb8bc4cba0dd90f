"""Figures that stay readable with hundreds of chains. They need the `plot` extra.

Each function but `ranks` takes a `Result`, a pytree of arrays or an array shaped
`(chain, draw, ...)`. A variable goes by its name in the summary, such as `"beta[0]"`, and defaults
to the first. Each draws on `ax=`, or on a new figure, and returns the axes. For other figures, see
`Result.to_arviz()`.
"""

from jaxmc.plot.grid import overview
from jaxmc.plot.joint import contours
from jaxmc.plot.marginal import density
from jaxmc.plot.ranks import ranks
from jaxmc.plot.series import autocorrelation, running_mean, trace

__all__ = ["autocorrelation", "contours", "density", "overview", "ranks", "running_mean", "trace"]
