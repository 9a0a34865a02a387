"""Checkpoints that actions export, such as the best weights, and what a rollback does to them."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.files.lineage import Lineage
from stationkeep.checkpoints.objects.graph import LiveGraph, Snapshot
from stationkeep.storage import paths

# Picks the exports to show from those that exist, which come oldest first. The last one picked is the main export.
Selection = Callable[[list[Entry]], list[Entry]]
# A separate evaluation job may be exporting to the same place.
_LOCK_SECONDS = 600


class NotExported(Exception):
    """The export could not be written. Earlier ones are intact."""


def finite_snapshot(graph: LiveGraph, snapshot: Snapshot) -> Snapshot:
    """Returns `snapshot`, or raises `NotExported` if the model has diverged.

    An infinity is allowed in a variable that is not trained, such as an attention mask.
    """
    for value in graph.non_finite(snapshot):
        assert value.variable is not None
        if value.variable.trainable or tf.reduce_any(tf.math.is_nan(snapshot[value.keys[0]])):
            raise NotExported(f"Nothing was exported, because {value} is not finite.")
    return snapshot


class Exports:
    """One directory of exports. A superseded export is hidden for as long as a rollback could revive it."""

    def __init__(self, path: paths.PathLike, select: Selection, name: str = "ckpt") -> None:
        self._path = path
        self._select = select
        with self._failing_as_not_exported():
            self.directory = CheckpointDirectory(path, name)

    def current(self, lineage: Lineage) -> list[Entry]:
        """Returns the exports that no rollback has abandoned, including hidden ones."""
        with self._failing_as_not_exported():
            self.directory.refresh()
        return lineage.surviving(self.directory.entries)

    def add(self, snapshot: Snapshot, step: int, lineage: Lineage, **info: Any) -> str | None:
        """Writes an export and returns its prefix, or returns None if an existing export keeps it from being shown."""
        info["rollbacks"] = len(lineage.rollbacks)
        with self._writing():
            name = self.directory.free_name(f"{self.directory.name}-{step}")
            entry = Entry(name, step, time.time(), info=info)
            others = [old for old in lineage.surviving(self.directory.entries) if old.name != entry.name]
            entries = self._arranged([*others, entry], lineage)
            if any(kept.name == entry.name for kept in entries):
                self.directory.stage({entry.name: snapshot})
                self.directory.commit(entries, publishing=entry.name)
        return self.directory.prefix(entry) if entry in entries else None

    def tidy(self, lineage: Lineage) -> list[str]:
        """Deletes abandoned exports, and shows again the exports that they had superseded.

        Damaged exports are deleted too, so that they cannot outrank later ones. Returns their faults.
        """
        faults: list[str] = []
        if not self._exists():
            return faults
        with self._writing():
            entries = lineage.surviving(self.directory.entries)
            while (shown := self._select(entries)) and (fault := self._fault_of(shown[-1])):
                faults.append(fault)
                entries.remove(shown[-1])
            entries = self._arranged(entries, lineage)
            if entries != self.directory.entries:
                self.directory.commit(entries)
        return faults

    def _exists(self) -> bool:
        with self._failing_as_not_exported():
            return self.directory.storage.exists(self.directory.path)

    def _fault_of(self, entry: Entry) -> str | None:
        prefix = self.directory.prefix(entry)
        try:
            bundles.Bundle(prefix, self.directory.storage).verify()
        except bundles.Damaged as error:
            return f"{prefix}: {error}"
        return None

    def _arranged(self, entries: list[Entry], lineage: Lineage) -> list[Entry]:
        rotating = [entry for entry in entries if not (entry.preserved or entry.foreign)]
        shown = self._select(rotating)
        needed = {
            entry.name
            for step in lineage.horizons
            for entry in self._select([entry for entry in rotating if entry.step <= step])
        } - {entry.name for entry in shown}
        return [
            *(entry for entry in entries if entry.preserved or entry.foreign),
            *(dataclasses.replace(entry, hidden=True) for entry in rotating if entry.name in needed),
            *(dataclasses.replace(entry, hidden=False) for entry in shown),
        ]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._failing_as_not_exported(), self.directory.lock(_LOCK_SECONDS):
            try:
                yield
            except (OSError, tf.errors.OpError, bundles.Damaged) as error:
                self.directory.unstage(error)
                raise

    @contextlib.contextmanager
    def _failing_as_not_exported(self) -> Iterator[None]:
        try:
            yield
        except (OSError, tf.errors.OpError, bundles.Damaged) as error:
            raise NotExported(f"Could not write to {self._path}: {error}") from error
