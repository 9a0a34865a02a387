"""Stores the weights that a callback has put into the model at the end of a `fit`, beside its last checkpoint."""

import json
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import keras_of
from stationkeep.checkpoints.extras import RESTORED, RESTORED_EVALUATION
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.objects.graph import LiveGraph
from stationkeep.checkpoints.protocols import Saver


def evaluation_restored(callbacks: list[Any], model: Any, history: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the step and the metrics of the weights that an `EarlyStopping` has put into the model, or else {}."""
    for stopping in (each for each in callbacks if keras_of(each, "EarlyStopping") and each.best_weights):
        monitored = stopping.monitor.replace("val_", "validation_", 1)
        row = next((row for row in history if row.get(monitored) == float(stopping.best)), None)
        if row and all(map(np.array_equal, model.get_weights(), stopping.best_weights)):
            scores = {name: value for name, value in row.items() if name.startswith("validation_")}
            metrics = {
                name if name == "validation_loss" else name.removeprefix("validation_"): value
                for name, value in scores.items()
            }
            return {"step": row["step"], "metrics": metrics}
    return {}


def keep_restored(
    saver: Saver, directory: CheckpointDirectory, model: Any, evaluation: dict[str, Any], *, is_chief: bool
) -> None:
    """Has the chief write the model's weights. Every worker calls it, since a read may be a collective."""
    snapshot = LiveGraph(tf.train.Checkpoint(model=model)).snapshot()
    snapshot[RESTORED_EVALUATION] = tf.constant(json.dumps(evaluation))
    with saver.writing():
        if is_chief and directory.listed and not directory.was_overtaken:
            name = directory.listed[-1].name
            directory.stage({f"{RESTORED}.{name}": snapshot})
            directory.commit(directory.entries, publishing=name)
