"""Several variables in one figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmc.diagnostics.inputs import draws_of, scalar_names
from jaxmc.plot import canvas
from jaxmc.plot.canvas import Axes
from jaxmc.plot.marginal import density
from jaxmc.plot.series import autocorrelation, trace
from jaxmc.plot.variables import matching

_DEFAULT_ROWS = 6


def overview(x: Any, variables: str | Sequence[str] | None = None, *, ax: Axes = None) -> Axes:
    """A row of trace, density and autocorrelation for each variable; by default the first six.

    The name of an array stands for all its elements. `ax` and the returned axes are an array
    shaped `(variable, 3)`.
    """
    draws = draws_of(x)
    names = scalar_names(draws)
    if variables is None:
        chosen = names[:_DEFAULT_ROWS]
    else:
        wanted = [variables] if isinstance(variables, str) else variables
        chosen = [names[index] for name in wanted for index in matching(names, name)]
    if not chosen:
        raise ValueError("There are no variables to plot. Name at least one.")
    if ax is None:
        ax = canvas.new_axes(len(chosen), 3, size=(12, 0.4 + 2.1 * len(chosen)))
        if variables is None and len(chosen) < len(names):
            title = f"The first {len(chosen)} of {len(names):,} variables"
            ax[0, 0].figure.suptitle(title, fontsize="medium")
    if np.size(ax) != 3 * len(chosen):
        raise ValueError(
            f"ax holds {np.size(ax)} axes, but each variable needs three. "
            f"Pass those of pyplot.subplots({len(chosen)}, 3)."
        )
    axes = np.reshape(ax, (len(chosen), 3))
    for name, row in zip(chosen, axes, strict=True):
        trace(draws, name, ax=row[0])
        density(draws, name, ax=row[1])
        autocorrelation(draws, name, ax=row[2]).set_ylabel("autocorrelation")
    return axes
