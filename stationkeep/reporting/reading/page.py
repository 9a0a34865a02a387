"""Renders the HTML report as one file, with no scripts and nothing to fetch."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jinja2

from stationkeep.reporting import values, wording
from stationkeep.reporting.events import strict_json
from stationkeep.reporting.reading import charts
from stationkeep.reporting.reading.curves import Sweep, read_course, read_sweep
from stationkeep.reporting.reading.heat_maps import heat_maps
from stationkeep.reporting.reading.overview import Overview, numbers_of
from stationkeep.reporting.reading.run_directory import RunDirectory, differing_settings, time_of
from stationkeep.reporting.reporter import Event

_COLORS = ("#0b6bcb", "#e16f24", "#12917a", "#b0409c", "#7a5c1e", "#3aa7d9", "#24292f", "#8a9a00")


@dataclasses.dataclass
class _Run:
    name: str
    layer: charts.Layer
    sweep: Sweep | None
    # What could not be read.
    faults: list[str]


def render(directories: Sequence[RunDirectory]) -> str:
    unique = list({directory.path: directory for directory in directories}.values())
    names = _names([directory.path for directory in unique])
    runs = [
        _read(directory, name, color if len(unique) > 1 else None)
        for directory, name, color in zip(unique, names, itertools.cycle(_COLORS))
    ]
    layers = [run.layer for run in runs]
    measures = dict.fromkeys(name for layer in layers for name in layer.course.curves)
    ordered = sorted(
        measures, key=lambda name: (name != "loss", name == "input_wait", name in charts.SCHEDULES)
    )
    marks = {charts.mark_of(event["kind"]) for layer in layers for event in layer.overview.incidents}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("stationkeep", "reporting/reading"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=wording.number,
        duration=wording.duration,
        moment=wording.moment,
        grouped="{:,}".format,
        numbers=numbers_of,
        time=time_of,
        mark=charts.mark_of,
        fields=_fields,
    )
    return environment.get_template("page.html.jinja").render(
        runs=runs,
        settings=differing_settings(unique)[0] if len(unique) > 1 else {},
        curves=[(name, *charts.curve_chart(name, layers)) for name in ordered],
        heat_maps=[(run, each) for run in runs for each in heat_maps(run.layer.overview.layer_stats)],
        sweeps=_sweep_charts(runs),
        marks=[mark for mark in charts.MARKS if mark in marks],
        any_abandoned=any(layer.course.abandoned for layer in layers),
        any_long=any(
            charts.is_long(curve.steps)
            for layer in layers
            for phases in layer.course.curves.values()
            for curve in phases.values()
        ),
        charts=charts,
    )


def _read(directory: RunDirectory, name: str, color: str | None) -> _Run:
    overview = Overview(directory)
    course = read_course(directory)
    colors = {"train": color or _COLORS[0], "eval": color or _COLORS[1]}
    faults = [overview.shortened(f"{path}: {fault}") for path, fault in directory.faults.items()]
    sweep = None
    try:
        sweep = read_sweep(directory)
    except ValueError as error:
        faults.append(str(error))
    return _Run(name, charts.Layer(overview, course, colors, color), sweep, faults)


def _names(paths: list[str]) -> list[str]:
    """Returns the shortest endings of the paths that tell them apart."""
    for depth in itertools.count(1):
        names = [os.sep.join(path.split(os.sep)[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _sweep_charts(runs: list[_Run]) -> list[tuple[str, str, list[_Run]]]:
    drawn = []
    for metric in dict.fromkeys(run.sweep.metric for run in runs if run.sweep):
        swept = [run for run in runs if run.sweep and run.sweep.metric == metric]
        svg = charts.sweep_chart([(run.sweep, run.layer.colors["eval"]) for run in swept if run.sweep])
        drawn.append((metric, svg, swept))
    return drawn


def _as_text(value: Any) -> Any:
    """Escapes the control characters in a plain string. Markup, which is a subclass of `str`, is left alone."""
    return values.printable(value) if type(value) is str else value


def _fields(event: Event) -> str:
    return ", ".join(
        f"{name} {value if isinstance(value, str) else strict_json(value)}"
        for name, value in event.items()
        if name not in ("time", "step", "kind")
    )
