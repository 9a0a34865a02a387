"""Writes TensorBoard scalars whose curves never double back after a rollback or a restart.

The records are written directly: `tf.summary` runs an op for each number, cannot mark a restart, and names
its files so that two made within a second may be read in the wrong order.
"""

import contextlib
import os
import re
import time
from typing import Any

import tensorflow as tf
from tensorboard.compat.proto import event_pb2

from stationkeep.reporting import values
from stationkeep.reporting.diagnoses import layer_scalars
from stationkeep.reporting.events import rewinds_to
from stationkeep.reporting.reporter import Event, Sink, flush_seconds_for
from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage

_FILE_STAMP = re.compile(r"events\.out\.tfevents\.(\d+)")


class Summaries(Sink):
    """Writes train metrics under `train/`, and eval metrics under `validation/`."""

    def __init__(self, model_dir: paths.PathLike, storage: Storage = DEFAULT_STORAGE) -> None:
        self._storage = storage = storage.without_retries()  # Training must not wait for summaries.
        directory = paths.normalize(model_dir)
        self.flush_seconds = flush_seconds_for(directory, local=2.0)
        self._folders = {
            "train": _Folder(os.path.join(directory, "train"), storage),
            "eval": _Folder(os.path.join(directory, "validation"), storage),
        }

    def write(self, event: Event) -> None:
        if event["kind"] in self._folders:
            self._folders[event["kind"]].waiting.append(event)
        elif event["kind"] == "layer_stats":
            self._folders["train"].waiting.append({**event, "metrics": layer_scalars(event)})
        elif rewinds_to(event) is not None:
            for folder in self._folders.values():
                # A run that never evaluates gets no empty `validation/`.
                if folder.waiting or self._storage.exists(folder.directory):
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
        self._storage = storage
        self.waiting: list[Event] = []
        self._writer: Any = None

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
        path = self._next_path()
        try:
            self._writer = tf.io.TFRecordWriter(path)
            version = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
            # The restart is written twice, since one of TensorBoard's readers ignores the first in a folder.
            for record in (version, _restart(first_step), _restart(first_step)):
                self._writer.write(record.SerializeToString())
            self._writer.flush()
        except tf.errors.OpError:
            # Otherwise a full disk would collect an empty file at each attempt.
            self._storage.remove(path)
            raise

    def _next_path(self) -> str:
        """Returns a new file's path that sorts last whatever the clock says, since readers order files by name."""
        taken = [
            int(match[1])
            for name in self._storage.names_in(self.directory)
            if (match := _FILE_STAMP.match(name))
        ]
        stamp = max(int(time.time()), max(taken, default=0) + 1)
        return os.path.join(self.directory, f"events.out.tfevents.{stamp:010d}.stationkeep")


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
