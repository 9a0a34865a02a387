"""How channels pass through the layers that have weights."""

import math
from typing import Any

import numpy as np

from stationkeep.optimization.channels.calls import Call, is_elementwise, only_zeros, require, where_known
from stationkeep.optimization.channels.graph import Channels, Role


def dense(call: Call) -> Channels:
    given = _input(call, -1)
    call.add(call.layer.kernel, -2, given.numbers, Role.READS, constants=given.constants, can_fold=True)
    return _made(call, call.layer.kernel, -1, "units")


def convolution(call: Call) -> Channels:
    layer = call.layer
    given = _input(call, call.channel_axis)
    if layer.groups > 1 and layer.groups == len(given.numbers):
        made = _depthwise(call, given, layer.kernel, -1, layer.filters // layer.groups)
        call.graph.settings[id(layer)] = lambda count: {
            "filters": count(made.numbers),
            "groups": count(given.numbers),
        }
        return made
    # Groups have to stay equal in size, so each loses the same positions.
    first, *others = np.split(given.numbers, layer.groups)
    for other in others:
        call.graph.join(first, other)
    constants = given.constants
    if others:
        constants = only_zeros(np.abs(constants).reshape(layer.groups, -1).sum(axis=0))
    is_padded = layer.padding != "valid" and math.prod(layer.kernel_size) > 1
    call.add(layer.kernel, -2, first, Role.READS, constants=constants, can_fold=not (is_padded or others))
    return _made(call, layer.kernel, -1, "filters", layer.groups)


def transposed_convolution(call: Call) -> Channels:
    require(getattr(call.layer, "groups", 1) == 1)
    given = _input(call, call.channel_axis)
    call.add(call.layer.kernel, -1, given.numbers, Role.READS, constants=given.constants)
    return _made(call, call.layer.kernel, -2, "filters")


def depthwise_convolution(call: Call) -> Channels:
    layer = call.layer
    kernel = layer.depthwise_kernel if hasattr(layer, "depthwise_kernel") else layer.kernel
    return _depthwise(call, _input(call, call.channel_axis), kernel, -2, layer.depth_multiplier)


def separable_convolution(call: Call) -> Channels:
    layer = call.layer
    given = _input(call, call.channel_axis)
    call.add(layer.depthwise_kernel, -2, given.numbers, Role.FOLLOWS)
    numbers = np.repeat(given.numbers, layer.depth_multiplier)
    constants = np.repeat(only_zeros(given.constants), layer.depth_multiplier)
    call.add(layer.pointwise_kernel, -2, numbers, Role.READS, constants=constants)
    return _made(call, layer.pointwise_kernel, -1, "filters")


def batch_norm(call: Call) -> Channels:
    layer = call.layer
    axes = np.ravel(layer.axis)
    require(len(axes) == 1 and all(len(weight.shape) == 1 for weight in layer.weights))
    given = _input(call, call.from_end(axes[0]))
    values = {}
    for weight in layer.weights:
        role = Role.SHIFTS if weight is layer.gamma or weight is layer.beta else Role.FOLLOWS
        values[id(weight)] = call.add(weight, -1, given.numbers, role)[:, 0].astype(np.float64)
    gamma = values.get(id(layer.gamma), 1.0)
    beta = values.get(id(layer.beta), 0.0)
    mean = np.nan if call.is_training else values[id(layer.moving_mean)]
    with np.errstate(all="ignore"):
        normalized = (given.constants - mean) / np.sqrt(values[id(layer.moving_variance)] + layer.epsilon)
    return Channels(given.axis, given.numbers, np.where(gamma == 0, 0, gamma * normalized) + beta)


def prelu(call: Call) -> Channels | None:
    if (given := call.only_input()) is None:
        return None
    if call.layer.alpha.shape[given.axis] > 1:
        call.add(call.layer.alpha, given.axis, given.numbers, Role.FOLLOWS)
    return Channels(given.axis, given.numbers, np.where(given.constants >= 0, given.constants, np.nan))


def _input(call: Call, axis: int) -> Channels:
    # LoRA and quantized layers hold their kernel in several variables.
    require(not getattr(call.layer, "lora_enabled", False))
    require(not getattr(call.layer, "quantization_mode", None))
    call.only_input()
    return call.along(axis)


def _made(call: Call, kernel: Any, axis: int, setting: str, groups: int = 1) -> Channels:
    numbers = np.tile(call.graph.new_channels(kernel.shape[axis] // groups), groups)
    call.graph.settings[id(call.layer)] = lambda count: {setting: count(numbers)}
    is_zero = np.logical_not(call.add(kernel, axis, numbers, Role.MAKES).any(axis=1))
    return _biased_and_activated(call, numbers, is_zero)


def _depthwise(call: Call, given: Channels, kernel: Any, axis: int, multiplier: int) -> Channels:
    numbers = np.repeat(given.numbers, multiplier)
    rows = call.add(kernel, axis, numbers if axis == -1 else given.numbers, Role.SCALES)
    is_zero = np.repeat(~rows.any(axis=1), len(numbers) // len(rows))
    return _biased_and_activated(call, numbers, is_zero | np.repeat(given.constants == 0, multiplier))


def _biased_and_activated(call: Call, numbers: np.ndarray, is_zero: np.ndarray) -> Channels:
    layer = call.layer
    constants = np.where(is_zero, 0.0, np.nan)
    if layer.use_bias:
        constants += call.add(layer.bias, -1, numbers, Role.SHIFTS)[:, 0].astype(np.float64)
    if is_elementwise(layer.activation):
        activated = layer.activation(call.as_row(constants))
        return Channels(call.channel_axis, numbers, where_known(activated, constants))
    # The activation may mix channels, so the outputs stay. The layer's input channels can still be removed.
    made = Channels(call.channel_axis, numbers, np.full(len(numbers), np.nan))
    call.graph.obstacles.append((layer, made))
    return made
