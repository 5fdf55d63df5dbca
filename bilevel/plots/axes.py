"""The matplotlib axes that every plot draws on."""

from typing import Any

from bilevel.extras import needs_extra


def new_axes(rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.4, 4.0), **shared: Any) -> Any:
    """Return the axes of a new figure: one `Axes`, or an array of them."""
    with needs_extra("plots"):
        import matplotlib.pyplot as plt

    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", **shared)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    return axes


def literal(text: Any) -> str:
    """Keep matplotlib from reading a user's dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def legend_below(ax: Any, columns: int = 2) -> None:
    """Put the legend under the axis and its label, where it covers no data."""
    from matplotlib.transforms import offset_copy

    below = offset_copy(ax.transAxes, ax.figure, y=-30, units="points")
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    ax.legend(frameon=False, fontsize="small", ncols=columns, **place)
