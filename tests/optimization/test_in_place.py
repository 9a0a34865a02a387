"""The newer optimizers' updates through TensorFlow's in-place kernels, against the same optimizer left alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from stationkeep.optimization.adapters import adapt
from tests.optimization.families import assert_same, values

SHAPES = [(67, 33), (5,), ()]
DESCENT, OVER_ROOT = "ResourceApplyGradientDescent", "ResourceApplyAdagradV2"


class ChangesWhatItRead(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        squares = self._velocities[self._get_variable_index(variable)]
        step = gradient / (tf.sqrt(squares) + 0.5)
        self.assign_add(squares, tf.square(gradient))
        self.assign_sub(variable, step)


class AddsItsOwnWay(keras.optimizers.SGD):
    def assign_sub(self, variable, value):
        super().assign_sub(variable, tf.round(value * 64) / 64)


def trained(make, apply, dtype):
    """Every variable after five updates, and the operations of one."""
    random = np.random.default_rng(0)
    optimizer = make()
    variable = tf.Variable if isinstance(optimizer, tf_keras.optimizers.Optimizer) else keras.Variable
    variables = [variable(tf.constant(random.normal(size=shape), dtype), dtype=dtype) for shape in SHAPES]
    optimizer.build(variables)
    step = tf.function(lambda grads: apply(optimizer, list(zip(grads, variables, strict=True))))
    for _ in range(5):
        step(gradients := [tf.constant(random.normal(size=shape), dtype) for shape in SHAPES])
    operations = {op.type for op in step.get_concrete_function(gradients).graph.get_operations()}
    return values([*variables, *optimizer.variables]), operations & {DESCENT, OVER_ROOT}


@pytest.mark.parametrize(
    ("make", "dtype", "kernels"),
    [
        (keras.optimizers.Adam, "float32", {DESCENT, OVER_ROOT}),
        (keras.optimizers.Adam, "float64", {DESCENT, OVER_ROOT}),
        (keras.optimizers.Adam, "bfloat16", set()),
        (lambda: keras.optimizers.AdamW(amsgrad=True, clipnorm=1.0), "float32", {DESCENT, OVER_ROOT}),
        (keras.optimizers.Nadam, "float32", {DESCENT}),
        (keras.optimizers.SGD, "float32", {DESCENT}),
        (keras.optimizers.Lion, "float32", {DESCENT}),
        (keras.optimizers.RMSprop, "float32", set()),
        (tf_keras.optimizers.Adam, "float32", {DESCENT, OVER_ROOT}),
        (tf_keras.optimizers.Adam, "float64", {DESCENT, OVER_ROOT}),
        (lambda: tf_keras.optimizers.AdamW(amsgrad=True, clipnorm=1.0), "float32", {DESCENT, OVER_ROOT}),
        (tf_keras.optimizers.Nadam, "float32", {DESCENT}),
        (tf_keras.optimizers.SGD, "float32", set()),
        (tf_keras.optimizers.Lion, "float32", {DESCENT}),
        (ChangesWhatItRead, "float32", set()),
        (AddsItsOwnWay, "float32", set()),
    ],
)
def test_the_kernels_change_no_bit(make, dtype, kernels):
    expected, none = trained(
        make, lambda optimizer, pairs: (optimizer.apply_gradients(pairs), None)[1], dtype
    )
    actual, used = trained(make, lambda optimizer, pairs: adapt(optimizer).apply(pairs), dtype)
    assert_same(actual, expected)
    assert (none, used) == (set(), kernels)
