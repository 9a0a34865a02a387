"""The three optimizer families, and small models to train with them."""

import dataclasses
import functools

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from stationkeep.optimization import ExponentialMovingAverage
from tests import toy

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = np.random.default_rng(1).normal(size=(8, 2)).astype("float32")


@dataclasses.dataclass
class Family:
    keras: object
    optimizers: object

    def model(self, *middle, **dense):
        layers = self.keras.layers
        model = self.keras.Sequential([self.keras.Input([3]), layers.Dense(2, **dense), *middle])
        model.layers[0].set_weights([X[:3, :2], Y[0]])
        return model

    def variable(self, value, dtype="float32"):
        if self.keras is keras3:
            return keras3.Variable(np.array(value), dtype=dtype)
        return tf.Variable(value, dtype=dtype)

    def nest(self, order, optimizer, **options):
        """Wraps `optimizer` in the layers of `order`, such as "ema(scale)", from the inside out."""
        for layer in reversed(order.rstrip(")").split("(")):
            if layer == "ema":
                optimizer = ExponentialMovingAverage(optimizer, **options)
            elif layer == "scale":
                scaler = self.keras.mixed_precision.LossScaleOptimizer
                optimizer = scaler(optimizer, initial_scale=8.0, dynamic_growth_steps=2)
        return optimizer


LEGACY = Family(tf_keras, tf_keras.optimizers.legacy)
TF_KERAS = Family(tf_keras, tf_keras.optimizers)
KERAS3 = Family(keras3, keras3.optimizers)
each_family = pytest.mark.parametrize(
    "family", [LEGACY, TF_KERAS, KERAS3], ids=["legacy", "tf_keras", "keras3"]
)
each_nesting = pytest.mark.parametrize("order", ["ema(scale)", "scale(ema)"])


@functools.cache
def mirrored(count=2):
    return toy.mirrored([f"CPU:{index}" for index in range(count)])


def values(variables):
    return [np.array(variable.numpy()) for variable in variables]


def averages(ema, model, name=None):
    with ema.averaged_weights(name):
        return values(model.weights)


def push(optimizer, variables, gradient=1.0):
    """One update with a constant gradient."""
    optimizer.apply_gradients([(tf.fill(v.shape, tf.cast(gradient, v.dtype)), v) for v in variables])


def assert_same(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        assert left.dtype == right.dtype and left.tobytes() == right.tobytes(), (left, right)


def assert_close(actual, expected, tolerance=1e-6):
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=tolerance, atol=tolerance)
