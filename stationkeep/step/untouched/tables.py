"""A large table, such as an embedding's, of which an update changes only the rows that were looked up."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat.variable_use import writers_of
from stationkeep._compat.variables import host_variable, is_undistributed, plain, read_without_copy
from stationkeep.optimization.adapters import Adapter
from stationkeep.optimization.row_average import RowAverage
from stationkeep.optimization.update import Gradient, all_finite

# In a table with fewer rows, a batch touches too large a share of the rows for this to pay.
_FEWEST_ROWS = 2**15


class Table:
    """A table in which the step checks and averages only the rows that it changes.

    Any other code has to call `open` before it uses the table or its averages.
    """

    def __init__(self, weight: tf.Variable, averages: list[tf.Variable]) -> None:
        self.weight = weight
        self.averages = [RowAverage(weight, average) for average in averages]
        # The two flags are variables so that a snapshot covers them.
        self._is_open = host_variable(True)
        with tf.device(weight.device):
            self.is_finite = tf.Variable(True, trainable=False)
        self.variables = [self._is_open, self.is_finite]
        for average in self.averages:
            self.variables.extend(average.state.values())

    @contextlib.contextmanager
    def changing(self, gradient: Gradient) -> Iterator[None]:
        """Wraps the optimizer's update in the graph: averages the affected rows before, and checks them after."""
        is_sparse = isinstance(gradient, tf.IndexedSlices)
        indices = gradient.indices if is_sparse else tf.range(self.weight.shape[0])
        before = self.weight.sparse_read(indices) if self.averages else None
        for average in self.averages:
            average.catch_up(indices, before)
        yield
        self.is_finite.assign(
            self.is_finite & all_finite([self.weight.sparse_read(indices)]), read_value=False
        )

    def open(self) -> None:
        """Brings the ordinary averages up to date."""
        if not self._is_open.numpy():
            self._is_open.assign(True)
            for average in self.averages:
                average.publish()

    def close(self) -> None:
        """Takes over any changes that were made to the weight or its averages since `open`."""
        if self._is_open.numpy():
            for average in self.averages:
                average.adopt()
            self.is_finite.assign(all_finite([read_without_copy(self.weight)]))
            self._is_open.assign(False)


def is_table(variable: Any, step: Any, adapter: Adapter, strategy: tf.distribute.Strategy) -> bool:
    """Returns whether `variable` can be treated as a `Table`.

    The concrete function `step` must only look up rows in it, and the optimizer must change only those rows.
    """
    weight = plain(variable)
    if not is_undistributed(weight) or not weight.shape.rank or (weight.shape[0] or 0) < _FEWEST_ROWS:
        return False
    handle = _inside(step, weight)
    if handle is None or not _is_only_gathered(handle):
        return False

    def update(values: tf.Tensor, indices: tf.Tensor) -> None:
        gradient = tf.IndexedSlices(values, indices, tf.constant(weight.shape.as_list()))
        strategy.run(lambda: adapter.apply([(gradient, variable)]))

    specs = tf.TensorSpec([None, *weight.shape[1:]], weight.dtype), tf.TensorSpec([None], tf.int32)
    traced = tf.function(update, autograph=False).get_concrete_function(*specs)
    return all(_changes_only(op, traced.inputs[1]) for op in writers_of(_inside(traced, weight)))


def _inside(function: Any, variable: tf.Variable) -> tf.Tensor | None:
    return next((inner for outer, inner in function.graph.captures if outer is variable.handle), None)


def _is_only_gathered(tensor: tf.Tensor) -> bool:
    for op in tensor.consumers():
        if op.type in ("ReadVariableOp", "Identity"):
            if not _is_only_gathered(op.outputs[0]):
                return False
        elif op.type not in ("ResourceGather", "GatherV2", "VariableShape", "Shape"):
            return False
    return True


def _changes_only(op: tf.Operation, indices: tf.Tensor) -> bool:
    if not op.type.startswith(("ResourceScatter", "ResourceSparseApply")):
        return False
    own = next(tensor for tensor in op.inputs if tensor.dtype.is_integer)
    while own.op.type in ("Unique", "Identity", "Cast") and own.value_index == 0:
        own = own.op.inputs[0]
    return own is indices
