"""Planted faults. Each strikes at step 3 unless it says otherwise, in batches of 8 rows."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tests import toy

FEATURES = 4


def batches(change=None, step=3, steps=6, named=False):
    """Of positive features. `change(x, y)` edits that step's arrays."""
    random = np.random.default_rng(0)
    x = random.uniform(0.5, 1.5, (steps, 8, FEATURES)).astype("float32")
    y = x.sum(-1, keepdims=True) / 4
    if change:
        change(x[step - 1], y[step - 1])
    inputs = {"price": x[..., :1], "size": x[..., 1:]} if named else x
    return toy.untuned(tf.data.Dataset.from_tensor_slices((inputs, y)))


def in_x(value, *rows, column=0):
    return lambda x, y: x.__setitem__((list(rows), column), value)


def in_y(value, *rows):
    return lambda x, y: y.__setitem__(list(rows), value)


def both(*changes):
    return lambda x, y: [change(x, y) for change in changes]


def dense(keras, units, name, value=0.25, **options):
    return keras.layers.Dense(
        units, kernel_initializer=keras.initializers.Constant(value), name=name, **options
    )


def op(keras, name, function):
    return type("Op", (keras.layers.Layer,), {"call": lambda self, x: function(x)})(name=name)


def scale(keras):
    """It keeps a zero a zero, and has a weight for the gradient to reach."""
    return keras.layers.Dense(
        FEATURES, kernel_initializer="identity", use_bias=False, name="scale", trainable=True
    )


def sequential(*middle):
    def build(keras):
        return keras.Sequential(
            [keras.Input((FEATURES,)), *(make(keras) for make in middle), dense(keras, 1, "out")]
        )

    return build


def named_inputs(keras):
    inputs = {"price": keras.Input((1,), name="price"), "size": keras.Input((FEATURES - 1,), name="size")}
    joined = keras.layers.Concatenate()(list(inputs.values()))
    return keras.Model(inputs, dense(keras, 1, "out")(keras.layers.BatchNormalization()(joined)))


def nested(keras):
    inner = keras.Sequential([keras.Input((FEATURES,)), op(keras, "inner_log", tf.math.log)], name="block")
    x = keras.Input((FEATURES,))
    return keras.Model(x, dense(keras, 1, "out")(keras.layers.BatchNormalization()(inner(x))))


def residual(keras):
    x = keras.Input((FEATURES,))
    h = scale(keras)(x)
    return keras.Model(
        x, dense(keras, 1, "out")(keras.layers.Add(name="sum")([op(keras, "root", tf.sqrt)(h), h]))
    )


def subclassed(function, in_a_layer=True):
    def build(keras):
        class Block(keras.layers.Layer):
            def __init__(self):
                super().__init__(name="block")
                self.scale = scale(keras)
                self.function = op(keras, "inside", function) if in_a_layer else function

            def call(self, x):
                return self.function(self.scale(x))

        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.block, self.out = Block(), dense(keras, 1, "out")

            def call(self, x):
                return self.out(self.block(x))

        return Net()

    return build


def two_outputs(keras):
    x = keras.Input((FEATURES,))
    return keras.Model(
        x, {"mean": dense(keras, 1, "mean")(x), "rate": dense(keras, 1, "rate", use_bias=False)(x)}
    )


def attention_mask(keras):
    """Minus infinity on purpose, ahead of the real fault."""
    masked = op(keras, "mask", lambda x: tf.where([True, True, True, False], x, -np.inf))
    x = keras.Input((FEATURES,))
    weights = op(keras, "softmax", tf.nn.softmax)(masked(x))
    return keras.Model(
        x, dense(keras, 1, "out")(op(keras, "log", lambda x: tf.math.log(x[0]) * x[1])([x, weights]))
    )


def squared(y, prediction):
    return tf.reduce_mean((y - prediction) ** 2, -1)


def masking_nans(y, prediction):
    known = ~tf.math.is_nan(y)
    return tf.reduce_mean(tf.where(known, prediction - tf.where(known, y, 0.0), 0.0) ** 2, -1)


def log_likelihood(y, prediction):
    return -tf.reduce_mean(y * tf.math.log(prediction), -1)


def batch_norm(keras):
    return keras.layers.BatchNormalization(name="norm")


def logarithm(keras):
    return op(keras, "log", tf.math.log)


@dataclasses.dataclass
class Fault:
    expected: tuple
    model: Callable
    change: Callable
    loss: object = squared
    named: bool = False
    rate: float = 0.0
    step: int = 3


ALL = slice(None)
FAULTS = {
    "a NaN feature": Fault(("input", "0", [3]), sequential(), in_x(np.nan, 3)),
    "an infinite one before BatchNorm": Fault(("input", "0", [1, 6]), sequential(batch_norm), in_x(np.inf, 1, 6)),
    "one of two inputs": Fault(("input", "price", [3, 7]), named_inputs, in_x(np.nan, 3, 7), named=True),
    "the other": Fault(("input", "size", [0]), named_inputs, in_x(np.nan, 0, column=2), named=True),
    "a NaN label": Fault(("label", "1", [5]), subclassed(tf.abs), in_y(np.nan, 5)),
    "an infinite label among masked ones": Fault(
        ("label", "1", [4]), sequential(), both(in_y(np.nan, 0, 2), in_y(np.inf, 4)), masking_nans
    ),
    "a NaN feature beside masked labels": Fault(
        ("input", "0", [6]), sequential(), both(in_y(np.nan, 0, 2), in_x(np.nan, 6)), masking_nans
    ),
    "a log beside masked labels": Fault(
        ("activation", "log", [7]), sequential(logarithm), both(in_y(np.nan, 0), in_x(-1, 7)), masking_nans
    ),
    "a log of zero": Fault(("activation", "log", [2]), sequential(logarithm, batch_norm), in_x(0, 2)),
    "in a nested model": Fault(("activation", "inner_log", [4]), nested, in_x(-1, 4)),
    "in a subclassed model": Fault(("activation", "inside", [0, 5]), subclassed(tf.exp), in_x(200, 0, 5)),
    "a bare op in a layer": Fault(("activation", "block", [1]), subclassed(tf.math.log, False), in_x(-1, 1)),
    "a row that overflows BatchNorm": Fault(
        ("activation", "norm", [6]), sequential(batch_norm), in_x(3e38, 6, column=ALL)
    ),
    "behind an attention mask": Fault(("activation", "log", [5]), attention_mask, in_x(-1, 5)),
    "a log of zero in the loss": Fault(
        ("loss", "out", [2]), sequential(), in_x(0, 2, column=ALL), log_likelihood
    ),
    "in one output's loss": Fault(
        ("loss", "rate", [7]), two_outputs, in_x(0, 7, column=ALL),
        lambda y, p: squared(y, p["mean"]) + log_likelihood(y, p["rate"]),
    ),
    "a root at zero": Fault(("gradient", "root", [3]), sequential(scale, lambda k: op(k, "root", tf.sqrt)), in_x(0, 3)),
    "beside a residual connection": Fault(("gradient", "root", [6]), residual, in_x(0, 6)),
    "a bare root in a layer": Fault(("gradient", "block", [2]), subclassed(tf.sqrt, False), in_x(0, 2)),
    "a root in the loss": Fault(
        ("gradient", "out", [4]), sequential(), in_x(0, 4, column=ALL), lambda y, p: tf.sqrt(p[:, 0])
    ),
    "an update that overflows": Fault(("update", "out/kernel", []), sequential(), in_y(1e18, 1), rate=1e25),
}  # fmt: skip
