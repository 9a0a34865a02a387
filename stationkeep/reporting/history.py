"""Reads a run's metrics from its event log, without the steps that a rollback or a restart undid."""

import bisect
from collections.abc import Sequence
from typing import Any

from stationkeep.reporting import values
from stationkeep.reporting.events import read_events, rewinds_to, with_floats
from stationkeep.reporting.reporter import Event
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage


def abandoned_by(events: Sequence[Event]) -> list[int | None]:
    """Returns, for each event, the index of the rollback or start that abandoned it, or None if none did.

    Events with the same index form one abandoned stretch.
    """
    causes: list[int | None] = [None] * len(events)
    # The rewinds still to come, nearest last. One that goes back less far than a nearer one never matters.
    targets: list[int] = []
    indices: list[int] = []
    for index in reversed(range(len(events))):
        event = events[index]
        if below := bisect.bisect_left(targets, event["step"]):
            causes[index] = indices[below - 1]
        if (target := rewinds_to(event)) is not None:
            keep = bisect.bisect_left(targets, target)
            targets[keep:] = [target]
            indices[keep:] = [index]
    return causes


def columns(event: Event) -> dict[str, Any]:
    """Returns the metrics of a train or eval event under their names in the history, and {} for other events."""
    metrics = event.get("metrics")
    if event["kind"] not in ("train", "eval") or not isinstance(metrics, dict):
        return {}
    prefix = "validation_" if event["kind"] == "eval" else ""
    named = {}
    for name, value in metrics.items():
        if name == "step" or not name.startswith((prefix, "val_")):
            name = values.free_name(prefix + name, metrics)
        named[name] = value if type(value) is float else with_floats(value)
    return named


def read_history(path: paths.PathLike, storage: Storage = DEFAULT_STORAGE) -> list[dict[str, Any]]:
    """Returns one row per step, in order and without abandoned stretches, ready for `pandas.DataFrame`."""
    try:
        events = list(read_events(path, storage))
    except FileNotFoundError:
        return []
    causes = abandoned_by(events)
    rows: dict[int, dict[str, Any]] = {}
    events.reverse()
    for cause in causes:
        event = events.pop()  # Events are freed as the rows grow, since a log may hold millions.
        if cause is None and event["kind"] in ("train", "eval"):
            rows.setdefault(event["step"], {"step": event["step"]}).update(columns(event))
    return [rows[step] for step in sorted(rows)]
