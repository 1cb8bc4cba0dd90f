"""What all figures share: colours, axes, and the only import of pyplot."""

from typing import Any

Axes = Any

DRAWS = "#3b75af"
CHAINS = ("#1b2a41", "#2a9d8f", "#7b5ea7", "#c98a1b")
EXACT = "#111111"
HIGHLIGHT = "#d1352b"
GUIDE = "#888888"


def new_axes(rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 3.4)) -> Axes:
    """A new figure's axes, as `pyplot.subplots` gives them."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('jaxmc.plot needs matplotlib: pip install ".[plot]" in jaxmc.') from error
    return pyplot.subplots(rows, columns, figsize=size, layout="constrained")[1]


def tick_whole_numbers(ax: Axes) -> None:
    """Keep horizontal ticks off fractions, unless the axes have ticks of their own kind."""
    from matplotlib.ticker import MaxNLocator

    if isinstance(locator := ax.xaxis.get_major_locator(), MaxNLocator):
        locator.set_params(integer=True)


def finish(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    """Label the axes, with the legend above them where it hides nothing."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    # Long runs of zeros make tick labels collide. A user's log axis has no such setting.
    for axis in (ax.xaxis, ax.yaxis):
        if hasattr(formatter := axis.get_major_formatter(), "set_powerlimits"):
            formatter.set_powerlimits((-3, 5))
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=4,
            frameon=False,
            fontsize="small",
            borderaxespad=0,
            handlelength=1.2,
            columnspacing=1,
        )
    return ax
