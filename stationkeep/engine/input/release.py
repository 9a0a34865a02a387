"""Ends what an iterator is reading, without waiting for its tuning thread."""

import threading

import tensorflow as tf

from stationkeep._compat import data as compat

# The pipeline's own threads are told to stop first, and have as long as this to do so.
_PATIENCE_SECONDS = 0.5


def release(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Frees the pipeline of an iterator over `dataset`, if that could block.

    TensorFlow can miss the wake-up of the tuning thread, and then waits for up to a minute to join it.
    """
    if not compat.is_tuned(dataset):
        return
    nothing = compat.untuned(dataset.take(0))
    thread = threading.Thread(target=compat.restart, args=(iterator, nothing), name="stationkeep-release")
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    while thread.is_alive() and not _reads(iterator, nothing):
        thread.join(_PATIENCE_SECONDS)


def _reads(iterator: tf.data.Iterator, nothing: tf.data.Dataset) -> bool:
    """TensorFlow puts the new pipeline in place before it frees the old one."""
    try:
        position = compat.save_position(iterator, exact=False)
    except tf.errors.OpError:
        return False
    return bool(position == compat.save_position(iter(nothing), exact=False))


def rewind(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Precedes `load_position`, which then has no running pipeline to free."""
    if compat.is_tuned(dataset):
        release(iterator, dataset)
        compat.restart(iterator, dataset)
