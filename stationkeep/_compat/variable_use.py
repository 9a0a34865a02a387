"""Which variables some code uses and writes, wherever they are held."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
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
    """Yields the variables that are used inside, eagerly or in a trace, by the id of each handle.

    Of a distributed variable, these are the copies. A graph's own list will not do: it leaves out the state
    of a `tf.random.Generator`.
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


def whole(variable: tf.Variable) -> tf.Variable:
    """The distributed variable that it is a copy of, or else itself."""
    container = getattr(variable.handle, "_distributed_container", lambda: None)()
    return variable if container is None else container


def has_value(variable: tf.Variable) -> bool:
    """False for one that a `tf.function` has created in a trace which is not finished."""
    with tf.init_scope():
        return bool(variable.is_initialized())


def written_handles(function: Any) -> list[tf.Tensor]:
    """The resources that a concrete function may change, in the order of their first use."""
    graph = function.graph
    read_only = {id(graph.inputs[index]) for index in get_read_only_resource_input_indices_graph(graph)}
    return [
        outer
        for outer, inner in graph.captures
        if outer.dtype == tf.resource and id(inner) not in read_only and any(writers_of(inner))
    ]


def variables_of(function: Any) -> list[tf.Variable]:
    """Returns those that a concrete function uses, in the order of their first use. Its own list has no order."""
    places = {id(outer): index for index, (outer, _) in enumerate(function.graph.captures)}

    def first_use(variable: tf.Variable) -> int:
        return min(places.get(id(vars(copy).get("_handle")), 0) for copy in copies(variable))

    return sorted(function.graph.variables, key=first_use)


def writers_of(handle: tf.Tensor) -> Iterator[tf.Operation]:
    """The operations of its own graph that may change a resource."""
    for op in handle.consumers():
        if op.type == "TPUReplicatedInput":  # It only hands each core its copy.
            yield from writers_of(op.outputs[0])
        elif handle in get_read_write_resource_inputs(op)[1]:
            yield op


def variable_of(handle: tf.Tensor) -> tf.Variable | None:
    """A variable for a handle that a function captured when it was traced earlier; None for a table or the like."""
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
    """Whether it is the state of a `keras.random.SeedGenerator` or a `tf.random.Generator`."""
    return "seed_generator_state" in variable.name or "StateVar" in variable.name
