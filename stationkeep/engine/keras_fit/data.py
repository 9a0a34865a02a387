"""The data arguments of `model.fit`, as a source."""

from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat import data as data_compat
from stationkeep._compat import keras_fit as compat
from stationkeep._compat.layers import keras_of
from stationkeep.distribute.replicas import rows_in
from stationkeep.engine.input.sources import ArraySource, Source, python_source

_DEFAULT_BATCH_SIZE = 32


def source_of(
    keras: Any,
    arrays: tuple[Any, Any, Any],
    batch_size: int | None,
    steps: int | None,
    class_weight: Any,
    **workers: Any,
) -> Source:
    """`arrays` is `x`, `y` and the sample weights."""
    x, y, weights = arrays
    if batch_size is not None:
        _checks.integer("batch_size", batch_size, minimum=1)
    x = data_compat.undistributed(x)
    if x is None:
        raise ValueError("There is nothing to train on: `x` is None.")
    if not isinstance(x, tf.data.Dataset) and compat.are_arrays(keras, x, y):
        rows = _rows_of(x)
        if not rows:
            raise ValueError("The data is empty: its arrays have no rows.")
        whole = next(iter(data_compat.untuned(compat.dataset_of(keras, x, y, weights, class_weight, rows))))
        size = batch_size or (-(-rows // steps) if steps else _DEFAULT_BATCH_SIZE)
        return ArraySource(whole, int(rows_in(whole)), size)
    if y is not None or weights is not None:
        raise ValueError(
            f"Leave out `y` and `sample_weight`: the batches of a {type(x).__name__} hold the targets and weights."
        )
    weigh = compat.class_weighting(keras, class_weight) if class_weight else None
    if isinstance(x, tf.data.Dataset):
        return Source(x.map(weigh) if weigh else x)
    if keras_of(x, "DatasetCreator") or callable(x):
        return Source((lambda context: x(context).map(weigh)) if weigh else x)
    prepare = (lambda batch: weigh(*batch)) if weigh else lambda batch: batch
    source = python_source(x, prepare, any_shape=not compat.is_keras3(keras), **workers)
    return source or Source(compat.dataset_of(keras, x, None, None, class_weight, None))


def _rows_of(x: Any) -> int:
    first = next(leaf for leaf in tf.nest.flatten(x) if leaf is not None)
    if isinstance(first, tf.RaggedTensor):
        return int(first.nrows())
    return int(first.shape[0]) if getattr(first, "shape", ()) != () else len(x)
