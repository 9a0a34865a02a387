"""The inside of `tf.data` pipelines and iterators."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

_IGNORE_EXTERNAL_STATE, _FAIL_ON_EXTERNAL_STATE = 1, 2


def save_position(iterator: tf.data.Iterator, *, exact: bool) -> tf.Tensor:
    """The iterator's state as a string. Raises an `OpError` if it cannot be saved, or not `exact`ly."""
    policy = _FAIL_ON_EXTERNAL_STATE if exact else _IGNORE_EXTERNAL_STATE
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=policy
    )
    return tf.io.serialize_tensor(state)


def load_position(iterator: tf.data.Iterator, position: tf.Tensor) -> None:
    """Moves the iterator in place, so that a graph which captured it needs no new trace."""
    state = tf.io.parse_tensor(position, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=state)


def restart(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    tf.raw_ops.MakeIterator(dataset=dataset._variant_tensor, iterator=iterator._iterator_resource)


def stages(dataset: tf.data.Dataset) -> Iterator[Any]:
    """Every transformation and source of a pipeline, the last one first."""
    yield dataset
    for source in dataset._inputs():
        yield from stages(source)


def stage_name(stage: Any) -> str:
    """Such as "Shuffle" or "TensorSlice"."""
    return type(stage).__name__.strip("_").removesuffix("Dataset")


def stage_size(stage: Any) -> int | None:
    """The size that a saved position depends on: that of a source, or of a shuffle's buffer."""
    if stage_name(stage) == "Shuffle":
        return int(stage._buffer_size)
    return None if stage._inputs() else int(stage.cardinality())


def cached_inputs(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """What each cache of a pipeline is filled from."""
    return [stage._inputs()[0] for stage in stages(dataset) if stage_name(stage) == "Cache"]


def is_unordered(stage: Any) -> bool:
    """Whether a parallel stage was given `deterministic=False`."""
    return getattr(stage, "_deterministic", None) == "false"


def is_unseeded(stage: Any) -> bool:
    """Whether a random stage draws a new seed in every process. TensorFlow writes that as (0, 0)."""
    return hasattr(stage, "_seed2") and int(stage._seed) == int(stage._seed2) == 0


def is_endless(dataset: tf.data.Dataset) -> bool:
    cardinality = dataset.cardinality()
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        return bool(cardinality == tf.data.INFINITE_CARDINALITY)
    # These stages hide the length of their input, but cannot end it.
    passes_on = stage_name(dataset) not in ("Take", "TakeWhile") and len(dataset._inputs()) == 1
    return passes_on and is_endless(dataset._inputs()[0])
