"""Matplotlib figures that show once in a notebook."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(
    figsize: tuple[float, float], layout: Literal["constrained", "none"] = "constrained"
) -> "Figure":
    """An empty figure of this size in inches, or an error that names the extra."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plots need the extra jinit[plot]. To add it: pip install matplotlib"
        ) from error
    figure = pyplot.figure(figsize=figsize, layout=layout)
    if "inline" in pyplot.get_backend():
        # A notebook shows the returned figure, and would show an open one again.
        pyplot.close(figure)
    return figure
