"""The source that reads arrays in batches of rows."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep.data.replay import Replay
from stationkeep.data.sources.source import Origin, Source, prefetched

_BYTES_PER_READ = 2 << 20


@dataclasses.dataclass
class InPlace:
    """An array that is read where it is, because it is on disk or too large to copy into a tensor.

    Each batch is converted to `dtype` as it is read.
    """

    array: Any
    dtype: tf.DType

    @property
    def shape(self) -> tf.TensorShape:
        return tf.TensorShape(self.array.shape)

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(self.array, np.ndarray) or isinstance(rows, slice):
            return np.asarray(self.array[rows], self.dtype.as_numpy_dtype)
        # A library such as h5py accepts only ascending row indices, and is quickest with a slice.
        ordered, places = np.unique(rows, return_inverse=True)
        if ordered[-1] - ordered[0] == len(ordered) - 1:
            read = self.array[int(ordered[0]) : int(ordered[-1]) + 1]
        else:
            read = self.array[ordered.tolist()]
        return np.asarray(read, self.dtype.as_numpy_dtype)[places]


class ArraySource(Source):
    """Reads batches from `arrays`, a nest of tensors and `InPlace` arrays that all have `rows` rows."""

    def __init__(self, arrays: Any, rows: int, batch_size: int) -> None:
        self.arrays, self.rows, self.batch_size = arrays, rows, batch_size
        at_once = _batches_per_read(tf.nest.flatten(arrays), batch_size)

        def batches(order: tf.Tensor) -> tf.data.Dataset:
            is_even = rows % batch_size == 0  # A stateful RNN needs to know the size of its batches.
            drop_remainder = is_even and at_once == 1
            indices = tf.data.Dataset.from_tensor_slices(order).batch(batch_size * at_once, drop_remainder)
            read = indices.map(lambda i: tf.nest.map_structure(lambda a: _gather(a, i), arrays))
            return prefetched(read if at_once == 1 else read.rebatch(batch_size, is_even))

        self._batches = tf.function(batches, autograph=False).get_concrete_function(
            tf.TensorSpec([None], tf.int64)
        )
        super().__init__(self._batches(tf.zeros([0], tf.int64)))

    def length(self) -> int:
        return -(-self.rows // self.batch_size)

    def open(self, number: int, start: int, origin: Origin, replay: Replay | None) -> tf.data.Dataset:
        return self._batches(tf.constant(self._rows_from(number, start), tf.int64))

    def rows_of(self, number: int, batch: int) -> np.ndarray:
        return self._rows_from(number, batch)[: self.batch_size]

    def _rows_from(self, number: int, start: int) -> np.ndarray:
        order = self._order(number, self.rows)
        if self.shuffle == "batch":  # Each row stays in its batch.
            order = order[np.argsort(order // self.batch_size, kind="stable")]
        return order[start * self.batch_size :]


def _batches_per_read(parts: list[Any], batch_size: int) -> int:
    """Returns how many batches to read at once from arrays in memory.

    A call into Python costs as much as a small step, so one call reads several batches.
    """
    in_place = [part for part in parts if isinstance(part, InPlace)]
    if not all(isinstance(part, InPlace | tf.Tensor) for part in parts) or not in_place:
        return 1
    if not all(type(part.array) is np.ndarray for part in in_place):
        return 1
    return max(1, _BYTES_PER_READ // max(1, batch_size * sum(part.array[0].nbytes for part in in_place)))


def _gather(array: Any, indices: tf.Tensor) -> Any:
    if isinstance(array, InPlace):
        rows = tf.numpy_function(array.__getitem__, [indices], array.dtype, stateful=False)
        return tf.ensure_shape(rows, indices.shape + array.shape[1:])
    if not isinstance(array, tf.SparseTensor):
        return None if array is None else tf.gather(array, indices)
    array = tf.sparse.reorder(array)
    entries = tf.RaggedTensor.from_value_rowids(
        tf.range(tf.size(array.values)), array.indices[:, 0], nrows=array.dense_shape[0]
    )
    picked = tf.gather(entries, indices)
    positions = tf.concat([picked.value_rowids()[:, None], tf.gather(array.indices[:, 1:], picked.values)], 1)
    shape = tf.concat([[picked.nrows()], array.dense_shape[1:]], 0)
    batch = tf.SparseTensor(positions, tf.gather(array.values, picked.values), shape)
    batch.set_shape([None, *array.shape[1:]])
    return batch
