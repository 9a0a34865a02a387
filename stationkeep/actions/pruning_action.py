"""Supports models wrapped by tensorflow-model-optimization when they train outside `model.fit`."""

import os
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep.reporting.summary_manager import SummaryManager
from stationkeep.storage import paths


class PruningAction:
    """Keeps the pruned weights of a `prune_low_magnitude` model at zero, and charts their share.

    Construct it before training, since that starts the wrappers' step counters. Each call zeroes the
    pruned weights that the last update moved, so that what is saved next is sparse, and writes each mask's
    sparsity and threshold for TensorBoard. On any other model it warns and does nothing: use
    `MagnitudePruning` there.

    Args:
        export_dir: The summaries go to its `metrics` subdirectory.
        model: A built tf_keras model with pruning wrappers anywhere in it.
        optimizer: The optimizer whose `iterations` is the summaries' step.
    """

    changes_training = True

    def __init__(self, export_dir: paths.PathLike, model: Any, optimizer: Any) -> None:
        self._directory = os.path.join(paths.normalize(export_dir), "metrics")
        self._optimizer = optimizer
        self._summaries: SummaryManager | None = None
        # Wrappers are known by their attributes: importing their package switches the process to tf_keras.
        modules = (model, *getattr(model, "submodules", ()))
        self._wrappers = [module for module in modules if hasattr(module, "pruning_vars")]
        if not self._wrappers:
            warnings.warn(
                f"`PruningAction` does nothing, because this {type(model).__name__} has no layer wrapped by "
                "tensorflow-model-optimization. `MagnitudePruning` prunes an ordinary model.",
                stacklevel=2,
            )
        if unbuilt := [wrapper.name for wrapper in self._wrappers if not wrapper.built]:
            raise ValueError(f"Build the model before `PruningAction`. These layers are not built: {unbuilt}")
        for wrapper in self._wrappers:
            # A new wrapper's counter is -1, at which it refuses to train. A restored one keeps its count.
            wrapper.pruning_step.assign(tf.maximum(wrapper.pruning_step, 0))

    def __call__(self, output: dict[str, Any]) -> None:
        measured = {}
        for wrapper in self._wrappers:
            for weight, mask, threshold in wrapper.pruning_vars:
                weight.assign(weight * mask)
                measured[f"{mask.name}/sparsity"] = 1 - np.mean(mask.numpy())
                measured[f"{threshold.name}/threshold"] = threshold.numpy()
        if measured:
            self._write(measured)

    def _write(self, measured: dict[str, Any]) -> None:
        # This is made late because a legacy optimizer creates `iterations` on first use, in the scope of that use.
        self._summaries = self._summaries or SummaryManager(
            self._directory, tf.summary.scalar, self._optimizer.iterations
        )
        with tf.summary.record_if(True):
            self._summaries.write_summaries(measured)
        self._summaries.flush()
