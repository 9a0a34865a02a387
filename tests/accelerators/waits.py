"""Counts the values that the host would wait for, if a traced loop ran on a GPU."""

import tensorflow as tf

from tests.accelerators import steps


def is_on_host(tensor):
    """Whatever its operation's device, an int32 is kept in the host's memory."""
    return tensor.dtype == tf.int32 or "CPU" in tensor.op.device or tensor.op.type in ("Const", "Placeholder")


def waited_for(tensor):
    """The values that a GPU would have to hand over before the host knows this one."""
    op = tensor.op
    if op.type in ("Placeholder", "ReadVariableOp", "Const") or "Iterator" in op.type or steps.bodies_of(op):
        is_hosts = (
            is_on_host(tensor)
            or "Iterator" in op.type
            or (op.type == "ReadVariableOp" and tensor.dtype == tf.bool)
        )
        return set() if is_hosts else {tensor.ref()}
    compares_int32 = op.inputs and all(each.dtype == tf.int32 for each in op.inputs) and op.type != "Cast"
    if is_on_host(tensor) or compares_int32 or op.type in ("Identity", "Squeeze"):
        return {found for each in op.inputs for found in waited_for(each)}
    return {tensor.ref()}


def waits_in_a_step(graph):
    """Those of its branches, and of whatever decides whether a loop goes on."""
    [loop] = (op for op in graph.get_operations() if op.type == "While")
    decisive = []
    for op in (loop, *(inner for body in steps.bodies_of(loop) for inner in steps.operations(body))):
        if op.type in ("If", "StatelessIf"):
            decisive.append(op.inputs[0])
        elif op.type in ("While", "StatelessWhile"):
            condition, body = (
                op.graph._get_function(op.get_attr(name).name).graph for name in ("cond", "body")
            )
            carried = (
                new for old, new in zip(condition.inputs, body.outputs, strict=False) if old.consumers()
            )
            decisive += [*condition.outputs, *carried]
    return len({found for tensor in decisive for found in waited_for(tensor)})
