"""Finds the rule for a layer. Only Keras's own classes have rules, since a subclass may compute anything."""

import re
from collections.abc import Callable
from typing import Any

from stationkeep._compat.layers import is_built_in, keras_of
from stationkeep.optimization.channels import weighted_rules as weighted
from stationkeep.optimization.channels import weightless_rules as weightless
from stationkeep.optimization.channels.calls import ACTIVATIONS, Call
from stationkeep.optimization.channels.graph import Channels

# A rule returns the channels of a call's output and records its findings in the graph, or raises `NotUnderstood`.
Rule = Callable[[Call], Channels | None]

_LAYERS: dict[str, Rule] = {
    "Dense": weighted.dense,
    "Conv.D": weighted.convolution,
    "Conv.DTranspose": weighted.transposed_convolution,
    "DepthwiseConv.D": weighted.depthwise_convolution,
    "SeparableConv.D": weighted.separable_convolution,
    "BatchNormalization": weighted.batch_norm,
    "PReLU": weighted.prelu,
    "Activation": weightless.activation,
    "Softmax": weightless.across_channels,
    "ReLU|LeakyReLU|ELU|ThresholdedReLU|Add|Subtract|Average|Maximum|Minimum": weightless.elementwise,
    "Multiply": weightless.product,
    "Rescaling": weightless.rescaling,
    "Identity|ActivityRegularization": weightless.identity,
    "GaussianNoise|GaussianDropout|AlphaDropout": weightless.noise,
    "Dropout|SpatialDropout.D": weightless.dropout,
    "(Global)?(Max|Average)Pooling.D|Cropping.D|UpSampling.D": weightless.spatial,
    "ZeroPadding.D": weightless.zero_padding,
    "Concatenate": weightless.concatenate,
    "Permute": weightless.permute,
    "Flatten": weightless.flatten,
    "Reshape": weightless.reshape,
}
# Ops on Keras tensors, in lower case and without underscores, which is how the two versions' names agree.
_OPS: dict[str, Rule] = {
    "|".join(name.replace("_", "") for name in sorted(ACTIVATIONS)): weightless.elementwise,
    "add|subtract|negative|maximum|minimum": weightless.elementwise,
    "divide|truedivide|truediv": weightless.quotient,
    "multiply": weightless.product,
    "softmax|logsoftmax": weightless.across_channels,
    "concat|concatenate": weightless.concatenate,
    "mean|reducemean": weightless.mean,
}


def is_op(layer: Any) -> bool:
    return type(layer).__name__ == "TFOpLambda" or not keras_of(layer, "Layer")


def rule_for(layer: Any) -> Rule | None:
    if not is_built_in(layer):
        return None
    name = type(layer).__name__
    rules = _LAYERS
    if is_op(layer):
        symbol = getattr(layer, "symbol", None) or name
        name = symbol.rpartition(".")[2].replace("_", "").lower()
        rules = _OPS
    return next((rule for pattern, rule in rules.items() if re.fullmatch(pattern, name)), None)
