"""Finds the variables that some code uses and writes, wherever they are held.

TensorFlow's analysis of which operations write a resource is private, as is the way from a handle to a
variable.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks
from tensorflow.python.framework.auto_control_deps_utils import (
    get_read_only_resource_input_indices_graph,
    get_read_write_resource_inputs,
)
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from stationkeep._compat.patches import on_this_thread, wrapped_for_all
from stationkeep._compat.variables import copies


@contextlib.contextmanager
def noting_use(
    on_first_use: Callable[[tf.Variable], None] = lambda _: None,
) -> Iterator[dict[int, tf.Variable]]:
    """Yields a dict that collects the variables used in the block, eagerly or in a trace, by their handles' ids.

    A distributed variable appears as its copies. A graph's own list of variables will not do: it leaves out
    the state of a `tf.random.Generator`.
    """
    used: dict[int, tf.Variable] = {}

    def handle(original: Any, part: Any) -> tf.Tensor:
        value = original(part)
        # An assignment returns a second object for the same handle.
        if id(value) not in used and not tf.is_symbolic_tensor(value):
            used[id(value)] = part
            on_first_use(part)
        return value

    with wrapped_for_all(BaseResourceVariable, "handle", on_this_thread(handle)):
        yield used


@contextlib.contextmanager
def noting_writes() -> Iterator[set[int]]:
    """Yields a set that collects the ids of the handles of the variables that eager code assigns in the block."""
    assigned: set[int] = set()

    def note(op_type: str, inputs: Any, *_: Any, **__: Any) -> None:
        if tf.compat.as_str(op_type).startswith(("Assign", "ResourceScatter")):
            assigned.add(id(inputs[0]))

    op_callbacks.add_op_callback(note)
    try:
        yield assigned
    finally:
        op_callbacks.remove_op_callback(note)


def whole(variable: tf.Variable) -> tf.Variable:
    """Returns the distributed variable of which `variable` is a copy, or else `variable` itself."""
    container = getattr(variable.handle, "_distributed_container", lambda: None)()
    return variable if container is None else container


def has_value(variable: tf.Variable) -> bool:
    """Returns whether a variable is initialized. One that an unfinished trace has created is not."""
    with tf.init_scope():
        return bool(variable.is_initialized())


def written_handles(function: Any) -> list[tf.Tensor]:
    """Returns the resources that a concrete function may change, in the order of their first use."""
    graph = function.graph
    read_only = {id(graph.inputs[index]) for index in get_read_only_resource_input_indices_graph(graph)}
    return [
        outer
        for outer, inner in graph.captures
        if outer.dtype == tf.resource and id(inner) not in read_only and any(writers_of(inner))
    ]


def variables_of(function: Any) -> list[tf.Variable]:
    """Returns the variables of a concrete function in the order of their first use, which its own list lacks."""
    places = {id(outer): index for index, (outer, _) in enumerate(function.graph.captures)}

    def first_use(variable: tf.Variable) -> int:
        return min(places.get(id(vars(copy).get("_handle")), 0) for copy in copies(variable))

    return sorted(function.graph.variables, key=first_use)


def writers_of(handle: tf.Tensor) -> Iterator[tf.Operation]:
    """Yields the operations in a handle's own graph that may change the resource."""
    for op in handle.consumers():
        if op.type == "TPUReplicatedInput":  # This op only hands each core its copy.
            yield from writers_of(op.outputs[0])
        elif handle in get_read_write_resource_inputs(op)[1]:
            yield op


def variable_of(handle: tf.Tensor) -> tf.Variable | None:
    """Returns a variable for a handle that a traced function has captured, or None for a table or the like."""
    data = getattr(handle, "_handle_data", None)
    if data is None or len(data.shape_and_type) != 1:
        return None
    [held] = data.shape_and_type
    return BaseResourceVariable(
        trainable=False,
        shape=tf.TensorShape(held.shape),
        dtype=held.dtype,
        handle=handle,
        handle_name="state",
    )


def is_seed(variable: tf.Variable) -> bool:
    """Returns whether a variable is the state of a `keras.random.SeedGenerator` or a `tf.random.Generator`."""
    return "seed_generator_state" in variable.name or "StateVar" in variable.name
