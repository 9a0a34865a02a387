"""No GPU is present. These read the traced step against TensorFlow's registry of kernels."""

import math

import pytest
import tensorflow as tf

from stationkeep import actions
from stationkeep._compat import graphs
from tests import toy
from tests.accelerators import steps
from tests.accelerators.waits import waits_in_a_step
from tests.step.test_own_steps import Gan

# The network's smallest kernel. The batch's tensors are larger still.
WEIGHT_SIZED = 12


def traced(keras, way, added, policy="float32", **averaging):
    model, optimizer = steps.network(keras, policy), steps.averaged(keras, policy, **averaging)
    return steps.loop_graph(lambda: steps.WAYS[way](keras, model, optimizer, steps.data(), added, 1))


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


@pytest.mark.parametrize("way", steps.WAYS)
def test_the_host_waits_for_one_value_a_step(way):
    """Whether the gradients are finite."""
    added = [actions.Recovery(), actions.MagnitudePruning(0.5, **steps.PRUNING)]
    assert waits_in_a_step(traced(toy.KERAS["tf_keras"], way, added)) == 1


def test_rules_add_one_wait_between_them():
    assert waits_in_a_step(traced(toy.KERAS["keras3"], "trainer", steps.protections(), "mixed_float16")) == 2


def test_an_average_that_skips_updates_adds_one_wait():
    assert waits_in_a_step(traced(toy.KERAS["tf_keras"], "trainer", [], update_every=4)) == 2


def test_a_second_optimizer_call_adds_one_wait():
    data = tf.data.Dataset.from_tensors((toy.arrays(8)[0], tf.ones([8])))
    assert waits_in_a_step(steps.loop_graph(lambda: Gan(toy.KERAS["tf_keras"], None, data).fit(1))) == 2
