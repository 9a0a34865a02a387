"""Builds a copy of a model, layer by layer, with the sizes and weights of a `Removal`."""

import importlib
import inspect
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import is_built_in, keras_of, layers_in
from stationkeep._compat.model_graphs import ModelGraph, graph_of, input_layer_of, unconnected_copy
from stationkeep.optimization.channels.removal import Removal
from stationkeep.optimization.channels.rules import is_op, rule_for

_INPUT_SHAPES = ("batch_shape", "batch_input_shape")
_OBJECTS = ("activation", "_initializer", "_regularizer", "_constraint")


def rebuild(model: Any, removal: Removal) -> Any:
    builder = _Builder(importlib.import_module(str(keras_of(model, "Model"))), removal)
    copy = builder.copy_of(model)
    # Outer models come first, since setting `trainable` on a model also sets it on the model's layers.
    for layer, new in reversed(builder.copies.values()):
        if keras_of(layer, "Layer"):
            _copy_trainable(layer, new)
    for layer, new in builder.copies.values():
        if getattr(layer, "weights", None) and not graph_of(layer):
            _set_weights(layer, new, removal.weights(layer))
    return copy


def _copy_trainable(layer: Any, new: Any) -> None:
    pairs = [(layer, new)] if graph_of(layer) else zip(layers_in([layer]), layers_in([new]), strict=False)
    for part, new_part in pairs:
        if new_part.trainable != part.trainable:
            new_part.trainable = part.trainable


class _Builder:
    def __init__(self, keras: Any, removal: Removal) -> None:
        self._keras = keras
        self._removal = removal
        # By id, each layer and its copy. A model comes after its layers.
        self.copies: dict[int, tuple[Any, Any]] = {}

    def copy_of(self, layer: Any) -> Any:
        if id(layer) not in self.copies:
            graph = graph_of(layer)
            new = self._layer(layer) if graph is None else self._model(layer, graph)
            self.copies[id(layer)] = layer, new
        return self.copies[id(layer)][1]

    def _model(self, model: Any, graph: ModelGraph) -> Any:
        inputs = tf.nest.map_structure(self._input, graph.inputs)
        if keras_of(model, "Sequential"):
            # `layers` lists a repeated layer once, and the graph also has the ops that compute masks.
            listed = set(map(id, model.layers))
            layers = [self.copy_of(node.layer) for node in graph.nodes if id(node.layer) in listed]
            return self._keras.Sequential([*tf.nest.flatten(inputs), *layers], name=model.name)
        tensors = dict(zip(map(id, tf.nest.flatten(graph.inputs)), tf.nest.flatten(inputs), strict=True))
        for node in graph.nodes:
            args, kwargs = node.arguments_with(lambda tensor: tensors[id(tensor)])
            outputs = tf.nest.flatten(self.copy_of(node.layer)(*args, **kwargs))
            outputs = [output for output in outputs if output is not None]
            tensors.update(zip(map(id, node.outputs), outputs, strict=True))
        outputs = tf.nest.map_structure(lambda tensor: tensors[id(tensor)], graph.outputs)
        return self._keras.Model(inputs, outputs, name=model.name)

    def _input(self, tensor: Any) -> Any:
        config = input_layer_of(tensor).get_config()
        config |= {key: self._removal.shape_of_input(tensor) for key in _INPUT_SHAPES if key in config}
        return self._keras.layers.InputLayer.from_config(config).output

    def _layer(self, layer: Any) -> Any:
        has_rule = rule_for(layer) is not None
        if is_op(layer) or not (has_rule or layer.variables):
            return unconnected_copy(layer)
        if has_rule:
            return type(layer).from_config(self._config(layer) | self._removal.settings(layer))
        own_classes = {
            type(part).__name__: type(part) for part in layers_in([layer]) if not is_built_in(part)
        }
        try:
            with self._keras.utils.custom_object_scope(own_classes):
                return type(layer).from_config(_accepted_config(layer))
        except (NotImplementedError, TypeError, ValueError) as error:
            raise _cannot_copy(layer) from error

    def _config(self, layer: Any) -> dict[str, Any]:
        config = {key: value for key, value in layer.get_config().items() if key not in _INPUT_SHAPES}
        for key in config:
            value = getattr(layer, key, None) if key.endswith(_OBJECTS) else None
            if value is not None:
                if np.ndim(getattr(value, "value", 0)):  # An initial value of the old shape.
                    config[key] = "zeros"
                elif not is_built_in(value):  # A function, or an object that Keras may not know by name.
                    config[key] = value
        return config


def _accepted_config(layer: Any) -> dict[str, Any]:
    """Returns the layer's config without the arguments of `Layer` that its constructor does not accept.

    Keras 3 puts them into a config even for a constructor that has no `**kwargs`.
    """
    parameters = inspect.signature(type(layer).__init__).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return layer.get_config()
    refused = {"name", "trainable", "dtype"}.difference(parameters)
    return {key: value for key, value in layer.get_config().items() if key not in refused}


def _set_weights(layer: Any, new: Any, weights: list[np.ndarray]) -> None:
    try:
        new.set_weights(weights)
    except ValueError as error:
        raise _cannot_copy(layer) from error
    for part in layers_in([new]):
        if hasattr(part, "finalize_state"):  # `Normalization` computes with copies of its variables.
            part.finalize_state()


def _cannot_copy(layer: Any) -> ValueError:
    return ValueError(
        f"The layer {layer.name!r} cannot be copied from its config. Give `{type(layer).__name__}` a `get_config` "
        "that returns all of its arguments, as saving it would need too."
    )
