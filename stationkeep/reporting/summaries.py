"""Writes TensorBoard scalars whose curves never double back after a rollback or a restart.

The records are written directly: `tf.summary` runs an op for each number, cannot mark a restart, and names
its files so that two made within a second may be read in the wrong order.
"""

import contextlib
import io
import os
import re
import time
from typing import Any

import tensorflow as tf
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from stationkeep.reporting import values
from stationkeep.reporting.diagnoses import layer_scalars
from stationkeep.reporting.events import rewinds_to
from stationkeep.reporting.reporter import Event, Sink, flush_seconds_for
from stationkeep.storage import paths
from stationkeep.storage.growing import GrowingLog
from stationkeep.storage.scratch import Scratch
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage

_FILE_STAMP = re.compile(r"events\.out\.tfevents\.(\d+)")


class Summaries(Sink):
    """Writes train metrics under `train/`, and eval metrics under `validation/`."""

    def __init__(self, model_dir: paths.PathLike, storage: Storage = DEFAULT_STORAGE) -> None:
        directory = paths.normalize(model_dir)
        kind = _BucketFolder if paths.is_bucket(directory) else _Folder
        self.flush_seconds = flush_seconds_for(directory, local=2.0)
        self._folders = {
            "train": kind(os.path.join(directory, "train"), storage),
            "eval": kind(os.path.join(directory, "validation"), storage),
        }

    def write(self, event: Event) -> None:
        if event["kind"] in self._folders:
            self._folders[event["kind"]].waiting.append(event)
        elif event["kind"] == "layer_stats":
            self._folders["train"].waiting.append({**event, "metrics": layer_scalars(event)})
        elif rewinds_to(event) is not None:
            for folder in self._folders.values():
                if folder.is_used():  # A run that never evaluates gets no empty `validation/`.
                    folder.waiting.append(event)

    def flush(self) -> None:
        for folder in self._folders.values():
            folder.flush()

    def close(self) -> None:
        for folder in self._folders.values():
            folder.close()


class _Folder:
    """The directory of one TensorBoard run. It buffers events, since encoding many at once is cheaper."""

    def __init__(self, directory: str, storage: Storage) -> None:
        self.directory = directory
        self._storage = storage.without_retries()  # Training must not wait for summaries.
        self.waiting: list[Event] = []
        self._writer: Any = None

    def is_used(self) -> bool:
        return bool(self.waiting) or self._storage.exists(self.directory)

    def flush(self) -> None:
        if not self.waiting:
            return
        try:
            if self._writer is None:
                self._open(_record(self.waiting[0]).step)
            for event in self.waiting:
                self._writer.write(_record(event).SerializeToString())
            self._writer.flush()
        except tf.errors.OpError as error:
            # Readers stop at a torn record, so the next attempt goes to a new file.
            with contextlib.suppress(tf.errors.OpError):
                self.close()
            raise OSError(error.message) from error
        self.waiting.clear()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _open(self, first_step: int) -> None:
        self._storage.make_directory(self.directory)
        path = _next_path(self.directory, self._storage)
        try:
            self._writer = tf.io.TFRecordWriter(path)
            for record in _opening(first_step):
                self._writer.write(record.SerializeToString())
            self._writer.flush()
        except tf.errors.OpError:
            # Otherwise a full disk would collect an empty file at each attempt.
            self._storage.remove(path)
            raise


class _BucketFolder(_Folder):
    """Its events are encoded and uploaded in the background, in files of a limited size."""

    def __init__(self, directory: str, storage: Storage) -> None:
        super().__init__(directory, storage)
        self._log = GrowingLog(directory, storage, self._begin_file, lambda event: _framed([_record(event)]))
        self._has_events = self._has_file = False

    def is_used(self) -> bool:
        return self._has_events or super().is_used()

    def flush(self) -> None:
        events, self.waiting = self.waiting, []
        self._has_events |= bool(events)
        self._log.add(events)

    def close(self) -> None:
        self._log.finish()

    def _begin_file(self, first: Event) -> tuple[str, bytes]:
        path = _next_path(self.directory, self._storage)
        opening = _opening(None if self._has_file else _record(first).step)
        self._has_file = True
        return path, _framed(opening)


def file_writer(directory: str) -> tf.summary.SummaryWriter:
    """Returns a writer for `tf.summary`. For a bucket it writes a local file, and each flush uploads what is new."""
    if not paths.is_bucket(directory):
        return tf.summary.create_file_writer(directory)
    scratch = Scratch()
    writer = tf.summary.create_file_writer(scratch.path)
    flush_locally, uploaded = writer.flush, 0
    log: GrowingLog[bytes] = GrowingLog(
        os.path.join(directory, ""),
        DEFAULT_STORAGE,
        lambda _: (_next_path(directory, DEFAULT_STORAGE), _framed(_opening(None))),
        bytes,
    )

    def flush() -> Any:
        nonlocal uploaded
        result = flush_locally()
        if tf.executing_eagerly():
            [name] = os.listdir(scratch.path)
            new = DEFAULT_STORAGE.read(os.path.join(scratch.path, name), uploaded)
            uploaded += len(new)
            log.add([new] if new else [])
        return result

    writer.flush = flush
    return writer


def _next_path(directory: str, storage: Storage) -> str:
    """Returns a new file's path that sorts last whatever the clock says, since readers order files by name."""
    taken = [int(match[1]) for name in storage.names_in(directory) if (match := _FILE_STAMP.match(name))]
    stamp = max(int(time.time()), max(taken, default=0) + 1)
    return os.path.join(directory, f"events.out.tfevents.{stamp:010d}.stationkeep")


def _framed(records: list[Any]) -> bytes:
    writer = RecordWriter(content := io.BytesIO())
    for record in records:
        writer.write(record.SerializeToString())
    return content.getvalue()


def _opening(first_step: int | None) -> list[Any]:
    """Returns a file's first records, which undo the steps from `first_step` on, if that is given."""
    version = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
    # The restart is written twice, since one of TensorBoard's readers ignores the first in a folder.
    return [version] if first_step is None else [version, _restart(first_step), _restart(first_step)]


def _restart(step: int) -> Any:
    """Returns the record that makes readers forget `step` and all later steps."""
    start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
    return event_pb2.Event(wall_time=time.time(), step=step, session_log=start)


def _record(event: Event) -> Any:
    if (target := rewinds_to(event)) is not None:
        return _restart(target + 1)
    record = event_pb2.Event(wall_time=event["time"], step=event["step"])
    numbers = {
        "steps_per_second": event.get("steps_per_second"),
        "input_wait": event.get("input_wait"),
        **dict(values.scalars(event.get("metrics"))),
    }
    add = record.summary.value.add
    for name, value in numbers.items():
        # These are simple values and not tensors, since one of the readers forgets only those at a restart.
        if value is not None:
            try:
                add(tag=values.printable(name), simple_value=value)
            except OverflowError:  # An integer beyond any float has no place on a chart.
                continue
    return record
