"""Reads the graph of layer calls inside a Sequential or functional model, in both Keras versions.

The only public form of that graph is the model's config, which has neither the live layers nor their tensors.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import is_built_in, keras_of


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """Describes one call of a layer, or of an op on Keras tensors."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The Keras tensors among the arguments.
    inputs: list[Any]
    outputs: list[Any]

    def arguments_with(self, replace: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the call's arguments, with `replace(tensor)` in place of each Keras tensor."""
        inputs = set(map(id, self.inputs))
        return tf.nest.map_structure(
            lambda value: replace(value) if id(value) in inputs else value, (self.args, self.kwargs)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ModelGraph:
    """Holds a model's nodes, each after the nodes that it reads.

    `inputs` and `outputs` are nested as the model takes and returns them.
    """

    inputs: Any
    outputs: Any
    nodes: list[Node]


def has_own_call(model: Any) -> bool:
    """Returns whether a user's class overrides `call` or `__call__`, and so may compute more than its graph."""
    own_classes = [
        cls for cls in type(model).__mro__ if not cls.__module__.startswith(("keras.", "tf_keras."))
    ]
    return not is_built_in(model) and any(
        name in vars(cls) for cls in own_classes for name in ("call", "__call__")
    )


def graph_of(model: Any) -> ModelGraph | None:
    """Returns a model's graph, or None for a layer, a subclassed model or a Sequential with no input shape."""
    package = keras_of(model, "Model")
    if package is None or has_own_call(model):
        return None
    if package == "keras":
        model = model._functional if keras_of(model, "Sequential") else model
        if not keras_of(model, "Functional"):
            return None
        inputs, outputs = model._inputs_struct, model._outputs_struct
        convert = _keras3_node
    else:
        if not model._is_graph_network or not model.outputs:
            return None
        inputs, outputs = model._nested_inputs, model._nested_outputs
        convert = _tf_keras_node
    # The walk goes back from the outputs, and so leaves out what only `add_loss` and `add_metric` need.
    needed = set(map(id, tf.nest.flatten(outputs)))
    nodes = []
    for _, level in sorted(model._nodes_by_depth.items()):
        for node in (convert(each) for each in reversed(level) if not each.is_input):
            if needed.intersection(map(id, node.outputs)):
                needed.update(map(id, node.inputs))
                nodes.append(node)
    return ModelGraph(inputs, outputs, nodes[::-1])


def _keras3_node(node: Any) -> Node:
    arguments = node.arguments
    return Node(node.operation, arguments.args, arguments.kwargs, arguments.keras_tensors, node.outputs)


def _tf_keras_node(node: Any) -> Node:
    outputs = tf.nest.flatten(node.outputs)
    return Node(node.layer, tuple(node.call_args), dict(node.call_kwargs), node.keras_inputs, outputs)


def input_layer_of(tensor: Any) -> Any:
    """Returns the `InputLayer` behind one of a graph's inputs."""
    return tensor._keras_history[0]


def unconnected_copy(layer: Any) -> Any:
    """Returns a shallow copy of a layer or op that belongs to no graph yet.

    Unlike a copy made from the config, it keeps such things as closures.
    """
    copy = object.__new__(type(layer))
    suffix = "_value" if keras_of(layer, "Layer") == "tf_keras" else ""
    vars(copy).update(vars(layer), **{f"_inbound_nodes{suffix}": [], f"_outbound_nodes{suffix}": []})
    return copy
