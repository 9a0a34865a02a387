"""Reads a run's state and incidents from its log, its ledgers and its lock."""

import collections
import dataclasses
import math
import os
from typing import Any

from stationkeep.checkpoints.files.ledger import Ledger
from stationkeep.checkpoints.files.lineage import Lineage, best_last
from stationkeep.reporting import values, wording
from stationkeep.reporting.diagnoses import is_diagnosis, sentence
from stationkeep.reporting.events import rewinds_to, with_floats
from stationkeep.reporting.reading.run_directory import RunDirectory, prefix_of, time_of
from stationkeep.reporting.reading.time_spent import TimeSpent
from stationkeep.reporting.reporter import BUILT_IN_KINDS, Event

_INCIDENTS = frozenset({"restore", "damaged", "skip", "rollback", "save_failed", "signal", "warning"})
# Older logs may hold users' own events of these kinds.
_NEWER_INCIDENTS = frozenset({"changed", "stalled", "fork", "set_aside", "left_out", "restart"})
_STATES = {"died": "died without a word", "data_exhausted": "ran out of data"}


@dataclasses.dataclass(frozen=True)
class Best:
    metric: str
    mode: str
    value: float
    step: int
    # None if those weights were not exported.
    path: str | None


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    path: str


class Overview:
    """The state, results and incidents of a run at one moment. The run may still be training."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.step = 0
        self.target: int | None = None
        self.updated: float | None = None
        # The time spent inside `fit`, over all restarts.
        self.seconds = 0.0
        self.time_spent = TimeSpent()
        self.incidents: list[Event] = []
        self.own_events: list[Event] = []
        self.diagnoses: list[Event] = []
        self.layer_stats: list[Event] = []
        # The diagnoses whose skip or rollback has yet to be logged.
        self._unattached: list[Event] = []
        self.last_train: Event | None = None
        self._evaluations: list[Event] = []
        self._exported_to: set[str] = set()
        self._end: Event | None = None
        self._is_open = False

        # The lock is checked before and after, so that a run that begins or ends meanwhile is not reported as dead.
        had_writer = run.has_writer()
        for event in run.events(skim=True):
            self._take(event)
            self.time_spent.take(event)
        self.state = self._state(had_writer, run.has_writer())
        self.reason = self._end.get("reason") if self._end and self.state != "running" else None

        ledger = run.ledger(run.path)
        self.checkpoints = [
            Checkpoint(entry.step, prefix)
            for entry in ledger.entries
            if not (entry.hidden or entry.damaged) and (prefix := prefix_of(run.path, entry))
        ]
        if self.target is None and self.checkpoints:  # The log is lost.
            self.step = max(self.step, self.checkpoints[-1].step)
        self.set_aside = run.set_aside()
        self.exports = run.export_ledgers(self._exported_to)
        self.best = self._best_exports(ledger) or self._lowest_loss()

    def _take(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "eval":
            self._evaluations.append(event)
        elif kind == "train":
            self.last_train = event
        elif is_diagnosis(event):
            # A killed run repeats steps, and so may log the same diagnosis again.
            if sentence(event) not in map(sentence, self.diagnoses):
                self.diagnoses.append(event)
            self._unattached.append(event)
            return
        elif kind == "layer_stats" and "layers" in event:
            self.layer_stats.append(event)
        elif kind in _INCIDENTS or (kind in _NEWER_INCIDENTS and wording.describe(event)):
            own = [each for each in self._unattached if each.get("after") == kind]
            self._unattached = [each for each in self._unattached if each not in own]
            self.incidents.append({**event, "diagnoses": list(map(sentence, own))})
        elif kind == "start":
            if self._is_open:
                self.incidents.append({"time": self.updated, "step": self.step, "kind": "died"})
            target = event.get("target")
            self.target = target if type(target) is int else None
            self._is_open = True
            self._end = None
        elif kind == "end":
            self._is_open = False
            self._end = event
            if event.get("outcome") != "completed":
                self.incidents.append(event)
        elif kind == "export":
            self._exported_to.add(os.path.dirname(str(event.get("path"))))
        elif kind not in BUILT_IN_KINDS:
            self.own_events.append(event)

        if (time := time_of(event)) is not None:
            if kind not in ("start", "fork") and self.updated is not None:
                self.seconds += max(0, time - self.updated)
            self.updated = time
        if (target := rewinds_to(event)) is not None:
            self._rewind(target)
        elif kind not in ("save", "save_failed"):  # These are logged once the write has ended.
            self.step = event["step"]

    def _rewind(self, step: int) -> None:
        self.step = step
        while self._evaluations and self._evaluations[-1]["step"] > step:
            self._evaluations.pop()
        if self.last_train and self.last_train["step"] > step:
            self.last_train = None

    def _state(self, had_writer: bool | None, has_writer: bool | None) -> str:
        if has_writer or (had_writer and self._end is None):
            return "running"
        if self._end is not None:
            return str(self._end.get("outcome"))
        return "died" if self._is_open and has_writer is not None else "unknown"

    def _best_exports(self, ledger: Ledger) -> list[Best]:
        """Returns the export that each `ExportBest` kept, with the one in the default directory first."""
        found = []
        for directory in sorted(self.exports, key=lambda path: path != os.path.join(self.run.path, "best")):
            surviving = Lineage(ledger.rollbacks).surviving(self.exports[directory].entries)
            for entry in reversed(best_last(surviving)):
                if "value" in entry.info and (prefix := prefix_of(directory, entry)):
                    info = entry.info
                    found.append(Best(info["metric"], info["mode"], info["value"], entry.step, prefix))
                    break
        return found

    def _lowest_loss(self) -> list[Best]:
        for name in ("validation_loss", "val_loss", "loss"):
            losses = []
            for event in self._evaluations:
                metrics = event.get("metrics")
                loss = metrics.get(name) if type(metrics) is dict else None
                if isinstance(loss, float | int) and math.isfinite(loss):
                    losses.append((loss, event["step"]))
            if losses:
                return [Best(name, "min", *min(losses), None)]
        return []

    @property
    def last_evaluation(self) -> Event | None:
        return self._evaluations[-1] if self._evaluations else None

    @property
    def state_in_words(self) -> str:
        return _STATES.get(self.state, values.printable(self.state))

    def tally(self) -> list[str]:
        """Returns the counts of the incidents as phrases, such as "2 rollbacks (400 steps undone)"."""
        counts = collections.Counter(event["kind"] for event in self.incidents)
        skipped = undone = 0
        for event in self.incidents:
            if event["kind"] == "skip" and type(event.get("count")) is int:
                skipped += event["count"]
            elif (target := rewinds_to(event)) is not None:
                undone += event["step"] - target
        lost = sum(wording.seconds_lost(event) or 0 for event in self.incidents)
        phrases = [
            (counts["rollback"], "rollback", f" ({wording.counted(undone, 'step')} undone)"),
            (skipped, "step", " skipped"),
            (counts["restart"], "restart", f" ({wording.duration(lost)} lost)"),
            (counts["died"], "sudden death", ""),
            (sum(e["kind"] == "end" and e.get("outcome") == "failed" for e in self.incidents), "failure", ""),
            (counts["stalled"], "stall", ""),
            (counts["changed"], "changed setting", ""),
            (counts["signal"], "signal", ""),
            (counts["restore"], "resume", ""),
            (counts["damaged"], "damaged checkpoint", " passed over"),
            (counts["save_failed"], "failed save", ""),
            (counts["warning"], "warning", ""),
        ]
        return [wording.counted(count, noun) + rest for count, noun, rest in phrases if count]

    def notable(self, limit: int) -> list[Event]:
        """Returns the latest `limit` incidents, in order. Skips, being many and mild, are dropped first."""
        ranked = sorted(
            enumerate(self.incidents),
            key=lambda item: (
                item[1]["kind"] != "skip",
                item[1]["kind"] == "skip" and bool(item[1]["diagnoses"]),
            ),
        )
        return [event for _, event in sorted(ranked[-limit:])]

    def describe(self, event: Event) -> str:
        """Returns an incident as one line of text, with its paths shortened."""
        kind = event["kind"]
        if kind in ("restore", "damaged"):
            event = {**event, "path": os.path.basename(str(event.get("path")))}
        if kind == "died":
            return _STATES[kind]
        if kind == "warning":
            return self.shortened(f"warning: {event.get('message')}")
        return self.shortened(wording.describe(event) or "")

    def shortened(self, text: Any) -> str:
        return values.printable(str(text).replace(os.path.join(self.run.path, ""), ""))


def numbers_of(event: Event | None) -> dict[str, float]:
    """Returns the scalars among an event's metrics, by name."""
    return dict(values.scalars(with_floats(event.get("metrics")))) if event else {}
