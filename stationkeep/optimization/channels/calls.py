"""One call of a layer, as the rules that trace channels see it."""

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
        """The channel axis that the layer's `data_format` implies, counted from the end."""
        is_first = getattr(self.layer, "data_format", None) == "channels_first"
        return 1 - len(self.input_shape) if is_first else -1

    def from_end(self, axis: int) -> int:
        return int(axis) % len(self.input_shape) - len(self.input_shape)

    def only_input(self) -> Channels | None:
        require(len(self.given) == 1)
        return self.given[0]

    def along(self, axis: int, index: int = 0) -> Channels:
        """Returns the channels of input `index` along `axis`.

        If the input's channels lie along another axis, neither axis can lose channels.
        """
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
        """Returns `constants` as a batch of one row, on which an elementwise function can be evaluated."""
        is_double = "float64" in str(self.node.outputs[0].dtype)
        return tf.constant(np.nan_to_num(constants)[None], tf.float64 if is_double else tf.float32)


def only_zeros(constants: np.ndarray) -> np.ndarray:
    """Returns the constants after they are mixed with zeros, as by padding: only zeros stay constant."""
    return np.where(constants == 0, 0.0, np.nan)


def where_known(row: Any, *operands: np.ndarray) -> np.ndarray:
    """Converts a result computed from `Call.as_row` back to constants, with NaN where an operand has none."""
    result = np.asarray(row, np.float64)[0]
    return np.where(np.isnan(operands).any(axis=0) | np.isinf(result), np.nan, result)


def is_elementwise(activation: Any) -> bool:
    """Returns whether a layer's `activation`, which is a function or a layer, is known to be elementwise."""
    package = getattr(activation, "__module__", "").partition(".")[0]
    name = getattr(activation, "__name__", type(activation).__name__)
    is_known = name in ACTIVATIONS or name in ("ReLU", "LeakyReLU", "ELU")
    return package in ("keras", "tf_keras", "tensorflow") and is_known
