"""One batch across a strategy's replicas, weighted so that the result is that of one device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import HOST, copies, differs_by_replica, is_on_tpu_core


@dataclasses.dataclass(frozen=True)
class Shards:
    """A step's data for this worker's replicas. One with no rows holds a stand-in batch."""

    batches: list[Any]
    rows: list[tf.Tensor]
    total_rows: tf.Tensor
    # Control inputs for whatever must not happen if the draw fails.
    drawn: Sequence[Any] = ()


class Replicas:
    """Splits a batch between a strategy's replicas, and runs a step on each."""

    # Whether `run` calls the step once for each replica, each in a thread of its own.
    calls_step_on_each = True

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.count: int = strategy.num_replicas_in_sync
        # This worker's, by their number in the whole cluster.
        self.ids = [0]
        if self.count > 1:
            self.ids = []
            strategy.experimental_distribute_values_from_function(
                lambda context: self.ids.append(context.replica_id_in_sync_group)
            )
        self.workers = self.count // len(self.ids)

    def input_context(self) -> tf.distribute.InputContext:
        return tf.distribute.InputContext(self.workers, self.ids[0] // len(self.ids), self.count)

    def saved_value(self, variable: tf.Variable) -> tf.Tensor:
        """Returns what the chief reads from a floating-point variable, and so writes to a checkpoint."""
        value = variable.read_value()
        if self.workers == 1 or _is_combined_on_read(variable):
            return value
        firsts = [value if replica == 0 else tf.zeros_like(value) for replica in self.ids]
        return self.strategy.reduce("SUM", self.spread(firsts), axis=None)

    def split(self, batch: Any) -> Shards:
        """Splits a global batch's rows, as evenly as they go."""
        total = rows_in(batch)
        if self.count == 1:
            return Shards([batch], [total], total)
        batches, rows = [], []
        # A size that the graph knows gives shards of fixed shapes, which a TPU need not pad.
        shape = _leading_part(batch).shape
        known = shape[0] if shape.rank else None
        for replica in self.ids:
            start, end = (-(-(known or total) * i // self.count) for i in (replica, replica + 1))
            rows.append(tf.convert_to_tensor(end - start))
            # Layers give NaN on no rows, so an idle replica works on all of them, to no effect.
            if known:
                batches.append(_sliced(batch, start, end) if end > start else batch)
            else:
                batches.append(
                    _sliced(batch, tf.where(end > start, start, 0), tf.where(end > start, end, total))
                )
        return Shards(batches, rows, total)

    def run(self, step: Callable[[Any, Any], Any], shards: Shards, state: Sequence[tf.Variable]) -> Any:
        """Calls `step(batch, share)` on each replica, where `share` is its fraction of the rows.

        An idle replica's own copies of `state` are left as they were.
        """
        if self.count == 1:
            return self.strategy.run(step, (shards.batches[0], None))
        shares = [tf.cast(rows / tf.maximum(shards.total_rows, 1), tf.float32) for rows in shards.rows]
        own = [copies(variable) for variable in state if _is_replicas_own(variable)]
        before = [[copy.read_value() for copy in parts] for parts in own]
        result = self.strategy.run(step, (self.spread(shards.batches), self.spread(shares)))
        for index, rows in enumerate(shards.rows):
            pairs = [(parts[index], values[index]) for parts, values in zip(own, before, strict=True)]
            when(rows == 0, functools.partial(_assign, pairs))
        return result

    def is_first(self) -> bool:
        """Returns, in replica context, whether this is the first replica that one call of the step reaches."""
        return True

    def summed(self, values: Sequence[Any]) -> list[Any]:
        """Sums each per-replica value over the cluster, and copies the sum to every replica."""
        if self.count == 1:
            return list(values)
        return self.strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, [(v, v) for v in values])

    def one_copy(self, value: Any) -> Any:
        return self.local_parts(value)[0]

    def local_parts(self, value: Any) -> Sequence[Any]:
        return [value] if self.count == 1 else self.strategy.experimental_local_results(value)

    def summed_over_workers(self, *counts: tf.Tensor) -> list[tf.Tensor]:
        if self.workers == 1:
            return on_host(*counts)
        own = tf.cast(tf.stack(on_host(*counts)), tf.float32)
        spread = self.spread([own, *[tf.zeros_like(own)] * (len(self.ids) - 1)])
        return tf.unstack(tf.cast(self.strategy.reduce("SUM", spread, axis=None), tf.int32), len(counts))

    def spread(self, values: Sequence[Any]) -> Any:
        """Makes one distributed value from a value for each of this worker's replicas."""
        if is_on_tpu_core():  # There a core sees only its own.
            return values[0]
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: values[self.ids.index(context.replica_id_in_sync_group)]
        )


class UnsplitReplicas(Replicas):
    """Serves a step that takes its batches whole, and calls `strategy.run` itself. Each step counts as one row."""

    calls_step_on_each = False

    def split(self, batch: Any) -> Shards:
        return Shards([batch], [tf.constant(1)], tf.constant(1))

    def run(self, step: Callable[[Any, Any], Any], shards: Shards, state: Sequence[tf.Variable]) -> Any:
        return step(shards.batches[0], None)

    def is_first(self) -> bool:
        own = tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        return own is None or int(own) == self.ids[0]


def when(condition: tf.Tensor, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> None:
    """Runs a `tf.cond` whose branches return nothing."""

    def effect(branch: Callable[[], Any]) -> Callable[[], tf.Tensor]:
        return lambda: (branch(), tf.constant(0))[1]

    tf.cond(condition, effect(then), effect(otherwise))


def on_host(*values: Any) -> list[tf.Tensor]:
    """Casts to int32, which TensorFlow keeps in the host's memory. A branch on another type waits for the GPU."""
    with tf.device(HOST):
        return [tf.cast(value, tf.int32) for value in values]


def rows_in(batch: Any) -> tf.Tensor:
    leaf = _leading_part(batch)
    return tf.cast(leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0], tf.int32)


def _leading_part(batch: Any) -> Any:
    return next(leaf for leaf in tf.nest.flatten(batch) if _has_rows(leaf))


def _assign(pairs: list[tuple[tf.Variable, tf.Tensor]]) -> None:
    for variable, value in pairs:
        variable.assign(value)


def _is_replicas_own(variable: tf.Variable) -> bool:
    """Returns whether it is a statistic or a metric. An idle replica's seeds must keep up with the others'."""
    is_statistic = variable.aggregation == tf.VariableAggregation.NONE and variable.dtype.is_floating
    return differs_by_replica(variable) and (is_statistic or _is_combined_on_read(variable))


def _is_combined_on_read(variable: tf.Variable) -> bool:
    return variable.synchronization == tf.VariableSynchronization.ON_READ


def _has_rows(leaf: Any) -> bool:
    return leaf is not None and leaf.shape.rank != 0


def _sliced(batch: Any, start: Any, end: Any) -> Any:
    def rows_of(leaf: Any) -> Any:
        if not isinstance(leaf, tf.SparseTensor):
            return leaf[start:end] if _has_rows(leaf) else leaf
        first, size = (tf.cast([value], tf.int64) for value in (start, end - start))
        rest = leaf.dense_shape[1:]
        part = tf.sparse.slice(leaf, tf.concat([first, rest * 0], 0), tf.concat([size, rest], 0))
        part.set_shape([None, *leaf.shape[1:]])
        return part

    return tf.nest.map_structure(rows_of, batch)
