"""Unwraps, reads and creates variables: TensorFlow's own, and the wrappers of both Keras versions.

The wrappers' public values may be cast tensors, and `tf.Variable(...)` obeys the strategy in scope. So this
module uses the wrappers' private attributes and the `ResourceVariable` class.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.tpu_util import enclosing_tpu_context
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from stationkeep._compat.layers import keras_of, replaced

HOST = "/device:CPU:0"
_WORTH_NOT_COPYING = 2**15


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or keras_of(value, "Variable") is not None


def plain(variable: Any) -> Any:
    """Returns the `tf.Variable` behind a Keras 3 variable or an AutoCastVariable, and any other value unchanged."""
    if keras_of(variable, "AutoCastVariable"):
        return variable._variable
    if keras_of(variable, "Variable"):
        return variable._value  # `value` is a cast tensor inside a mixed-precision layer.
    return variable


def strategy_of(variable: tf.Variable) -> tf.distribute.Strategy:
    """Returns the strategy that created a `tf.Variable`, or else the current strategy."""
    return getattr(variable, "_distribute_strategy", None) or tf.distribute.get_strategy()


def copies(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """Returns a variable's copy on each local device. The copies are read and assigned with no communication."""
    is_distributed = isinstance(variable, tf.distribute.DistributedValues) and not is_on_tpu_core()
    return tuple(variable.values) if is_distributed else (variable,)


def is_on_tpu_core() -> bool:
    """Returns whether the code being traced runs on each TPU core, where a variable means that core's copy."""
    return not tf.executing_eagerly() and enclosing_tpu_context() is not None


def differs_by_replica(variable: tf.Variable) -> bool:
    """Returns whether a variable's copies may differ, as those of any distributed, non-trainable variable may.

    Keras 3 declares BatchNorm's statistics as mirrored, but each replica writes its own.
    """
    return isinstance(variable, tf.distribute.DistributedValues) and not variable.trainable


class NoticedVariable(ResourceVariable):
    """Reports each eager use of an undistributed variable, which has this class inside `made_of`."""

    @classmethod
    @contextlib.contextmanager
    def made_of(cls, variable: tf.Variable, on_use: Callable[[], None]) -> Iterator[None]:
        with replaced(variable, _on_use=on_use):
            outer = type(variable)
            variable.__class__ = cls
            try:
                yield
            finally:
                variable.__class__ = outer

    @property
    def _handle(self) -> tf.Tensor:
        # TensorFlow's fast path for eager operations reads this, and not `handle`.
        if tf.executing_eagerly():
            self._on_use()
        return vars(self)["_handle"]


def is_undistributed(variable: tf.Variable) -> bool:
    return type(variable) in (ResourceVariable, NoticedVariable)


def read_without_copy(variable: tf.Variable) -> tf.Tensor:
    """Returns a variable's value without the copy that an ordinary read makes after a sparse operation.

    The next sparse operation makes the copy instead, if the value is still held then.
    """
    return reader_of(variable)()


def reader_of(variable: tf.Variable) -> Callable[[], tf.Tensor]:
    """Returns a function that reads a variable without copying it, and that a `NoticedVariable` does not report."""
    if not is_undistributed(variable):
        return variable.read_value
    handle = vars(variable)["_handle"]
    dtype = variable.dtype
    is_large = (variable.shape.num_elements() or 0) >= _WORTH_NOT_COPYING

    def read() -> tf.Tensor:
        if is_large:
            tf.raw_ops.DisableCopyOnRead(resource=handle)
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)

    return read


def host_variable(value: Any, name: str | None = None, **options: Any) -> tf.Variable:
    """Returns a new undistributed variable in the host's memory, whatever the strategy in scope."""
    with tf.device(HOST):
        return ResourceVariable(value, trainable=False, name=name, **options)


def twin_of(variable: tf.Variable) -> tf.Variable:
    """Returns an undistributed copy of a variable on the same device, whatever the strategy in scope."""
    with tf.device(variable.device):
        return ResourceVariable(variable.read_value(), trainable=False)
