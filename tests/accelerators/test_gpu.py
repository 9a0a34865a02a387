"""No GPU is present. These read the traced step against TensorFlow's registry of kernels."""

import math

import pytest
import tensorflow as tf

from stationkeep import actions
from stationkeep._compat import graphs
from tests import toy
from tests.accelerators import steps

# The network's smallest kernel. The batch's tensors are larger still.
WEIGHT_SIZED = 12


def traced(keras, way, added, policy="float32", **options):
    with steps.noting_loops() as loops:
        model, optimizer = steps.network(keras, policy), steps.averaged(keras, policy)
        steps.WAYS[way](keras, model, optimizer, steps.data(), added, 1, **options)
    [loop] = loops
    return loop.graph


def lacking_a_kernel(graph):
    def is_large(tensor):
        return tensor.shape.is_fully_defined() and math.prod(tensor.shape) >= WEIGHT_SIZED

    def is_relevant(op):
        tensors = [tensor for tensor in (*op.inputs, *op.outputs) if tensor.dtype.is_floating]
        is_structure = op.type == "Placeholder" or steps.bodies_of(op) or "Iterator" in op.type
        return any(map(is_large, tensors)) and not is_structure and "CPU" not in op.device

    return {
        op.type
        for op in filter(is_relevant, steps.operations(graph))
        if not (graphs.has_kernel(op.node_def, "GPU") or graphs.has_kernel(op.node_def, "DEFAULT"))
    }


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16", "bfloat16"])
def test_every_large_operation_has_a_gpu_kernel(keras, policy):
    """Accumulation adds its own operations to those of the plain step."""
    assert lacking_a_kernel(traced(keras, "accumulation", steps.protections(), policy)) == set()


def test_the_search_finds_an_operation_that_has_none():
    weight = tf.ones([WEIGHT_SIZED], tf.bfloat16)
    function = tf.function(
        lambda go: tf.cond(go, lambda: tf.math.multiply_no_nan(weight, weight), lambda: weight)
    )
    assert lacking_a_kernel(function.get_concrete_function(tf.constant(True)).graph) == {"MulNoNan"}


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


@pytest.mark.parametrize("way", steps.WAYS)
def test_the_host_waits_for_one_value_a_step(way):
    """Whether the gradients are finite."""
    added = [actions.Recovery(), actions.MagnitudePruning(0.5, **steps.PRUNING)]
    assert waits_in_a_step(traced(toy.KERAS["tf_keras"], way, added)) == 1


def test_rules_add_one_wait_between_them():
    assert waits_in_a_step(traced(toy.KERAS["keras3"], "trainer", steps.protections(), "mixed_float16")) == 2
