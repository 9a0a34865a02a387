"""Reads a `ParameterServerStrategy`'s settings, and runs a traced step on copies of some of its variables.

The strategy keeps its settings private, and nothing public gives a new resource handle a variable's shape.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.handle_data_util import copy_handle_data

from stationkeep._compat.variable_use import written_handles


def count_workers(strategy: tf.distribute.ParameterServerStrategy) -> int:
    return strategy.extended._num_workers


def predates_the_cluster(dataset: tf.data.Dataset) -> bool:
    """Returns whether a dataset was made before this process joined the cluster, which renames its devices."""
    return tf.data.experimental.to_variant(dataset).device.startswith("/job:localhost/")


def partitions_variables(strategy: tf.distribute.ParameterServerStrategy) -> bool:
    return strategy.extended._variable_partitioner is not None


@contextlib.contextmanager
def as_if_scheduled(strategy: tf.distribute.ParameterServerStrategy) -> Iterator[None]:
    """Keeps `strategy.run` from warning that it is traced outside `ClusterCoordinator.schedule`."""
    strategy.extended._being_scheduled = True
    try:
        yield
    finally:
        strategy.extended._being_scheduled = False


def written_by(function: Any, variables: Sequence[tf.Variable]) -> list[tf.Variable]:
    """Returns the variables among `variables` that a concrete function may change."""
    written = set(map(id, written_handles(function)))
    return [variable for variable in variables if id(variable.handle) in written]


def call_on_copies(
    function: Any, argument: Any, variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Traces a call in which `variables` are replaced by new ones, which last for that call only.

    The concrete `function` is of no other use afterwards. Returns the last values of the new variables.
    """
    copies = {}
    for variable, value in zip(variables, values, strict=True):
        handle = tf.raw_ops.VarHandleOp(
            dtype=variable.dtype, shape=variable.shape, shared_name=context.anonymous_name()
        )
        copies[id(variable.handle)] = handle
        copy_handle_data(variable.handle, handle)
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    function.set_external_captures([copies.get(id(outer), outer) for outer in function.captured_inputs])
    function(argument)
    return [tf.raw_ops.ReadVariableOp(resource=copies[id(v.handle)], dtype=v.dtype) for v in variables]
