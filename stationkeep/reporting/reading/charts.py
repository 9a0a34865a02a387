"""Draws the report's charts as SVG. They hold no text from users, since the page has the titles and legends."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stationkeep.reporting.reading.curves import Course, Sweep
from stationkeep.reporting.reading.overview import Overview

ABANDONED, SHADE = "#98a1ad", "#eceef1"
# These values are set rather than measured. Their charts come last, and their scales include zero.
SCHEDULES = ("learning_rate", "sparsity")
# A curve is thinned to this many columns, which is more than a chart has pixels across.
_COLUMNS = 600
# The line through a thinned curve has this many means.
_MEANS = 150
# Matplotlib overflows near the limits of a float.
_LARGEST = 1e100
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stationkeep",
    "font.size": 9,
    "axes.edgecolor": "#c9ced6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e3e6ea",
    "xtick.color": "#c9ced6",
    "xtick.labelcolor": "#59636e",
    "ytick.labelcolor": "#59636e",
    "ytick.left": False,
}


@dataclasses.dataclass(frozen=True)
class Mark:
    """The look of one kind of incident: `marker` in a chart, and `symbol` in the page."""

    label: str
    marker: str
    symbol: str
    color: str
    height: float = 1.03


_ROLLBACK = Mark("rollback", "v", "▼", "#cf222e")
# Skips are many, so they lie on the axis, where they hide no graver mark.
_SKIP = Mark("skipped steps", "o", "●", "#bf8700", height=0)
# It is drawn lower, so that it does not hide the mark of whatever ended the last `fit`.
_RESUME = Mark("resume", ">", "▶\ufe0e", "#1a7f37", height=0.96)
_OTHER = Mark("other incident", "D", "◆", "#8250df")
MARKS = (_ROLLBACK, _SKIP, _RESUME, _OTHER)


def mark_of(kind: str) -> Mark:
    return {"rollback": _ROLLBACK, "skip": _SKIP, "restore": _RESUME}.get(kind, _OTHER)


@dataclasses.dataclass
class Layer:
    """The data and colours of one run in the charts."""

    overview: Overview
    course: Course
    # By "train" and "eval".
    colors: dict[str, str]
    # When several runs are overlaid, an incident's colour tells which run it belongs to.
    mark_color: str | None


def curve_chart(name: str, layers: Sequence[Layer]) -> tuple[str, bool]:
    """Returns the SVG chart of one measure, and whether its scale is logarithmic."""
    last = max(1, *(_last_step(layer) for layer in layers))
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes()
        layers = [layer for layer in layers if name in layer.course.curves]
        curves = [(layer, *item) for layer in layers for item in layer.course.curves[name].items()]
        for layer, phase, curve in curves:
            steps, values = thinned(curve.steps, curve.values, last)
            has_both = len(layer.course.curves[name]) > 1
            is_faint = has_both and phase == "train" and layer.mark_color is not None
            alpha = 0.45 if is_faint else 1
            if is_long(curve.steps):
                # At full strength, the extremes of a noisy curve are a solid block that shows no trend.
                axes.plot(
                    steps, values, color=layer.colors[phase], alpha=alpha * 0.3, linewidth=0.8, zorder=1.8
                )
                steps, values = means(curve.steps, curve.values)
            axes.plot(
                steps,
                values,
                color=layer.colors[phase],
                alpha=alpha,
                linewidth=1.1 if phase == "train" and has_both else 1.6,
                marker="o",
                markersize=3.2,
                markevery=_dotted(values, every=phase == "eval" and len(values) <= 60),
                gid=phase,
            )
        # The scale ignores abandoned stretches, so a divergence runs off the chart instead of flattening the rest.
        standing = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
        standing = standing[np.isfinite(standing)]
        is_log = bool(len(standing)) and _fix_scale(axes, name, standing.min(), standing.max())
        for _, _, curve in curves:
            if curve.abandoned:
                # A NaN after each stretch parts it from the next.
                parts = [np.c_[thinned(*stretch, last), [np.nan, np.nan]] for stretch in curve.abandoned]
                axes.plot(*np.hstack(parts), color=ABANDONED, linewidth=1.1, zorder=1.9, gid="abandoned")
        for layer in layers:
            _mark_incidents(axes, layer, last)
        axes.set_xlim(0, last * 1.015)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep="") if last >= 1e5 else "{x:,.0f}")
        return _svg(axes), is_log


def sweep_chart(sweeps: Sequence[tuple[Sweep, str]]) -> str:
    """Returns the SVG chart of several sweeps of one metric, each given with its colour."""
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes()
        for sweep, color in sweeps:
            widths, scores = np.array(sweep.points).reshape(-1, 2).T
            axes.plot(widths, _drawable(scores), color=color, marker="o", markersize=3.2, gid="sweep")
            if sweep.best:
                axes.plot(*_drawable(sweep.best), color=color, marker="o", markersize=9, fillstyle="none")
        return _svg(axes)


def is_long(steps: Sequence[float]) -> bool:
    return len(steps) > 2 * _COLUMNS


def means(steps: Any, values: Any) -> np.ndarray:
    """Returns a row of steps and a row of values: the means of the finite points in each stretch of a long curve."""
    points = np.array([steps, _drawable(values)])
    parts = (part[:, np.isfinite(part[1])] for part in np.array_split(points, _MEANS, axis=1))
    return np.array([part.mean(axis=1) if part.size else [np.nan, np.nan] for part in parts]).T


def thinned(steps: Any, values: Any, last: float) -> np.ndarray:
    """Returns a row of steps and a row of values.

    A long curve keeps only the lowest and the highest point in each column of the chart, so that spikes stay.
    """
    points = np.array([steps, _drawable(values)])
    if not is_long(steps):
        return points
    edges = np.flatnonzero(np.diff(points[0] * _COLUMNS // last)) + 1
    kept = {0, points.shape[1] - 1}
    for start, column in zip([0, *edges], np.split(points[1], edges), strict=True):
        extremes = [0] if np.isnan(column).all() else [np.nanargmin(column), np.nanargmax(column)]
        kept.update(start + np.array(extremes))
    return points[:, sorted(kept)]


def _fix_scale(axes: Axes, name: str, low: float, high: float) -> bool:
    """Sets the vertical scale and its limits, and returns whether the scale is logarithmic."""
    is_log = name.endswith("loss") and 0 < 50 * low < high
    if is_log:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high < 1e3 * low else (1,), numticks=8))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    elif low == high or name in SCHEDULES:
        axes.update_datalim([(0, 0)])
        axes.autoscale_view()
    axes.set_ylim(axes.get_ylim())
    return bool(is_log)


def _drawable(values: Any) -> np.ndarray:
    return np.where(np.isfinite(values), np.clip(values, -_LARGEST, _LARGEST), np.nan)


def _dotted(values: np.ndarray, *, every: bool) -> list[int]:
    """Returns the indices of the points that get a dot, without which an isolated point would be invisible."""
    gaps = np.r_[True, np.isnan(values), True]
    return np.flatnonzero(every | (gaps[:-2] & gaps[2:])).tolist()


def _last_step(layer: Layer) -> int:
    return max([layer.overview.step, *(end for _, end in layer.course.abandoned)])


def _mark_incidents(axes: Axes, layer: Layer, last: int) -> None:
    across = axes.get_xaxis_transform()
    spans = [(start, end - start) for start, end in layer.course.abandoned]
    axes.broken_barh(spans, (0, 1), transform=across, facecolor=SHADE, zorder=0)
    # Marks that would coincide are drawn once.
    found: dict[Mark, dict[int, int]] = {mark: {} for mark in reversed(MARKS)}
    for event in layer.overview.incidents:
        found[mark_of(event["kind"])].setdefault(event["step"] * _COLUMNS // 4 // last, event["step"])
    for mark, columns in found.items():
        if steps := list(columns.values()):
            style: dict[str, Any] = {"color": layer.mark_color or mark.color, "transform": across}
            is_sparse = len(steps) <= 20
            if is_sparse and mark is not _SKIP:
                axes.vlines(steps, 0, 1, linewidth=0.7, linestyle=(0, (3, 3)), alpha=0.7, zorder=1, **style)
            tops = [mark.height] * len(steps)
            style |= {"gid": mark.label.replace(" ", "-"), "markersize": 5 if is_sparse else 2}
            axes.plot(steps, tops, mark.marker, clip_on=False, scaley=False, **style)


def _axes() -> Axes:
    return Figure(figsize=(5.4, 2.5)).add_axes((0.125, 0.1, 0.84, 0.84))


def _svg(axes: Axes) -> str:
    axes.yaxis.set_major_formatter("{x:.6g}")
    text = io.StringIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    axes.figure.savefig(text, format="svg", transparent=True, metadata=metadata)  # type: ignore[union-attr]
    return text.getvalue()[text.getvalue().index("<svg") :]
