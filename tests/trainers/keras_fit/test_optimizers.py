"""The optimizer is built, started and finished as under `model.fit`."""

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep._compat.tracing import is_traced_for_xla
from tests import toy
from tests.trainers.keras_fit import scripts
from tests.trainers.keras_fit.scripts import X, Y, assert_as_model_fit, compiled, dense
from tests.trainers.keras_fit.test_drawn_scripts import network

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")
ROWS = {"x": X, "y": X[:, :1], "batch_size": 8}


def with_a_spare_head(keras, seed=0):
    (model := network(keras, "spare head", seed))(X)
    model.compile(keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5), "mse")
    return model


def test_a_weight_with_no_gradient_has_its_slots(keras):
    ours, theirs = (
        assert_as_model_fit(lambda: with_a_spare_head(keras), lambda: ROWS),
        with_a_spare_head(keras),
    )
    theirs.fit(**ROWS, epochs=3, shuffle=False, verbose=0)
    for own, other in zip(ours.optimizer.variables, theirs.optimizer.variables, strict=True):
        np.testing.assert_array_equal(own.numpy(), other.numpy())


@pytest.mark.filterwarnings("error:The optimizer has changed")
def test_a_run_that_was_stored_without_those_slots_goes_on(keras, tmp_path):
    def fit(directory, epochs, seed, builds=False):
        (model := network(keras, "spare head", seed))(X)
        model.compile(keras.optimizers.Adam(0.05), "mse")
        if builds:
            model.optimizer.build(model.head.trainable_weights)
        sk.fit(model, **ROWS, epochs=epochs, seed=0, verbose=0, model_dir=tmp_path / directory)
        return model

    fit("stored", 1, 0, builds=True)
    scripts.assert_same_weights(fit("stored", 3, 4), fit("unbroken", 3, 0))


OPTIMIZERS = {
    "its own average": lambda keras: keras.optimizers.SGD(0.01, use_ema=True),
    "schedule-free": lambda keras: keras.optimizers.ScheduleFreeAdamW(0.01),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("start", ["zeros", "glorot_uniform"])
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_it_starts_from_the_weights_that_a_callback_loads(keras, kind, start, tmp_path):
    if keras is not keras3 and kind == "schedule-free":
        pytest.skip("tf_keras has none.")

    def model():
        built = keras.Sequential(
            [keras.Input((toy.FEATURES,)), keras.layers.Dense(1, kernel_initializer=start)]
        )
        built.compile(OPTIMIZERS[kind](keras), "mse")
        return built

    (trained := model()).fit(**ROWS, epochs=3, verbose=0)
    trained.save_weights(path := tmp_path / "start.weights.h5")

    class Load(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.load_weights(path) if keras is keras3 else self.model.set_weights(
                trained.get_weights()
            )

    (theirs := model()).set_weights(trained.get_weights())
    theirs.optimizer.build(theirs.trainable_weights)  # In a trace, schedule-free Adam's copy goes wrong.
    theirs.fit(**ROWS, shuffle=False, verbose=0)
    sk.fit(ours := model(), **ROWS, shuffle=False, verbose=0, callbacks=[Load()])
    scripts.assert_same_weights(ours, theirs, 1e-6)


def test_our_average_starts_from_the_weights_that_a_callback_loads(keras):
    class Load(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.set_weights(toy.model(keras, seed=7).get_weights())

    def fit(seed, *callbacks):
        optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.SGD(0.1), dynamic_decay=False)
        sk.fit(model := compiled(keras, seed=seed, optimizer=optimizer), X, Y, 8, 1, 0, callbacks, seed=0)
        return model

    scripts.assert_same_weights(fit(0, Load()), fit(7))


def test_an_override_of_finalize_has_the_last_word(keras):
    class Rounding(keras.optimizers.SGD):
        def finalize_variable_values(self, variables):
            for variable in variables:
                variable.assign(tf.round(variable * 4) / 4)

    model = assert_as_model_fit(lambda: compiled(keras, optimizer=Rounding(0.1)), lambda: {"x": X, "y": Y})
    assert not (model.get_weights()[0] * 4 % 1).any()


def test_the_compiled_optimizer_is_finished_beside_a_second_one(keras):
    class WithAGain(keras.Sequential):
        def train_step(self, batch):
            self.other.apply_gradients([(tf.ones([]), self.gain)])
            return super().train_step(batch)

    def model():
        built = WithAGain([keras.Input((toy.FEATURES,)), dense(keras, 1, 1)])
        built.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9), "mse")
        vars(built)["other"] = keras.optimizers.SGD(0.1)
        built.gain = built.add_weight(shape=(), initializer="ones", trainable=False, name="gain")
        if keras is keras3:
            built.other.build([built.gain])
        return built

    options = {**ROWS, "shuffle": False, "verbose": 0}
    (theirs := model()).fit(**options)
    sk.fit(ours := model(), **options)
    scripts.assert_same_weights(ours, theirs)


def test_a_table_under_xla(keras):
    def model():
        (built := network(keras, "table", 0)).compile("rmsprop", "mse", jit_compile=True)
        return built

    assert_as_model_fit(model, lambda: {**ROWS, "x": abs(2 * X).astype("int32")}, 1e-5)


def test_validation_runs_under_xla_too(keras):
    class Noting(keras.Sequential):
        def test_step(self, batch):
            return {**super().test_step(batch), "compiled": tf.constant(float(is_traced_for_xla()))}

    (model := Noting([keras.Input((toy.FEATURES,)), dense(keras, 1, 1)])).compile(
        "sgd", "mse", jit_compile=True
    )
    assert sk.fit(model, **ROWS, validation_split=0.25, verbose=0).history["val_compiled"] == [1]
