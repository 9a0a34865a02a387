"""Lists the operations of a traced function, and tells which of them XLA can compile.

TensorFlow's registries of kernels and of `py_function` callbacks have no public interface.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import kernels
from tensorflow.python.ops import script_ops

from stationkeep._compat.variable_use import variable_of


def nodes_of(function: Any) -> list[Any]:
    """Returns the nodes of a concrete function, including its branches, loops and the functions that it calls."""
    return nodes_in(function.graph.as_graph_def())


def nodes_in(graph: Any) -> list[Any]:
    """Returns the nodes of a `GraphDef` and of the functions in its library."""
    return [*graph.node, *(node for nested in graph.library.function for node in nested.node_def)]


def functions_called_by(node: Any) -> list[str]:
    """Returns the names of the functions that a node calls, such as its branches or its loop's body."""
    values = (value for key, value in sorted(node.attr.items()) if not key.startswith("_"))
    return [each.name for value in values for each in (value.func, *value.list.func) if each.name]


def frames_of(graph: tf.Graph, node: str) -> list[tuple[str, str]]:
    """Returns the file and function of each call that led to an operation since its trace began, outermost first."""
    frames = [(frame.filename, frame.name) for frame in graph.get_operation_by_name(node).traceback]
    starts = (index for index, (_, name) in enumerate(frames) if name == "func_graph_from_py_func")
    return frames[max(starts, default=0) :]


def python_callback(token: str) -> Any:
    """Returns the callable behind a `py_function` operation's token, or None if the callable has been freed."""
    return script_ops._py_funcs._funcs.get(token)


def table_contents(handle: tf.Tensor, lookups: list[Any]) -> list[tf.Tensor]:
    """Returns a lookup table's sorted keys and its values, or [] if `handle` is no table that these nodes can read."""
    if not lookups or variable_of(handle) is not None:
        return []
    for key, value in dict.fromkeys((node.attr["Tin"].type, node.attr["Tout"].type) for node in lookups):
        with contextlib.suppress(tf.errors.OpError):
            keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key, Tvalues=value)
            order = np.argsort(keys.numpy(), kind="stable")
            return [tf.gather(keys, order), tf.gather(values, order)]
    return []


def asks_for_xla(node: Any) -> bool:
    """Returns whether a node calls a `tf.function(jit_compile=True)`."""
    return "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b


@functools.cache
def kernels_of(op: str, device_type: str) -> list[Any]:
    """Returns an op's registered kernels for a type of device, whether or not such a device is present."""
    return [k for k in kernels.get_registered_kernels_for_op(op).kernel if k.device_type == device_type]


def has_kernel(node: Any, device_type: str) -> bool:
    def fits(constraint: Any) -> bool:
        if constraint.name not in node.attr:
            return True
        given = node.attr[constraint.name]
        return set(given.list.type or filter(None, [given.type])) <= set(constraint.allowed_values.list.type)

    return any(all(map(fits, kernel.constraint)) for kernel in kernels_of(node.op, device_type))


def beyond_xla(nodes: Iterable[Any]) -> list[str]:
    """Returns the sorted names of the ops among `nodes` that XLA cannot compile."""
    tf.function(lambda: tf.constant(0), jit_compile=True)()  # XLA's kernels are registered on first use.
    return sorted(
        {node.op for node in nodes if not (node.op == "Placeholder" or has_kernel(node, "XLA_CPU_JIT"))}
    )
