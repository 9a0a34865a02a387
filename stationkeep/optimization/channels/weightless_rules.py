"""How channels pass through the layers and ops that have no weights."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep.optimization.channels.calls import Call, is_elementwise, only_zeros, require, where_known
from stationkeep.optimization.channels.graph import Channels


def elementwise(call: Call) -> Channels | None:
    """Traces an elementwise activation, or arithmetic on tensors and scalars."""
    return _combined(call)[0]


def product(call: Call) -> Channels | None:
    result, operands = _combined(call)
    if result is None:
        return None
    has_zero = np.any([operand.constants == 0 for operand in operands], axis=0)
    return dataclasses.replace(result, constants=np.where(has_zero, 0.0, result.constants))


def quotient(call: Call) -> Channels | None:
    """Traces a division by a number. Division by a tensor is not covered, since a pruned divisor is zero."""
    divisor = call.node.args[1] if len(call.node.args) > 1 else None
    require(isinstance(divisor, numbers.Real))
    return elementwise(call)


def activation(call: Call) -> Channels | None:
    return elementwise(call) if is_elementwise(call.layer.activation) else across_channels(call)


def rescaling(call: Call) -> Channels | None:
    require(np.ndim(call.layer.scale) == np.ndim(call.layer.offset) == 0)
    return elementwise(call)


def across_channels(call: Call) -> Channels | None:
    """Traces an operation that mixes channels, such as a softmax.

    The channels have to stay, which is reported only if they are not the model's outputs.
    """
    given = call.only_input()
    require(call.output_shape == call.input_shape)
    if given is None:
        return None
    call.graph.obstacles.append((call.layer, given))
    return dataclasses.replace(given, constants=np.full(len(given.numbers), np.nan))


def _combined(call: Call) -> tuple[Channels | None, list[Channels]]:
    node = call.node
    shape = call.output_shape
    tensors = set(map(id, node.inputs))
    others = [value for value in tf.nest.flatten((node.args, node.kwargs)) if id(value) not in tensors]
    require(all(value is None or isinstance(value, numbers.Real | str) for value in others))
    wide = [given for given in call.given if given is not None and len(given.numbers) == shape[given.axis]]
    if not wide:
        require(all(given is None or len(given.numbers) == 1 for given in call.given))
        for given in call.given:
            call.graph.fix(given)
        return None, []
    axis = wide[0].axis
    first = wide[0].numbers
    # Merging layers and ops align tensors of different ranks in different ways, except for the last axis.
    require(
        all(len(each.shape) == len(shape) or (axis == -1 and len(each.shape) > 1) for each in node.inputs)
    )
    operands = {}
    for index, tensor in enumerate(node.inputs):
        operand = call.along(axis, index)
        if len(operand.numbers) == len(first):
            call.graph.join(first, operand.numbers)
        else:  # One channel, which is broadcast.
            call.graph.fix(operand)
            operand = Channels(axis, first, np.full(len(first), np.nan))
        operands[id(tensor)] = operand
    args, kwargs = node.arguments_with(lambda tensor: call.as_row(operands[id(tensor)].constants))
    kwargs = {name: value for name, value in kwargs.items() if name not in ("training", "mask")}
    constants = where_known(call.layer.call(*args, **kwargs), *(each.constants for each in operands.values()))
    return Channels(axis, first, constants), list(operands.values())


def identity(call: Call) -> Channels | None:
    return call.only_input()


def noise(call: Call) -> Channels | None:
    require(not call.is_training)
    return call.only_input()


def dropout(call: Call) -> Channels | None:
    given = call.only_input()
    noise_shape = getattr(call.layer, "noise_shape", None)
    if given is None:
        return None
    require(noise_shape is None or len(noise_shape) < -given.axis or noise_shape[given.axis] in (None, 1))
    return dataclasses.replace(given, constants=only_zeros(given.constants)) if call.is_training else given


def spatial(call: Call) -> Channels | None:
    """Traces pooling, cropping or resizing, which treat each channel alone and keep a constant channel as it is."""
    if (given := call.only_input()) is None:
        return None
    require(given.axis == call.channel_axis)
    return dataclasses.replace(given, axis=-1 if given.axis == -1 else 1 - len(call.output_shape))


def zero_padding(call: Call) -> Channels | None:
    result = spatial(call)
    return result and dataclasses.replace(result, constants=only_zeros(result.constants))


def mean(call: Call) -> Channels | None:
    if (given := call.only_input()) is None:
        return None
    axes = _argument(call, "axis")
    require(axes is not None)
    reduced = {call.from_end(axis) for axis in np.ravel(axes)}
    require(given.axis not in reduced)
    keeps_rank = len(call.output_shape) == len(call.input_shape)
    dropped_after = 0 if keeps_rank else sum(axis > given.axis for axis in reduced)
    return dataclasses.replace(given, axis=given.axis + dropped_after)


def concatenate(call: Call) -> Channels | None:
    present = [given for given in call.given if given is not None]
    if not present:
        return None
    values = call.node.args[0] if call.node.args else call.node.kwargs.get("values")
    require(len(tf.nest.flatten(values)) == len(call.given))  # A constant among them would keep its shape.
    joined = call.from_end(_argument(call, "axis"))
    axis = joined if any(given.axis == joined for given in present) else present[0].axis
    parts = [call.along(axis, index) for index in range(len(call.given))]
    if axis == joined:
        constants = np.concatenate([part.constants for part in parts])
        return Channels(axis, np.concatenate([part.numbers for part in parts]), constants)
    for part in parts[1:]:
        call.graph.join(parts[0].numbers, part.numbers)
    are_equal = np.all([part.constants == parts[0].constants for part in parts], axis=0)
    return dataclasses.replace(parts[0], constants=np.where(are_equal, parts[0].constants, np.nan))


def permute(call: Call) -> Channels | None:
    if (given := call.only_input()) is None:
        return None
    axes = [call.from_end(axis) for axis in call.layer.dims]
    require(given.axis in axes)
    return dataclasses.replace(given, axis=axes.index(given.axis) - len(axes))


def flatten(call: Call) -> Channels | None:
    if (given := call.only_input()) is None:
        return None
    require(None not in call.input_shape[1:] and -given.axis < len(call.input_shape))

    def flattened(values: np.ndarray) -> np.ndarray:
        spread = np.broadcast_to(values.reshape(-1, *[1] * (-given.axis - 1)), call.input_shape[1:])
        # `Flatten` moves first channels to the end.
        return (spread if call.channel_axis == -1 else np.moveaxis(spread, 0, -1)).ravel()

    return Channels(-1, flattened(given.numbers), flattened(given.constants))


def reshape(call: Call) -> Channels | None:
    if (given := call.only_input()) is None:
        return None
    shape = call.output_shape
    target = list(call.layer.target_shape)
    if len(target) == 1 and call.input_shape[1:] != (len(given.numbers),):
        result = flatten(call)
        assert result is not None
    else:
        # An axis with the same size and the same stride holds the same channels.
        stride = _size(call.input_shape[given.axis :][1:])
        axes = [
            axis
            for axis in range(-len(target), 0)
            if shape[axis] == len(given.numbers) and _size(shape[axis:][1:]) == stride
        ]
        require(axes)
        result = dataclasses.replace(given, axis=axes[-1])
    index = len(target) + result.axis
    call.graph.settings[id(call.layer)] = lambda count: {
        "target_shape": (*target[:index], count(result.numbers), *target[index + 1 :])
    }
    return result


def _size(shape: tuple[Any, ...]) -> float:
    """Returns the number of elements in `shape`. An unknown size is NaN, which equals nothing."""
    return math.nan if None in shape else math.prod(shape)


def _argument(call: Call, name: str) -> Any:
    """Returns the argument `name` of a layer or an op.

    Layers and Keras 3's ops keep it as an attribute. TensorFlow's ops get it in the call, after the tensors.
    """
    if hasattr(call.layer, name):
        return getattr(call.layer, name)
    value = call.node.args[1] if len(call.node.args) > 1 else call.node.kwargs.get(name)
    require(all(isinstance(each, numbers.Integral) for each in tf.nest.flatten(value)))
    return value
