"""Extends MirroredStrategy so that each replica owns a row of devices.

A strategy decides where variables and steps go only in private methods, so a subclass must override them.
"""

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.mirrored_strategy import MirroredExtended

from stationkeep import _checks


def init_with_rows(strategy: tf.distribute.MirroredStrategy, rows: list[list[str]]) -> None:
    """Initializes a strategy in place of MirroredStrategy's constructor, which would install its own `extended`."""
    tf.distribute.Strategy.__init__(strategy, RowExtended(strategy, rows))


def scope_of_device(strategy: tf.distribute.Strategy, index: int) -> contextlib.AbstractContextManager | None:
    """Returns a scope for each replica's device number `index`, or None if the replicas have one device each."""
    choose = getattr(strategy.extended, "experimental_logical_device", None)
    return None if choose is None else choose(index)


class _Choice(threading.local):
    """Holds the logical device in force for each thread, since each replica is traced in a thread of its own."""

    index = 0


class RowExtended(MirroredExtended):
    def __init__(self, strategy: tf.distribute.Strategy, rows: list[list[str]]) -> None:
        # The other reducers assume that every gradient is on its replica's first device.
        super().__init__(strategy, [row[0] for row in rows], tf.distribute.ReductionToOneDevice())
        self._rows = rows
        self._choice = _Choice()
        self._compiled: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def experimental_logical_device(self, logical_device_id: int) -> Iterator[None]:
        """Places new variables, and a step's operations, on each replica's device of that number."""
        index = _checks.integer("logical_device_id", logical_device_id, minimum=0)
        if index >= len(self._rows[0]):
            raise ValueError(
                f"There is no logical device {index}: each replica has {len(self._rows[0])}, counted from 0."
            )
        replica = tf.distribute.get_replica_context()
        in_step = replica is not None and replica.strategy.extended is self
        previous = self._choice.index
        self._choice.index = index
        try:
            with tf.device(self._rows[replica._replica_id][index]) if in_step else contextlib.nullcontext():
                yield
        finally:
            self._choice.index = previous

    def _create_variable(self, next_creator: Callable, **kwargs: Any) -> tf.Variable:
        if kwargs.get("colocate_with") is None:
            column = [row[self._choice.index] for row in self._rows]
            kwargs["colocate_with"] = types.SimpleNamespace(_devices=column)
        return super()._create_variable(next_creator, **kwargs)

    def _call_for_each_replica(self, fn: Callable, args: tuple, kwargs: dict) -> Any:
        index = self._choice.index
        if isinstance(fn, tf.types.experimental.PolymorphicFunction):
            return self._compile_around_replicas(fn)(index, args, kwargs)

        def step(*args: Any, **kwargs: Any) -> Any:
            tf.distribute.get_replica_context().experimental_logical_device = self.experimental_logical_device
            with self.experimental_logical_device(index):
                return fn(*args, **kwargs)

        return super()._call_for_each_replica(step, args, kwargs)

    def _compile_around_replicas(self, fn: Any) -> Callable:
        """Moves a `tf.function` outside the replicas, as MirroredStrategy does, so that they can merge."""
        if fn not in self._compiled:
            self._compiled[fn] = tf.function(functools.partial(self._run_on, fn.python_function))
        return self._compiled[fn]

    def _run_on(self, fn: Callable, index: int, args: tuple, kwargs: dict) -> Any:
        with self.experimental_logical_device(index):
            return self._call_for_each_replica(fn, args, kwargs)
