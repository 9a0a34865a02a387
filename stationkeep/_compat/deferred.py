"""The values that a restore leaves waiting for variables yet to be created."""

from typing import Any

from stationkeep._compat.layers import keras_of


def cancel_deferred_restore(item: Any) -> bool:
    """Drops what waits for a Keras 3 layer to be built, and returns whether anything did."""
    if keras_of(item, "Layer") != "keras" or keras_of(item, "Metric") or item.built:
        return False
    waiting = any(item._deferred_dependencies.values())
    item._deferred_dependencies.clear()
    return waiting
