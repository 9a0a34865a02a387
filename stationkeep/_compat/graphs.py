"""The operations of a traced function, and which of them XLA can compile."""

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels


def nodes_of(function: Any) -> list[Any]:
    """Those of a concrete function, with its branches, its loops and the functions that it calls."""
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for nested in graph.library.function for node in nested.node_def)]


def asks_for_xla(node: Any) -> bool:
    """Whether it calls a `tf.function(jit_compile=True)`."""
    return "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b


@functools.cache
def kernels_of(op: str, device_type: str) -> list[Any]:
    """Whether or not such a device is present."""
    return [k for k in kernels.get_registered_kernels_for_op(op).kernel if k.device_type == device_type]


def has_kernel(node: Any, device_type: str) -> bool:
    def fits(constraint: Any) -> bool:
        if constraint.name not in node.attr:
            return True
        given = node.attr[constraint.name]
        return set(given.list.type or filter(None, [given.type])) <= set(constraint.allowed_values.list.type)

    return any(all(map(fits, kernel.constraint)) for kernel in kernels_of(node.op, device_type))


def beyond_xla(nodes: Iterable[Any]) -> list[str]:
    """The kinds of operation among `nodes` that XLA cannot compile."""
    tf.function(lambda: tf.constant(0), jit_compile=True)()  # Its kernels are registered on first use.
    return sorted(
        {node.op for node in nodes if not (node.op == "Placeholder" or has_kernel(node, "XLA_CPU_JIT"))}
    )
