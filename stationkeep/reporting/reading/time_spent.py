"""Adds up where a run's wall time went, over all its restarts."""

import collections
import math
import statistics
from collections.abc import Callable

from stationkeep.reporting import wording
from stationkeep.reporting.events import read_events, rewinds_to
from stationkeep.reporting.reading.run_directory import time_of
from stationkeep.reporting.reporter import Event, Sink
from stationkeep.storage.storage import Storage

_HEADINGS = ("steps", "redone", "evaluation", "saves", "actions", "other")


class TimeSpent:
    """Adds up the seconds that a run spent on each activity, from its events.

    Each `save` and `end` event holds the totals of its call. The time after a killed call's last save counts as steps.
    """

    def __init__(self) -> None:
        self._earlier = collections.Counter[str]()
        self._call = collections.Counter[str]()
        self._rates: list[float] = []
        self._step = self._undone = 0
        self._counted_at = self._seen_at = 0.0

    def take(self, event: Event) -> None:
        kind = event["kind"]
        now = time_of(event) or self._seen_at
        # A fork begins a new count too, so that the time since its parent's last event is left out.
        if kind in ("start", "fork"):
            self._earlier = self._totals()
            self._call = collections.Counter()
            self._counted_at = now
        elif kind in ("save", "end") and type(seconds := event.get("seconds")) is dict:
            self._call = collections.Counter(
                {k: v for k, v in seconds.items() if _is_amount(v) and k in _HEADINGS}
            )
            self._counted_at = now
        elif kind == "train" and _is_amount(rate := event.get("steps_per_second")) and rate:
            self._rates.append(rate)
        if (target := rewinds_to(event)) is not None:
            self._undone += max(0, (self._step if kind == "start" else event["step"]) - target)
            self._step = target
        elif kind in ("train", "end", "stalled"):
            self._step = event["step"]
        self._seen_at = now

    def _totals(self) -> collections.Counter[str]:
        tail = self._seen_at - self._counted_at if self._counted_at else 0
        return self._earlier + self._call + collections.Counter({"steps": tail})

    def seconds(self) -> dict[str, float]:
        """Returns the seconds spent on each activity.

        `redone` is estimated from the steps that were undone and the median rate, and is not included in `steps`.
        """
        totals = {name: float(self._totals()[name]) for name in _HEADINGS}
        redone = min(totals["steps"], self._undone / statistics.median(self._rates)) if self._rates else 0.0
        return totals | {"steps": totals["steps"] - redone, "redone": redone}

    def shares(self) -> str:
        seconds = self.seconds()
        total = sum(seconds.values()) or 1
        return ", ".join(f"{name} {100 * each / total:.0f}%" for name, each in seconds.items() if each)


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


class TimeReport(Sink):
    """Reports where the time went, at the end of a call that has trained.

    It reads the event log, so it has to come after the sink that writes that log.
    """

    def __init__(self, log: str, storage: Storage, say: Callable[[str], None]) -> None:
        self._log = log
        self._storage = storage
        self._say = say
        self._has_trained = False

    def write(self, event: Event) -> None:
        self._has_trained |= event["kind"] == "train"
        if self._has_trained and event["kind"] == "end":
            spent = TimeSpent()
            for event in read_events(self._log, self._storage.without_retries(), skim=True):
                spent.take(event)
            self._say(f"time {wording.duration(sum(spent.seconds().values()))}: {spent.shares()}")
