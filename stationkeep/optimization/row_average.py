"""The average of an embedding table, at a cost proportional to the number of rows that change."""

import tensorflow as tf

from stationkeep._compat.variables import read_without_copy

# This stands in for the logarithm of a decay of 0: its exponential is below every positive float32.
_LOWEST = -104.0


class RowAverage:
    """An average of a table that is updated only in the rows that change.

    While a row w stays the same, its average a becomes w + (a - w) times the product of the decays.
    So each row's average is stored as of the row's last change, with the sum of the decays' logarithms at that
    time. Reading changes no state, so the result does not depend on when the average was read or saved.

    Args:
        average: The table's ordinary average, which is out of date until `publish` is called.
    """

    def __init__(self, weight: tf.Variable, average: tf.Variable) -> None:
        self._weight = weight
        self.average = average
        with tf.device(weight.device):
            self._rows = tf.Variable(average.read_value(), trainable=False, name="row_averages")
            self._as_of = tf.Variable(tf.zeros(weight.shape[:1], tf.float64), trainable=False, name="as_of")
            self._now = tf.Variable(0.0, dtype=tf.float64, trainable=False, name="log_decay")
        self.state = {"rows": self._rows, "as_of": self._as_of, "now": self._now}

    def advance(self, rate: tf.Tensor) -> None:
        """Records one update's decay, in place of blending in the whole table."""
        self._now.assign_add(tf.maximum(tf.math.log1p(-tf.cast(rate, tf.float64)), _LOWEST), read_value=False)

    def catch_up(self, indices: tf.Tensor, values: tf.Tensor) -> None:
        """Brings the averages of the rows at `indices` up to date. Call it before those rows change.

        `values` holds the rows' current weights. An index may repeat.
        """
        now = self._now.value()
        rows = _blended(self._rows.sparse_read(indices), values, now - self._as_of.sparse_read(indices))
        for variable, updates in ((self._rows, rows), (self._as_of, now)):
            tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=indices, updates=updates)

    def _current(self) -> tf.Tensor:
        rows, weight, as_of = map(read_without_copy, (self._rows, self._weight, self._as_of))
        return _blended(rows, weight, self._now - as_of)

    def publish(self) -> None:
        self.average.assign(self._current(), read_value=False)

    def adopt(self) -> None:
        """Copies the rows of the ordinary average in which it, or the weight, has changed since `publish`."""
        differs = tf.reduce_any(self._current() != self.average, tf.range(1, self.average.shape.rank))
        indices = tf.where(differs)[:, 0]
        if indices.shape[0]:
            self._rows.scatter_update(tf.IndexedSlices(tf.gather(self.average.value(), indices), indices))
            self._as_of.scatter_update(tf.IndexedSlices(self._now.value(), indices))


def _blended(rows: tf.Tensor, weights: tf.Tensor, log_decays: tf.Tensor) -> tf.Tensor:
    rates = tf.math.expm1(tf.cast(log_decays, rows.dtype))
    gaps = rows - tf.cast(weights, rows.dtype)
    return rows + gaps * tf.reshape(rates, [-1, *[1] * (rows.shape.rank - 1)])
