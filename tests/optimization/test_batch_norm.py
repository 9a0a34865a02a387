import numpy as np
import pytest
import tensorflow as tf

from stationkeep.optimization import ExponentialMovingAverage, recalibrated_batch_norm
from tests.optimization.families import (
    KERAS3,
    TF_KERAS,
    X,
    Y,
    assert_close,
    assert_same,
    mirrored,
    push,
    values,
)

DATA = tf.data.Dataset.from_tensor_slices((X, Y)).batch(5)  # The last batch is short.


@pytest.mark.parametrize(("family", "replicas"), [(TF_KERAS, 2), (KERAS3, 2), (KERAS3, 1)])
def test_statistics_fit_the_averaged_weights_and_are_put_back(family, replicas):
    layers = family.keras.layers
    with (mirrored() if replicas == 2 else tf.distribute.get_strategy()).scope():
        norm, frozen = layers.BatchNormalization(), layers.BatchNormalization(trainable=False)
        model = family.model(norm, layers.Dropout(0.5), frozen)
        ema = ExponentialMovingAverage(family.optimizers.SGD(0.5))
        ema.shadow_copy(model)
        tf.function(lambda: tf.distribute.get_strategy().run(lambda: push(ema, model.trainable_weights)))()
    before, untouched = values(model.variables), values(frozen.weights)
    with pytest.raises(ZeroDivisionError), ema.averaged_weights(), recalibrated_batch_norm(model, DATA):
        kernel, bias = values(model.weights[:2])
        inputs = X @ kernel + bias
        assert_close(values(norm.weights[2:]), [inputs.mean(0), inputs.var(0)], 2e-5)
        assert_same(values(frozen.weights), untouched)
        raise ZeroDivisionError
    assert_same(values(model.variables), before)


def test_a_shared_layer_and_one_held_in_inference_mode(keras):
    shared, held = keras.layers.BatchNormalization(momentum=0.9), keras.layers.BatchNormalization()

    class Model(keras.Model):
        def call(self, x, training=False):
            return self.held(
                self.shared(x, training=training) + self.shared(x, training=training), training=False
            )

    model = Model()
    model.shared, model.held = shared, held
    model(X)
    with recalibrated_batch_norm(model, DATA.map(lambda x, y: x).repeat(), steps=2):
        assert_close(values(shared.weights[2:]), [X.mean(0), X.var(0)], 2e-5)
        assert_close(values(held.weights[2:]), [np.zeros(3), np.ones(3)])


def test_bad_input():
    model = KERAS3.model(KERAS3.keras.layers.BatchNormalization())
    for message, arguments in [
        ("endless", (model, DATA.repeat())),
        ("no batches", (model, DATA.take(0))),
        ("no built BatchNormalization", (KERAS3.model(), DATA)),
    ]:
        with pytest.raises(ValueError, match=message), recalibrated_batch_norm(*arguments):
            pass
