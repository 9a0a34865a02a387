"""Checkpoints that actions export, such as the best weights, and what a rollback does to them."""

import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.directory import CheckpointDirectory, first_free, is_replaced_by
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.files.lineage import Lineage
from stationkeep.checkpoints.objects.graph import LiveGraph, Snapshot
from stationkeep.storage import errors, paths
from stationkeep.storage.scratch import Scratch
from stationkeep.storage.storage import DEFAULT_STORAGE
from stationkeep.storage.uploads import Upload, uploads_around

# Picks the exports to show from those that exist, which come oldest first. The last one picked is the main export.
Selection = Callable[[list[Entry]], list[Entry]]
# A separate evaluation job may be exporting to the same place.
_LOCK_SECONDS = 600
_FAILURES = (OSError, tf.errors.OpError, bundles.Damaged)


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


@dataclasses.dataclass
class _Backlog:
    """The exports that a folder in a bucket will hold, and the uploads that it takes to get there, by name."""

    entries: list[Entry]
    uploads: dict[str, Upload] = dataclasses.field(default_factory=dict)


class Exports:
    """One directory of exports. A superseded export is hidden for as long as a rollback could revive it.

    Inside a run that is training in a bucket, an export is written locally, and joins the run's uploads.
    """

    def __init__(self, path: paths.PathLike, select: Selection, name: str = "ckpt") -> None:
        self._path, self._select, self._name = paths.normalize(path), select, name
        self._uploads = uploads_around(self._path)
        self._directory: CheckpointDirectory | None = None

    @property
    def directory(self) -> CheckpointDirectory:
        self._directory = self._directory or CheckpointDirectory(self._path, self._name)
        return self._directory

    def _backlog(self) -> _Backlog | None:
        if self._uploads is None:
            return None
        backlog = self._uploads.known.get(self._path)
        if backlog is None:
            backlog = self._uploads.known[self._path] = _Backlog(self._stored())
        return backlog

    def _stored(self) -> list[Entry]:
        self._directory = None
        return self.directory.entries

    def current(self, lineage: Lineage) -> list[Entry]:
        """Returns the exports that no rollback has abandoned, including hidden ones."""
        with self._failing_as_not_exported():
            backlog = self._backlog()
            return lineage.surviving(backlog.entries if backlog else self._stored())

    def add(self, snapshot: Snapshot, step: int, lineage: Lineage, **info: Any) -> str | None:
        """Writes an export and returns its prefix, or returns None if an existing export keeps it from being shown."""
        info["rollbacks"] = len(lineage.rollbacks)
        entry = Entry(f"{self._name}-{step}", step, time.time(), info=info)
        with self._failing_as_not_exported():
            if backlog := self._backlog():
                return self._queue(backlog, entry, snapshot, lineage)
            return self._publish(entry, lineage, lambda name: self.directory.stage({name: snapshot}))

    def _publish(self, entry: Entry, lineage: Lineage, stage: Callable[[str], object]) -> str | None:
        with self._writing():
            for stored in self.directory.entries:
                # An earlier try got as far as the commit.
                if (stored.step, stored.time) == (entry.step, entry.time):
                    return self.directory.prefix(stored)
            entry = dataclasses.replace(entry, name=self.directory.free_name(entry.name))
            entries = self._with(entry, self.directory.entries, lineage)
            if any(kept.name == entry.name for kept in entries):
                stage(entry.name)
                self.directory.commit(entries, publishing=entry.name)
        return self.directory.prefix(entry) if entry in entries else None

    def _with(self, new: Entry, entries: list[Entry], lineage: Lineage) -> list[Entry]:
        others = [old for old in lineage.surviving(entries) if not is_replaced_by(old, new)]
        return self._arranged([*others, new], lineage)

    def _queue(self, backlog: _Backlog, entry: Entry, snapshot: Snapshot, lineage: Lineage) -> str | None:
        assert self._uploads is not None
        expected = dataclasses.replace(entry, name=first_free(entry.name, {e.name for e in backlog.entries}))
        entries = self._with(expected, backlog.entries, lineage)
        names = {kept.name for kept in entries}
        if expected.name not in names:
            return None
        scratch = Scratch()
        bundles.write_verified(os.path.join(scratch.path, self._name), snapshot, DEFAULT_STORAGE)
        # Exports that nothing can bring back would only fill the disk during an outage.
        for name in backlog.uploads.keys() - names:
            self._uploads.drop(backlog.uploads.pop(name), NotExported("A later export has superseded it."))
        lineage = Lineage(list(lineage.rollbacks), list(lineage.horizons))
        uploader = Exports(self._path, self._select, self._name)
        work = functools.partial(uploader._upload, entry, scratch, lineage)
        backlog.entries, backlog.uploads[expected.name] = entries, self._uploads.submit(work)
        return os.path.join(self._path, expected.name) if expected in entries else None

    def _upload(self, entry: Entry, scratch: Scratch, lineage: Lineage) -> None:
        """Publishes an export from the thread of the uploads, which tries again after an outage."""
        prefix = os.path.join(scratch.path, self._name)
        try:
            self._publish(entry, lineage, lambda name: self.directory.stage_copy(name, prefix))
        except Exception as error:
            if not isinstance(error, errors.Unreachable):
                assert self._uploads is not None
                self._uploads.known.pop(self._path, None)  # Its score must not outrank later exports.
                warnings.warn(
                    f"The export of step {entry.step} could not be written to {self._path}: {error}",
                    stacklevel=1,
                )
            raise

    def tidy(self, lineage: Lineage) -> list[str]:
        """Deletes abandoned exports, and shows again the exports that they had superseded.

        Damaged exports are deleted too, so that they cannot outrank later ones. Returns their faults.
        """
        with self._failing_as_not_exported():
            if self._uploads:
                if error := self._uploads.wait():
                    raise error
                self._uploads.known.pop(self._path, None)
            faults = self._tidy(lineage) if self.directory.storage.exists(self._path) else []
            self._backlog()
        return faults

    def _tidy(self, lineage: Lineage) -> list[str]:
        faults = []
        with self._writing():
            entries = lineage.surviving(self.directory.entries)
            while (shown := self._select(entries)) and (fault := self._fault_of(shown[-1])):
                faults.append(fault)
                entries.remove(shown[-1])
            entries = self._arranged(entries, lineage)
            if entries != self.directory.entries:
                self.directory.commit(entries)
        return faults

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
        with self.directory.lock(_LOCK_SECONDS, queues_uploads=False):
            try:
                yield
            except _FAILURES as error:
                self.directory.unstage(error)
                raise

    @contextlib.contextmanager
    def _failing_as_not_exported(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise NotExported(f"Could not write to {self._path}: {error}") from error
