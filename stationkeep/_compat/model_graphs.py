"""The graph of layer calls inside a Sequential or functional model, in both Keras versions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.layers import is_built_in, keras_of


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One call of a layer, or of an op on Keras tensors."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The Keras tensors among the arguments.
    inputs: list[Any]
    outputs: list[Any]

    def arguments_with(self, replace: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with `replace(tensor)` for each Keras tensor."""
        inputs = set(map(id, self.inputs))
        return tf.nest.map_structure(
            lambda value: replace(value) if id(value) in inputs else value, (self.args, self.kwargs)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ModelGraph:
    """`inputs` and `outputs` are nested as the model takes and returns them. A node follows those that it reads."""

    inputs: Any
    outputs: Any
    nodes: list[Node]


def has_own_call(model: Any) -> bool:
    """Whether a subclass says what it computes, so that a graph, if it has one, may be only a part of that."""
    own_classes = [
        cls for cls in type(model).__mro__ if not cls.__module__.startswith(("keras.", "tf_keras."))
    ]
    return not is_built_in(model) and any(
        name in vars(cls) for cls in own_classes for name in ("call", "__call__")
    )


def graph_of(model: Any) -> ModelGraph | None:
    """None for a plain layer, a subclassed model, and a Sequential model that knows no input shape."""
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
    """The `InputLayer` behind one of a graph's inputs."""
    return tensor._keras_history[0]


def unconnected_copy(layer: Any) -> Any:
    """A shallow copy of a layer or op that is in no graph yet. It has what a config would lose, such as a closure."""
    copy = object.__new__(type(layer))
    suffix = "_value" if keras_of(layer, "Layer") == "tf_keras" else ""
    vars(copy).update(vars(layer), **{f"_inbound_nodes{suffix}": [], f"_outbound_nodes{suffix}": []})
    return copy
