"""One layer call, as a rule sees it."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.model_graphs import Node
from stationkeep.optimization.channels.graph import FIXED, ChannelGraph, Channels, Role, Slices

ACTIVATIONS = frozenset(
    {
        *("linear", "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "swish", "mish"),
        *("sigmoid", "hard_sigmoid", "log_sigmoid", "hard_silu", "hard_swish", "tanh", "hard_tanh"),
        *("softplus", "softsign", "squareplus", "exponential"),
    }
)


class NotUnderstood(Exception):
    """A rule does not cover this use of its layer."""


def require(condition: Any) -> None:
    if not condition:
        raise NotUnderstood


@dataclasses.dataclass(frozen=True)
class Call:
    graph: ChannelGraph
    node: Node
    # One for each of the node's inputs; None where no kernel's channels reach it.
    given: list[Channels | None]
    # Whether the model makes this call with `training=True`, even at inference.
    is_training: bool

    @property
    def layer(self) -> Any:
        return self.node.layer

    @property
    def input_shape(self) -> tuple[Any, ...]:
        return tuple(self.node.inputs[0].shape)

    @property
    def output_shape(self) -> tuple[Any, ...]:
        return tuple(self.node.outputs[0].shape)

    @property
    def channel_axis(self) -> int:
        """By the layer's `data_format`."""
        is_first = getattr(self.layer, "data_format", None) == "channels_first"
        return 1 - len(self.input_shape) if is_first else -1

    def from_end(self, axis: int) -> int:
        return int(axis) % len(self.input_shape) - len(self.input_shape)

    def only_input(self) -> Channels | None:
        require(len(self.given) == 1)
        return self.given[0]

    def along(self, axis: int, index: int = 0) -> Channels:
        """The channels of an input along `axis`. If it has its channels elsewhere, both stay."""
        given = self.given[index]
        if given is not None and given.axis == axis:
            return given
        if given is not None:
            self.graph.obstacles.append((self.layer, given))
        size = self.node.inputs[index].shape[axis]
        require(size is not None)
        return Channels(axis, np.full(size, FIXED), np.full(size, np.nan))

    def add(self, variable: Any, axis: int, numbers: np.ndarray, role: Role, **details: Any) -> np.ndarray:
        return self.graph.add(Slices(self.layer, variable, axis, numbers, role, **details))

    def as_row(self, constants: np.ndarray) -> tf.Tensor:
        """For a function of each value alone, which can then be asked what it makes of the constants."""
        is_double = "float64" in str(self.node.outputs[0].dtype)
        return tf.constant(np.nan_to_num(constants)[None], tf.float64 if is_double else tf.float32)


def only_zeros(constants: np.ndarray) -> np.ndarray:
    """What is left of constants that are mixed with zeros, as by padding."""
    return np.where(constants == 0, 0.0, np.nan)


def where_known(row: Any, *operands: np.ndarray) -> np.ndarray:
    """The result for `Call.as_row` of the `operands`, as constants again."""
    result = np.asarray(row, np.float64)[0]
    return np.where(np.isnan(operands).any(axis=0) | np.isinf(result), np.nan, result)


def is_elementwise(activation: Any) -> bool:
    """Whether the `activation` of a layer, which is a function or a layer itself, is known to take each value alone."""
    package = getattr(activation, "__module__", "").partition(".")[0]
    name = getattr(activation, "__name__", type(activation).__name__)
    return package in ("keras", "tf_keras", "tensorflow") and name in {
        *ACTIVATIONS,
        "ReLU",
        "LeakyReLU",
        "ELU",
    }
