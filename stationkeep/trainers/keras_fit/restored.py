"""Stores the weights that a callback has put into the model at the end of a `fit`, beside its last checkpoint."""

from typing import Any

import tensorflow as tf

from stationkeep.checkpoints.extras import RESTORED
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.objects.graph import LiveGraph
from stationkeep.checkpoints.protocols import Saver


def keep_restored(saver: Saver, directory: CheckpointDirectory, model: Any, *, is_chief: bool) -> None:
    """Has the chief write the model's weights. Every worker calls it, since a read may be a collective."""
    snapshot = LiveGraph(tf.train.Checkpoint(model=model)).snapshot()
    with saver.writing():
        if is_chief and directory.listed and not directory.was_overtaken:
            name = directory.listed[-1].name
            directory.stage({f"{RESTORED}.{name}": snapshot})
            directory.commit(directory.entries, publishing=name)
