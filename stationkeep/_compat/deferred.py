"""The values that a restore leaves waiting for variables yet to be created."""

from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import keras_of


def cancel_deferred_restore(item: Any, base: str) -> bool:
    """Drops what waits for a Keras 3 "Layer" or "BaseOptimizer" to be built. Returns whether anything did."""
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
