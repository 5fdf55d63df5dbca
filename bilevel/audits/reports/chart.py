"""The estimate against the number of changes, in the coordinates of a drawing."""

from typing import Any

import numpy as np
import pandas as pd

#: The chart's left, right, top and bottom edges.
_FRAME = (130, 700, 16, 256)


def chart(curve: pd.DataFrame, cut: float | None) -> dict[str, Any]:
    """Return the line, its band, the line at `cut` and the ticks."""
    left, right, top, bottom = _FRAME
    values = np.append(curve.to_numpy(), np.nan if cut is None else cut)
    low, high = np.nanmin(values), np.nanmax(values)
    low, high = low - 0.06 * (high - low), high + 0.06 * (high - low)

    def x(count: Any) -> Any:
        return np.interp(count, (0, curve.index[-1]), (left + 10, right - 10)).round(1)

    def y(value: Any) -> Any:
        return np.interp(value, (low, high), (bottom, top)).round(1)

    def path(counts: Any, values: Any) -> str:
        return " ".join(f"{a},{b}" for a, b in zip(x(counts), y(values), strict=True))

    band = curve.dropna()
    return {
        "frame": _FRAME,
        "line": path(curve.index, curve.estimate),
        "band": f"{path(band.index, band.high)} {path(band.index[::-1], band.low[::-1])}".strip(),
        "points": [(x(count), y(value), count, value) for count, value in curve.estimate.items()],
        "cut": None if cut is None else y(cut),
        "x_ticks": [(x(tick), f"{tick:,.0f}") for tick in _ticks(0, curve.index[-1]) if tick % 1 == 0],
        "y_ticks": [(y(tick), f"{tick:.6g}") for tick in _ticks(low, high)],
    }


def _ticks(low: float, high: float) -> list[float]:
    unit = 10 ** np.floor(np.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 7 >= high - low)
    return [
        round(k * step, 12 - int(np.log10(step)))
        for k in range(int(np.ceil(low / step)), int(np.floor(high / step)) + 1)
    ]
