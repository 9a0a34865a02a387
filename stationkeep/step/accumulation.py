"""A step over several batches, with one update at its end."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import copies, plain, twin_of
from stationkeep.data.stream import Stream
from stationkeep.distribute.replicas import Shards, on_host, rows_in
from stationkeep.optimization.update import Gradient, scaled
from stationkeep.step.calls import Call, reported_scalars
from stationkeep.step.drivers.in_process import Driver
from stationkeep.step.drivers.xla import Compiler
from stationkeep.step.guard import Attempt, GuardedStep
from stationkeep.step.protocol import NextStep, Observer


class Accumulation:
    """Has each replica sum its own gradients, weighted by rows, so that the replicas communicate once a step.

    The sums are zero between steps, so no checkpoint holds them.

    Args:
        batches: How many make a step.
        reported: How many scalars the step returns.
    """

    def __init__(self, guarded: GuardedStep, batches: int, reported: int) -> None:
        self._undo, self._batches = guarded.undo, batches
        # What the step under way has to put back. A variable shares a tensor's memory, so this copies nothing.
        self._before: list[Any] = []
        strategy = guarded.replicas.strategy

        def sums_for(call: Call) -> list[tf.Variable]:
            sums = [_sum([], tf.float32)]
            for variable in map(plain, call.variables):
                with strategy.extended.colocate_vars_with(variable):
                    sums.append(_sum(variable.shape, variable.dtype))
            return sums

        # For each call its loss and gradients; last, what the step reports.
        self._sums = [*map(sums_for, guarded.calls), [_sum([], tf.float32) for _ in range(reported)]]

    def next_step(
        self, guarded: GuardedStep, stream: Stream, driver: Driver, observer: Observer, xla: Compiler | None
    ) -> NextStep:
        """Returns the body of a loop, which adds up a step's batches and then has `guarded` apply their mean."""
        add: Callable[..., tf.Tensor] = functools.partial(self._add, guarded)
        add = driver.on_batch(xla.on_batch(add) if xla else add, stream)
        apply: Callable[..., tf.Tensor] = functools.partial(self._apply, guarded)
        apply = driver.call(xla.call(apply) if xla else apply)
        iterator = stream.iterator

        def add_next(stop: tf.Tensor, number: tf.Tensor) -> tuple[Any, tf.Tensor, tf.Tensor]:
            return stream.with_next_batch(iterator, stop, observer.watching(add, number), 0)

        return functools.partial(self._step, driver, add_next, apply)

    def _step(
        self, driver: Driver, add_next: Callable[..., Any], apply: Callable[..., tf.Tensor], stop: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Takes one step. The last step of the data takes the batches that are left."""
        self._hold(self._undo.read())
        before = driver.read(self._undo)

        def add_one(count: tf.Tensor, rows: tf.Tensor, _: tf.Tensor, stop: tf.Tensor) -> list[tf.Tensor]:
            added, *flags = add_next(stop > 0, count)
            has_data, stop = on_host(*flags)
            return [count + has_data, rows + added, has_data, stop]

        count, rows, has_data, stop = tf.while_loop(
            lambda count, _, has_data, __: count < self._batches * has_data,
            add_one,
            [tf.constant(0), tf.constant(0), tf.constant(1), *on_host(stop)],
            parallel_iterations=1,
        )
        return tf.cond(count > 0, lambda: apply(before, rows), lambda: tf.constant(0)), has_data > 0, stop > 0

    def _hold(self, values: list[tf.Tensor]) -> None:
        if tf.executing_eagerly():
            self._before = values
            return
        with tf.init_scope():
            self._before = self._before or [twin_of(part) for part in self._undo.copies]
        for variable, value in zip(self._before, values, strict=True):
            variable.assign(value, read_value=False)

    def abandon_step(self, *, undoes: bool) -> None:
        """Clears the sums after an error. With `undoes`, it also puts back what the step's batches have changed."""
        if undoes:
            self._undo.restore(list(map(tf.convert_to_tensor, self._before)))
        for part in (part for sums in self._sums for total in sums for part in copies(total)):
            part.assign(tf.zeros_like(part))

    def _add(self, guarded: GuardedStep, shards: Shards) -> tf.Tensor:
        def on_replica(batch: Any, share: Any) -> None:
            rows = rows_in(batch) if share is None else share * tf.cast(shards.total_rows, tf.float32)
            groups = iter(self._sums)

            def add(values: list[Gradient]) -> None:
                for total, value in zip(next(groups), values, strict=True):
                    total.assign_add(tf.convert_to_tensor(scaled(value, rows)))

            with guarded.scope.entered(share, lambda _, grads, loss: add([loss, *grads])):
                returned = guarded.step(batch)
            add(list(reported_scalars(returned).values()))

        guarded.replicas.run(on_replica, shards, guarded.state)
        return shards.total_rows

    def _apply(self, guarded: GuardedStep, before: list[tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
        def take_mean(total: tf.Variable) -> tf.Tensor:
            mean = total.read_value() / tf.cast(rows, total.dtype)
            total.assign(tf.zeros_like(mean))
            return mean

        *updates, reported = guarded.replicas.strategy.run(
            lambda: [[*map(take_mean, sums)] for sums in self._sums]
        )
        attempt = Attempt(before, rows, guarded.totals(reported))
        for call, values in zip(guarded.calls, updates, strict=True):
            guarded.update(attempt, call, values, ends_step=call is guarded.calls[-1])
        return guarded.finish(attempt)


def _sum(shape: Any, dtype: tf.DType) -> tf.Variable:
    return tf.Variable(
        tf.zeros(shape, dtype),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
        name="accumulated",
    )
