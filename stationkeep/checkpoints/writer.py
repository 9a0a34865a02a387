"""Writes checkpoints in a background thread, and deletes the old ones."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import time
from typing import Any

import tensorflow as tf

from stationkeep.checkpoints.extras import BUFFERS, Extras
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.directory import CheckpointDirectory, is_replaced_by
from stationkeep.checkpoints.files.ledger import START, Entry
from stationkeep.checkpoints.objects.graph import Snapshot
from stationkeep.storage.errors import Unreachable, is_disk_full
from stationkeep.storage.uploads import Upload

_FAILURES = (OSError, tf.errors.OpError, bundles.Damaged)


@dataclasses.dataclass(frozen=True)
class Written:
    """How a write ended."""

    entry: Entry
    prefix: str
    error: Exception | None
    seconds: float = 0.0
    # The older checkpoints that were deleted to make room for it.
    removed: list[str] = dataclasses.field(default_factory=list)


class BackgroundWriter:
    """Writes one checkpoint at a time. While a bucket is down, the newest waits for it, and training does not.

    Attributes:
        kept_step: The newest checkpoint up to this step is not deleted, because later ones are in doubt.
    """

    def __init__(
        self, directory: CheckpointDirectory, max_to_keep: int | None, keep_every_n_hours: float | None = None
    ) -> None:
        self.directory = directory
        self.kept_step: int | None = None
        self._max_to_keep = max_to_keep
        self._keep_every_n_hours = keep_every_n_hours
        self._in_flight: concurrent.futures.Future[Written] | None = None
        self._uploading: list[tuple[Entry, Upload]] = []
        self._finished: list[Written] = []
        self._last_step: int | None = None

    @property
    def step_in_flight(self) -> int | None:
        """Returns the step of the newest checkpoint that is being written."""
        return self._last_step if self._in_flight or self._uploading else None

    def write(self, name: str, step: int, snapshot: Snapshot, extras: Extras, frozen: set[str]) -> None:
        """Starts a write, whose outcome `finished` tells. Unchanged tensors with `frozen` keys are shared."""
        self.make_way()
        entry = Entry(name, step, time.time(), has_extras=True, hidden=name == START)
        self._last_step = step
        if uploads := self.directory.uploads:
            for _, earlier in self._uploading:
                late = f"The storage at {self.directory.path} could not be reached before the next save"
                uploads.drop(earlier, Unreachable(late))
            work = functools.partial(self._upload, entry, snapshot, extras, frozen)
            self._uploading.append((entry, uploads.submit(work)))
            return
        # The interpreter waits for this thread at exit, so a script's last checkpoint is not cut off.
        writer = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="stationkeep-checkpoint")
        self._in_flight = writer.submit(self._publish, entry, snapshot, extras, frozen)
        writer.shutdown(wait=False)

    def _upload(self, entry: Entry, snapshot: Snapshot, extras: Extras, frozen: set[str]) -> None:
        if error := self._try_to_publish(entry, dict(snapshot), extras, frozen):
            raise error
        snapshot.clear()

    def _publish(self, entry: Entry, snapshot: Snapshot, extras: Extras, frozen: set[str]) -> Written:
        directory = self.directory
        removed: list[str] = []
        try:
            while (error := self._try_to_publish(entry, dict(snapshot), extras, frozen)) is not None:
                if not (is_disk_full(error) and (name := self._make_room())):
                    return Written(entry, directory.prefix(entry), error, removed=removed)
                removed.append(name)
        finally:
            snapshot.clear()
        return Written(entry, directory.prefix(entry), None, time.time() - entry.time, removed)

    def _try_to_publish(
        self, entry: Entry, snapshot: Snapshot, extras: Extras, frozen: set[str]
    ) -> Exception | None:
        """Writes and commits a checkpoint, emptying `snapshot`. Returns the error, if there is one."""
        directory = self.directory
        try:
            directory.finish_commit()
            if any(kept is entry for kept in directory.entries):  # An earlier try got as far as the commit.
                return None
            entry.name = directory.free_name(entry.name)
            fingerprint = directory.stage_sharing(
                entry.name, snapshot, frozen, is_alone=self._max_to_keep == 1
            )
            directory.stage(extras.files(entry.name, fingerprint), private=f"{BUFFERS}.{entry.name}")
            entries, last_preserved = self._retained_with(entry)
            directory.commit(entries, publishing=entry.name, last_preserved=last_preserved)
        except _FAILURES as error:
            directory.unstage(error)
            return error.with_traceback(None)
        return None

    def _make_room(self) -> str | None:
        """Deletes the oldest checkpoint of ours that can be spared, and returns its name. One that verifies stays."""
        directory = self.directory
        with contextlib.suppress(*_FAILURES):
            kept = next(filter(self._verifies, reversed(directory.listed)), None)
            needed = {kept and kept.name, self._kept_among(directory.entries)}
            spare = [e for e in directory.entries if not (e.name in needed or e.foreign or e.preserved)]
            if kept and spare and not directory.ledger.publishing:
                directory.commit([entry for entry in directory.entries if entry is not spare[0]])
                return spare[0].name
        return None

    def _kept_among(self, entries: list[Entry]) -> str | None:
        step = self.kept_step
        return next(
            (e.name for e in reversed(entries) if step is not None and e.step <= step and not e.damaged), None
        )

    def _verifies(self, entry: Entry) -> bool:
        try:
            (bundle := bundles.Bundle(self.directory.prefix(entry), self.directory.storage)).verify()
            Extras.read(self.directory, entry, bundle.fingerprint, with_input=True)
        except bundles.Damaged:
            return False
        return True

    def _retained_with(self, new: Entry) -> tuple[list[Entry], float]:
        entries = [
            dataclasses.replace(entry)
            for entry in self.directory.entries
            if not is_replaced_by(entry, new) and not (entry.damaged and entry.step <= new.step)
        ] + [new]
        counted = [entry for entry in entries if not (entry.hidden or entry.preserved or entry.damaged)]
        expired = counted[: -self._max_to_keep] if self._max_to_keep else []
        last_preserved = self.directory.ledger.last_preserved or new.time - 1
        for entry in expired:
            if self._keep_every_n_hours and entry.time - last_preserved >= 3600 * self._keep_every_n_hours:
                entry.preserved, last_preserved = True, entry.time
        gone = {entry.name for entry in expired if not entry.preserved} | ({START} if expired else set())
        gone -= {self._kept_among(entries)}
        return [entry for entry in entries if entry.name not in gone], last_preserved

    def wait(self) -> None:
        """Waits for the writes in flight, if there are any."""
        if (uploads := self.directory.uploads) and (reason := uploads.wait()):
            uploads.give_up([upload for _, upload in self._uploading], reason)
        self.make_way()

    def make_way(self) -> None:
        """Waits for the write in flight as the next save has to, which is not while a bucket is down."""
        if self._in_flight is not None:
            in_flight, self._in_flight = self._in_flight, None
            self._finished.append(in_flight.result())
        if self._uploading and self.directory.uploads:
            self.directory.uploads.wait_unless_held_up(self._uploading[-1][1])
        self._collect_uploads()

    def _collect_uploads(self) -> None:
        for entry, upload in [each for each in self._uploading if each[1].has_ended]:
            self._uploading.remove((entry, upload))
            error = upload.error
            if not (error is None or isinstance(error, _FAILURES)):
                raise error
            self._finished.append(Written(entry, self.directory.prefix(entry), error, upload.seconds))

    def finished(self) -> list[Written]:
        """Returns the writes that have ended since the last call, without waiting."""
        if self._in_flight is not None and self._in_flight.done():
            self.wait()
        self._collect_uploads()
        finished, self._finished = self._finished, []
        return finished

    def abandon_after(self, step: int, carried: dict[str, Any]) -> None:
        """Commits a rollback: later checkpoints are gone from here on, whatever happens next."""
        self.wait()
        self.directory.commit(
            [entry for entry in self.directory.entries if entry.step <= step],
            rollbacks=[*self.directory.ledger.rollbacks, step],
            carried=carried,
        )
