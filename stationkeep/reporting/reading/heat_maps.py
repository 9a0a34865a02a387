"""Draws each layer's statistics over the steps as a strip of colour. The layers' names stay text in the page."""

import dataclasses
import math

import matplotlib
import numpy as np

from stationkeep.reporting.diagnoses import layer_values
from stationkeep.reporting.reporter import Event

_COLUMNS = 120
_NOT_FINITE = "#cf222e"
_MISSING = "#eceef1"
_MEASURES = {
    "gradient_norm": "gradient norm",
    "update_ratio": "update-to-weight ratio",
    "weight_norm": "weight norm",
}


@dataclasses.dataclass
class HeatMap:
    title: str
    # A CSS gradient for each layer.
    strips: dict[str, str]
    steps: tuple[int, int]
    low: float
    high: float
    scale: str


def _color(share: float) -> str:
    return matplotlib.colors.to_hex(matplotlib.colormaps["viridis"](share))


def _strip(colors: list[str]) -> str:
    stops = (f"{color} 0 {100 * (index + 1) / len(colors):.2f}%" for index, color in enumerate(colors))
    return f"linear-gradient(90deg, {', '.join(stops)})"


def heat_maps(events: list[Event]) -> list[HeatMap]:
    """Returns a heat map for each measure in the `layer_stats` events.

    A column shows the highest value among its steps, including abandoned ones, so that a spike stays visible.
    """
    steps = sorted({event["step"] for event in events})
    columns = min(len(steps), _COLUMNS)
    column_of = {step: index * columns // len(steps) for index, step in enumerate(steps)}
    maps = []
    for measure, title in _MEASURES.items():
        rows: dict[str, np.ndarray] = {}
        for event in events:
            for layer, value in layer_values(event, measure).items():
                row = rows.setdefault(layer, np.full(columns, -1.0))
                column = column_of[event["step"]]
                row[column] = max(row[column], value if math.isfinite(value) else math.inf)
        known = [value for row in rows.values() for value in row if 0 < value < math.inf]
        if not known:
            continue
        low, high = min(known), max(known)
        strips = {layer: _strip([_cell(value, low, high) for value in row]) for layer, row in rows.items()}
        scale = _strip([_color(share) for share in np.linspace(0, 1, 24)])
        maps.append(HeatMap(title, strips, (steps[0], steps[-1]), float(low), float(high), scale))
    return maps


def _cell(value: float, low: float, high: float) -> str:
    if not 0 <= value < math.inf:
        return _MISSING if value < 0 else _NOT_FINITE
    span = math.log(high) - math.log(low)
    return _color((math.log(max(value, low)) - math.log(low)) / span if span else 0.5)
