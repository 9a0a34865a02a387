"""The private Keras names behind a model's graph."""

import tensorflow as tf

from stationkeep._compat.model_graphs import graph_of, input_layer_of, unconnected_copy
from tests import toy


def test_a_graph_can_be_run_again_from_its_nodes(keras):
    inputs = {"x": keras.Input((2,), name="x")}
    twice = keras.layers.Rescaling(2.0)
    graph = graph_of(keras.Model(inputs, {"y": twice(twice(inputs["x"]) + 1.0) - inputs["x"]}))
    values = {id(graph.inputs["x"]): tf.constant([[1.0, 2.0]])}
    for node in graph.nodes:
        args, kwargs = node.arguments_with(lambda tensor: values[id(tensor)])
        values[id(node.outputs[0])] = node.layer(*args, **kwargs)
    assert values[id(graph.outputs["y"])].numpy().tolist() == [[5, 8]]
    assert input_layer_of(graph.inputs["x"]).name == "x"


def test_a_sequential_model_has_a_graph_once_it_knows_its_input(keras):
    model = keras.Sequential([layer := keras.layers.Dense(2)])
    assert graph_of(model) is None and graph_of(layer) is None
    model.build((None, 3))
    assert [node.layer for node in graph_of(model).nodes] == [layer]


def test_added_losses_are_no_part_of_the_graph():
    inputs = toy.tf_keras.Input((2,))
    model = toy.tf_keras.Model(inputs, (layer := toy.tf_keras.layers.Dense(2))(inputs))
    model.add_loss(tf.reduce_sum(model.output))
    assert [node.layer for node in graph_of(model).nodes] == [layer]


def test_a_copy_joins_another_graph_and_leaves_the_first_alone(keras):
    layer = keras.layers.Lambda(lambda x: x + 1)
    first = layer(keras.Input((2,)))
    copy = unconnected_copy(layer)
    second = copy(keras.Input((2,)))
    assert layer.output is first and copy.output is second
    assert len(layer._inbound_nodes) == 1
