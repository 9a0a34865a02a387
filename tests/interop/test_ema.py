"""The wrapper beside Model Garden's own."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from official.modeling import optimization as garden

from stationkeep.optimization import ExponentialMovingAverage


def start(wrapper, **options):
    model = tf_keras.Sequential([tf_keras.Input([3]), tf_keras.layers.Dense(2, kernel_initializer="ones")])
    ema = wrapper(tf_keras.optimizers.legacy.Adam(0.1), **options)
    ema.shadow_copy(model)
    return model, ema


def train(model, ema, steps):
    for _ in range(steps):
        ema.apply_gradients([(tf.cos(weight), weight) for weight in model.weights])


def state(model, ema):
    variables = [*model.weights, *(ema.get_slot(weight, "average") for weight in model.weights)]
    return np.concatenate([variable.numpy().ravel() for variable in variables])


@pytest.mark.parametrize("dynamic_decay", [True, False])
def test_the_decay_is_model_gardens(dynamic_decay):
    options = garden.EMAConfig(average_decay=0.4, start_step=3, dynamic_decay=dynamic_decay).as_dict()
    runs = [
        start(wrapper, **options) for wrapper in (garden.ExponentialMovingAverage, ExponentialMovingAverage)
    ]
    for _ in range(12):
        for run in runs:
            train(*run, 1)
        np.testing.assert_allclose(state(*runs[1]), state(*runs[0]), atol=1e-6)


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        (garden.ExponentialMovingAverage, ExponentialMovingAverage),
        (ExponentialMovingAverage, garden.ExponentialMovingAverage),
    ],
)
def test_each_resumes_from_the_others_checkpoint(writer, reader, tmp_path):
    model, ema = start(writer)
    train(model, ema, 4)
    path = tf.train.Checkpoint(model=model, optimizer=ema).write(str(tmp_path / "c"))
    twin, restored = start(reader)
    status = tf.train.Checkpoint(model=twin, optimizer=restored).read(path)
    np.testing.assert_array_equal(state(twin, restored), state(model, ema))
    train(model, ema, 3)
    train(twin, restored, 3)
    status.assert_consumed()
    np.testing.assert_allclose(state(twin, restored), state(model, ema), atol=1e-6)
