"""Cancels the restore of variables that do not exist yet. TensorFlow keeps their values in a private queue."""

from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import keras_of


def cancel_deferred_restore(item: Any, base: str) -> bool:
    """Drops the values that wait for a Keras 3 object to be built, and returns whether there were any.

    `base` is "Layer" or "BaseOptimizer". An object of any other class is left alone.
    """
    if keras_of(item, base) != "keras" or keras_of(item, "Metric") or item.built:
        return False
    lists: list[Any] = [
        child for child in tf.train.TrackableView.children(item).values() if isinstance(child, list)
    ]
    queues = [holder._deferred_dependencies for holder in (item, *lists)]
    waiting = any(any(queue.values()) for queue in queues)
    for queue in queues:
        queue.clear()
    return waiting
