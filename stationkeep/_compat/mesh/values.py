"""Moves tensors between the host and a DTensor mesh.

Asking DTensor's public API anything would start it, so a private name tells whether it has started.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.dtensor.python import api

from stationkeep._compat.variables import HOST

dtensor = tf.experimental.dtensor
_COMBINE_ALL_REDUCES = "DTENSOR_ENABLE_COMBINE_ALL_REDUCES_OPTIMIZATION"


def disable_faulty_optimization() -> None:
    """Stops DTensor from combining all-reduces, and warns if DTensor has started already.

    With all-reduces combined, a function can read a variable's value from before its own update.
    """
    if api._dtensor_singleton is not None and os.environ.get(_COMBINE_ALL_REDUCES) != "0":
        warnings.warn(
            "DTensor was used before the first SPMDStrategy was built, so a step may read stale variables "
            f"and train wrongly. Build the strategy first, or start with {_COMBINE_ALL_REDUCES}=0.",
            stacklevel=3,
        )
    os.environ[_COMBINE_ALL_REDUCES] = "0"


def is_on_mesh(value: Any) -> bool:
    """Returns whether `value` is an eager DTensor. Unlike `dtensor.is_dtensor`, this does not start DTensor."""
    return isinstance(value, tf.__internal__.EagerTensor) and "/device:CUSTOM:" in value.device


def running_on_host() -> bool:
    """Returns whether operations run eagerly on an ordinary device."""
    return tf.executing_eagerly() and "/device:CUSTOM:" not in tf.__internal__.eager_context.get_device_name()


@contextlib.contextmanager
def running_on(mesh: Any) -> Iterator[None]:
    # `default_mesh` stays in force for good if an exception passes through it.
    scope = dtensor.default_mesh(mesh)
    scope.__enter__()
    try:
        yield
    finally:
        scope.__exit__(None, None, None)


def to_mesh(value: Any, layout: Any, dtype: tf.DType | None = None) -> tf.Tensor:
    """Returns `value` as a DTensor with `layout`. From the host, each device is sent only its own block."""
    if not tf.executing_eagerly() or is_on_mesh(value):
        return dtensor.relayout(tf.convert_to_tensor(value, dtype), layout)
    if isinstance(value, tf.Variable | tf.IndexedSlices) and not running_on_host():
        return dtensor.relayout(tf.convert_to_tensor(value, dtype), layout)
    with tf.device(HOST):
        whole = tf.convert_to_tensor(value, dtype)
        if is_on_mesh(whole):
            return dtensor.relayout(whole, layout)
        blocks = [
            whole[block] if any(map(_is_cut, block)) else whole for block in _blocks(whole.shape, layout)
        ]
    return dtensor.pack(blocks, layout)


def to_host(value: Any) -> Any:
    """Joins a DTensor's blocks into an ordinary tensor. Any other value is returned as it is."""
    if not is_on_mesh(value):
        return value
    with tf.init_scope(), tf.device(HOST):
        layout, parts = dtensor.fetch_layout(value), dtensor.unpack(value)
        if layout.is_fully_replicated():
            return tf.identity(parts[0])
        whole = np.empty(value.shape, parts[0].numpy().dtype)
        for block, part in zip(_blocks(value.shape, layout), parts, strict=True):
            whole[block] = part.numpy()
        return tf.constant(whole, value.dtype)


def replicated(value: Any, mesh: Any) -> tf.Tensor:
    """Returns a DTensor that has the whole of `value` on each device of the mesh."""
    rank = len(value.shape) if hasattr(value, "shape") else np.ndim(value)
    return to_mesh(value, dtensor.Layout.replicated(mesh, rank))


def _blocks(shape: tf.TensorShape, layout: Any) -> Iterator[tuple[slice, ...]]:
    """Yields, for each local device, the slices of a tensor that the device holds."""
    for location in layout.mesh.local_device_locations():
        block = []
        for size, axis in zip(shape, layout.sharding_specs, strict=True):
            if axis == dtensor.UNSHARDED:
                block.append(slice(None))
            else:
                width = size // layout.mesh.dim_size(axis)
                block.append(slice(location[axis] * width, (location[axis] + 1) * width))
        yield tuple(block)


def _is_cut(part: slice) -> bool:
    return part.stop is not None
