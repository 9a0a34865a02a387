import h5py
import numpy as np
import pandas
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


def test_it_takes_whatever_fit_takes(keras, tmp_path):
    class Batches(keras.utils.Sequence):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]

    model = keras.Sequential([keras.Input([3]), norm := keras.layers.BatchNormalization()])
    with h5py.File(tmp_path / "x.h5", "w") as file:
        arrays = [X, X.astype("float64"), (X, Y), X.tolist(), tf.constant(X), pandas.DataFrame(X)]
        arrays.append(file.create_dataset("x", data=X))
        batches = [
            Batches(),
            (batch for batch in [(X[:5], Y[:5]), (X[5:], Y[5:])]),
            [X[:4], X[4:]],
            list(DATA),
        ]
        for data in [*arrays, *batches, lambda context: DATA]:
            with recalibrated_batch_norm(model, data, batch_size=4):
                assert_close(values(norm.weights[2:]), [X.mean(0), X.var(0)], 2e-5)


def test_arrays_for_several_inputs(keras):
    inputs, norm = [keras.Input([3], name="z"), keras.Input([2], name="a")], keras.layers.BatchNormalization()
    model, joined = keras.Model(inputs, norm(keras.layers.Concatenate()(inputs))), np.hstack([X, Y])
    for data in ([X, Y], (X, Y), ([X, Y], Y), {"z": X, "a": Y}, [((X, Y), Y)]):
        with recalibrated_batch_norm(model, data):
            assert_close(values(norm.weights[2:]), [joined.mean(0), joined.var(0)], 2e-5)
    with pytest.raises(ValueError, match="same number of rows"), recalibrated_batch_norm(model, [X, Y[:3]]):
        pass
