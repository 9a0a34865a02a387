"""Where a controller's events go: to its log file, its summaries, and Python's `logging`."""

import logging
import os
from typing import Any

from stationkeep.reporting import events, wording
from stationkeep.reporting.diagnoses import layer_scalars
from stationkeep.reporting.reading.time_spent import TimeReport
from stationkeep.reporting.reporter import Event, Sink
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE

_LOGGER = logging.getLogger("stationkeep")


def sinks_for(controller: Any, directory: str | None) -> list[Sink]:
    sinks = [_Logged(), _LayerSummaries(controller)]
    if directory is None:
        return sinks
    # Not beside the checkpoints, where programs look for TensorBoard's files as `events.*`.
    path = os.path.join(directory, paths.PRIVATE, events.FILE_NAME)
    if _LOGGER.isEnabledFor(logging.INFO):
        sinks.append(TimeReport(path, DEFAULT_STORAGE, _LOGGER.info))
    return [events.EventLog(path, DEFAULT_STORAGE), *sinks]


class _Logged(Sink):
    def write(self, event: Event) -> None:
        kind = event["kind"]
        text = (
            f"{kind}: {wording.metrics(event['metrics'])}"
            if kind in ("train", "eval")
            else wording.describe(event)
        )
        if text and kind == "diagnosis":
            _LOGGER.warning("%s", text)
        elif text:
            _LOGGER.info("step %d, %s", event["step"], text)


class _LayerSummaries(Sink):
    def __init__(self, controller: Any) -> None:
        self._controller = controller

    def write(self, event: Event) -> None:
        if event["kind"] == "layer_stats":
            self._controller.summary_manager.write_summaries(layer_scalars(event))
