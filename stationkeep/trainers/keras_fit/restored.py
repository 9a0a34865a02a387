"""The weights that a callback has put into the model at the end of a `fit`, beside its last checkpoint."""

from typing import Any

import tensorflow as tf

from stationkeep.checkpoints.checkpointer import DirectoryCheckpointer
from stationkeep.checkpoints.extras import RESTORED
from stationkeep.checkpoints.objects.graph import LiveGraph


def keep_restored(checkpointer: DirectoryCheckpointer, model: Any, *, is_chief: bool) -> None:
    """Every worker calls it, since a read may be a collective."""
    snapshot, directory = LiveGraph(tf.train.Checkpoint(model=model)).snapshot(), checkpointer.directory
    with checkpointer.writing():
        if is_chief and directory.listed and not directory.was_overtaken:
            name = directory.listed[-1].name
            directory.stage({f"{RESTORED}.{name}": snapshot})
            directory.commit(directory.entries, publishing=name)
