"""TensorFlow's `checkpoint` file, by which its own tools find a directory's checkpoints."""

import os
from typing import NamedTuple

import tensorflow as tf
from google.protobuf import text_format

from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.storage import paths
from stationkeep.storage.storage import Storage

NAME = "checkpoint"


class Listing(NamedTuple):
    names: list[str]  # The latest checkpoint comes last.
    times: dict[str, float]
    last_preserved: float


def read(directory: str, storage: Storage) -> Listing:
    """Returns what the `checkpoint` file lists, which is nothing if the file is missing or garbled.

    An outage raises an error here, whereas `tf.train.get_checkpoint_state` would report no checkpoints.
    """
    state = tf.compat.v1.train.generate_checkpoint_state_proto(os.sep, "")
    state.Clear()
    try:
        text_format.Merge(storage.read_if_present(os.path.join(directory, NAME)) or b"", state)
    except (text_format.ParseError, UnicodeDecodeError, IsADirectoryError):
        state.Clear()
    names = [os.path.basename(path) for path in state.all_model_checkpoint_paths]
    times = dict(zip(names, state.all_model_checkpoint_timestamps, strict=False))
    latest = os.path.basename(state.model_checkpoint_path)
    names = [*(name for name in dict.fromkeys(names) if name != latest), latest] if latest else []
    return Listing(names, times, state.last_preserved_timestamp)


def write(directory: str, listed: list[Entry], last_preserved: float, storage: Storage) -> None:
    """Writes the `checkpoint` file, unless it already has the right content."""
    state = tf.compat.v1.train.generate_checkpoint_state_proto(
        os.sep,  # An absolute directory leaves the names relative, so that the run can be moved.
        listed[-1].name,
        [entry.name for entry in listed],
        [entry.time for entry in listed],
        min(last_preserved or listed[0].time, listed[0].time - 1),
    )
    path, content = os.path.join(directory, NAME), str(state).encode()
    if storage.read_if_present(path) != content:
        storage.write(path, content, draft=paths.draft_of(os.path.join(directory, paths.PRIVATE, NAME)))
