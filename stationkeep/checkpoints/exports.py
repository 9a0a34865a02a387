"""Checkpoints that actions export, such as the best weights, and what a rollback does to them."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from stationkeep.checkpoints import bundles, files
from stationkeep.checkpoints.directory import CheckpointDirectory
from stationkeep.checkpoints.graph import LiveGraph
from stationkeep.checkpoints.ledger import Entry

# From the exports that exist, oldest first, to those that are shown. The last one shown is "the" export.
Selection = Callable[[list[Entry]], list[Entry]]
# A separate evaluation job may be exporting to the same place.
_LOCK_SECONDS = 600


class NotExported(Exception):
    """The export could not be written. Earlier ones are intact."""


@dataclasses.dataclass(frozen=True)
class Lineage:
    """What decides an export's fate: the steps that a run has rolled back to, and those it still could."""

    rollbacks: Sequence[int] = ()
    # The steps of its checkpoints, and its current one, which the next checkpoint may be of.
    horizons: Sequence[int] = ()

    def surviving(self, entries: list[Entry]) -> list[Entry]:
        """Leaves out each export that a later rollback went back beyond."""
        return [
            entry
            for entry in entries
            if all(entry.step <= target for target in self.rollbacks[entry.info.get("rollbacks", 0) :])
        ]


class Exports:
    """One directory of exports. A superseded one is shelved for as long as a rollback could revive it."""

    def __init__(self, path: files.PathLike, select: Selection, name: str = "ckpt") -> None:
        self.directory = CheckpointDirectory(path, name)
        self._select = select

    def current(self, lineage: Lineage) -> list[Entry]:
        """All that no rollback has abandoned, shelved ones too, oldest first."""
        self.directory.refresh()
        return lineage.surviving(self.directory.entries)

    def add(self, checkpoint: tf.train.Checkpoint, step: int, lineage: Lineage, **info: Any) -> str:
        """Writes `checkpoint` and returns its prefix."""
        graph = LiveGraph(checkpoint)
        snapshot = graph.snapshot()
        for value in graph.non_finite(snapshot):
            assert value.variable is not None
            if value.variable.trainable or tf.reduce_any(tf.math.is_nan(snapshot[value.keys[0]])):
                raise NotExported(f"Nothing was exported to {self.directory.path}: {value} is not finite.")
        info["rollbacks"] = len(lineage.rollbacks)
        entry = Entry(f"{self.directory.name}-{step}", step, time.time(), info=info)
        with self._writing():
            self.directory.stage(entry.name, snapshot)
            others = [old for old in lineage.surviving(self.directory.entries) if old.name != entry.name]
            self.directory.commit(self._arranged([*others, entry], lineage), publishing=entry.name)
        return self.directory.prefix(entry)

    def tidy(self, lineage: Lineage) -> None:
        """Deletes abandoned exports, and shows again those that they had superseded."""
        if files.exists(self.directory.path):
            with self._writing():
                entries = self._arranged(lineage.surviving(self.directory.entries), lineage)
                if entries != self.directory.entries:
                    self.directory.commit(entries)

    def _arranged(self, entries: list[Entry], lineage: Lineage) -> list[Entry]:
        entries = sorted((entry for entry in entries if not entry.damaged), key=lambda entry: entry.step)
        shown = {entry.name for entry in self._select(entries)}
        needed = {
            e.name for step in lineage.horizons for e in self._select([e for e in entries if e.step <= step])
        }
        return [
            dataclasses.replace(entry, shelved=entry.name not in shown)
            for entry in entries
            if entry.name in shown | needed or entry.preserved
        ]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self.directory.lock(_LOCK_SECONDS):
                try:
                    yield
                finally:
                    self.directory.unstage()
        except (OSError, tf.errors.OpError, bundles.Damaged) as error:
            raise NotExported(f"Could not write to {self.directory.path}: {error}") from error


def best_last(entries: list[Entry]) -> list[Entry]:
    """Scored exports from the worst to the best. Of equals, the earliest is the best."""
    scored = [entry for entry in entries if "value" in entry.info]
    return sorted(scored, key=lambda e: (e.info["value"] * (1 if e.info["mode"] == "max" else -1), -e.step))
