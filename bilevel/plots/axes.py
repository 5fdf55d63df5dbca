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
