"""Follows the channels through a model, nested models included."""

import collections
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import keras_of
from stationkeep._compat.model_graphs import ModelGraph, Node, graph_of, has_own_call
from stationkeep._compat.variables import plain
from stationkeep.optimization.channels.calls import Call, NotUnderstood
from stationkeep.optimization.channels.graph import FIXED, ChannelGraph, Channels
from stationkeep.optimization.channels.rules import rule_for

_NAMES_SHOWN = 10
_Tensors = list[Channels | None]


def trace(models: Sequence[Any], purpose: str, *, as_if_silenced: bool = False) -> ChannelGraph:
    """Returns the graph of the channels in `models`. The channels of their inputs and outputs are fixed.

    Args:
        purpose: The name of the calling feature, for error messages.
        as_if_silenced: Finds the constants that channels would have once pruned, and reads no weights.
    """
    tracer = _Tracer(ChannelGraph(as_if_silenced=as_if_silenced))
    for model in models:
        graph = _required_graph(model, purpose)
        for output in tracer.walk(graph, [None] * len(tf.nest.flatten(graph.inputs)), is_training=False):
            tracer.graph.fix(output)
    tracer.finish()
    return tracer.graph


def describe_unknown(graph: ChannelGraph) -> str:
    names = [f"{layer.name} ({type(layer).__name__})" for layer in graph.unknown]
    more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return (
        f"These layers are not understood, and keep their channels: {', '.join(names[:_NAMES_SHOWN])}{more}."
    )


def _required_graph(model: Any, purpose: str) -> ModelGraph:
    if (graph := graph_of(model)) is not None:
        return graph
    if not keras_of(model, "Model"):
        raise TypeError(f"{purpose} needs a Sequential or functional Keras model. Received: {model!r}")
    if keras_of(model, "Sequential") and not has_own_call(model):
        raise ValueError(
            f"{purpose} needs the input shape of the Sequential model {model.name!r}. Begin it with `keras.Input`."
        )
    raise ValueError(
        f"{purpose} needs a Sequential or functional model, but `{type(model).__name__}` is a subclassed one: its "
        "`call` hides how the layers are connected. Build it from `keras.Input`, as `keras.Model(inputs, outputs)`."
    )


class _Tracer:
    def __init__(self, graph: ChannelGraph) -> None:
        self.graph = graph
        self._layers: dict[int, Any] = {}
        self._without_rule: list[Any] = []
        # By id: what went into and came out of a layer in each of its calls, and into a model's input.
        self._calls: dict[int, list[_Tensors]] = collections.defaultdict(list)
        self._inputs: dict[int, _Tensors] = collections.defaultdict(list)

    def walk(self, model: ModelGraph, inputs: _Tensors, *, is_training: bool) -> _Tensors:
        found = dict(zip(map(id, tf.nest.flatten(model.inputs)), inputs, strict=True))
        for key, channels in found.items():
            self._inputs[key].append(channels)
        for node in model.nodes:
            given = [found[id(tensor)] for tensor in node.inputs]
            is_forced = is_training or bool(node.kwargs.get("training"))
            nested = graph_of(node.layer)
            if nested is not None and _passes_in_order(node, nested):
                outputs = self.walk(nested, given, is_training=is_forced)
            else:
                outputs = self._outputs(Call(self.graph, node, given, is_forced))
                self._layers[id(node.layer)] = node.layer
                self._calls[id(node.layer)].append(given + outputs)
                self.graph.tensors += filter(None, outputs)
            found.update(zip(map(id, node.outputs), outputs, strict=True))
        return [found[id(tensor)] for tensor in tf.nest.flatten(model.outputs)]

    def _outputs(self, call: Call) -> _Tensors:
        node = call.node
        has_mask = any(mask is not None for mask in tf.nest.flatten(node.kwargs.get("mask")))
        rule = rule_for(call.layer)
        if rule and len(node.outputs) == 1 and not has_mask:
            with contextlib.suppress(NotUnderstood):
                return [rule(call)]
        self._without_rule.append(call.layer)
        self.graph.obstacles += [(call.layer, given) for given in call.given if given is not None]
        return [None] * len(node.outputs)

    def finish(self) -> None:
        for key, calls in self._calls.items():
            if _weights(self._layers[key]) or key in self.graph.settings:
                for tensors in itertools.zip_longest(*calls):
                    self._keep_alike(tensors)
        for key, given in self._inputs.items():
            self._keep_alike(given)
            if given[0] is not None:
                self.graph.inputs[key] = given[0]
        self._fix_tied_weights()
        self._fix_obstacles()

    def _keep_alike(self, tensors: Sequence[Channels | None]) -> None:
        """Makes `tensors` lose the same channels, since a shared layer or input has one shape in all its calls."""
        present = list(filter(None, tensors))
        shapes = {(each.axis, len(each.numbers)) for each in present}
        is_alike = len(present) == len(tensors) and len(shapes) == 1
        for each in present:
            self.graph.join(each.numbers, present[0].numbers if is_alike else FIXED)

    def _fix_tied_weights(self) -> None:
        users = collections.Counter(key for layer in self._layers.values() for key in _weights(layer))
        for slices in self.graph.slices:
            if users[id(plain(slices.variable))] > 1:
                self.graph.join(slices.numbers, FIXED)

    def _fix_obstacles(self) -> None:
        is_free = self.graph.roots() != FIXED
        unknown = [layer for layer in self._without_rule if getattr(layer, "trainable_weights", None)]
        for layer, channels in self.graph.obstacles:
            if np.count_nonzero(is_free[channels.numbers]) > 1:
                unknown.append(layer)
            self.graph.fix(channels)
        ids = set(map(id, unknown))
        self.graph.unknown = [layer for key, layer in self._layers.items() if key in ids]


def _weights(layer: Any) -> set[int]:
    return {id(plain(weight)) for weight in getattr(layer, "weights", ())}


def _passes_in_order(node: Node, nested: ModelGraph) -> bool:
    """Returns whether a call's tensors map one for one onto the nested model's inputs.

    They may not, because Keras also matches inputs by name, and squeezes axes.
    """
    inputs = tf.nest.flatten(nested.inputs)
    given = node.args[0] if node.args else node.kwargs.get("inputs")
    keys = [sorted(each) if isinstance(each, Mapping) else None for each in (given, nested.inputs)]
    return (
        keys[0] == keys[1]
        and len(tf.nest.flatten(given)) == len(node.inputs)
        and [len(each.shape) for each in node.inputs] == [len(each.shape) for each in inputs]
        and len(node.outputs) == len(tf.nest.flatten(nested.outputs))
    )
