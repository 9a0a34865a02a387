"""`EMACheckpointing` with Model Garden's optimizer, under Orbit's own controller."""

import numpy as np
import orbit
import pytest
import tensorflow as tf
import tf_keras
from official.modeling import optimization as garden

from stationkeep import actions


class Evaluator(orbit.AbstractEvaluator):
    def evaluate(self, num_steps):
        return {}


def build():
    return tf_keras.Sequential([tf_keras.Input([30]), tf_keras.layers.Dense(20)])


def test_model_gardens_averages_are_exported_and_its_weights_keep_their_bits(tmp_path):
    model, optimizer = build(), garden.ExponentialMovingAverage(tf_keras.optimizers.legacy.Adam(0.1))
    action = actions.EMACheckpointing(
        tmp_path, optimizer, tf.train.Checkpoint(model=model, optimizer=optimizer)
    )
    with pytest.raises(ValueError, match="shadow_copy"):
        action({})
    optimizer.shadow_copy(model)
    for _ in range(3):
        optimizer.apply_gradients([(tf.cos(weight), weight) for weight in model.weights])
    before = model.get_weights()
    orbit.Controller(evaluator=Evaluator(), global_step=optimizer.iterations, eval_actions=[action]).evaluate(
        1
    )

    prefix = tf.train.latest_checkpoint(tmp_path / "ema_checkpoints")
    assert prefix.endswith("average_weights-3")
    tf.train.Checkpoint(model=(loaded := build())).read(prefix).expect_partial()
    for weight, live, export in zip(model.weights, before, loaded.get_weights(), strict=True):
        np.testing.assert_array_equal(weight, live)
        np.testing.assert_array_equal(export, optimizer.get_slot(weight, "average"))
        assert not np.array_equal(export, live)
