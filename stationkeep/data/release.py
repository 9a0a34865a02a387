"""Frees an iterator's pipeline without waiting for the pipeline's autotuning thread."""

import threading

import tensorflow as tf

from stationkeep._compat import data as compat

# The pipeline's own threads are told to stop first, and get this long to do so.
_PATIENCE_SECONDS = 0.5


def nothing_like(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return compat.untuned(dataset.take(0))


def release(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Frees the pipeline of an iterator over `dataset`, and leaves the iterator exhausted.

    TensorFlow can miss the wake-up of the tuning thread, and then waits for up to a minute to join it.
    """
    nothing = nothing_like(dataset)
    if not compat.is_tuned(dataset):
        return compat.restart(iterator, nothing)
    thread = threading.Thread(target=compat.restart, args=(iterator, nothing), name="stationkeep-release")
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    while thread.is_alive() and not _reads(iterator, nothing):
        thread.join(_PATIENCE_SECONDS)


def _reads(iterator: tf.data.Iterator, nothing: tf.data.Dataset) -> bool:
    """Returns whether `iterator` already reads `nothing`, as it does before TensorFlow frees its old pipeline."""
    try:
        state = compat.read_state(iterator)
    except tf.errors.OpError:
        return False
    empty = compat.read_state(iter(nothing))
    return state.shape == empty.shape and bool(tf.io.serialize_tensor(state) == tf.io.serialize_tensor(empty))
