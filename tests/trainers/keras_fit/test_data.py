"""`sk.fit` takes the data that `model.fit` takes, and reads it as that does."""

import multiprocessing
import os
import signal

import h5py
import keras as keras3
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import toy
from tests.trainers.keras_fit import scripts
from tests.trainers.keras_fit.scripts import X, Y, assert_as_model_fit, compiled, dense, indexed


def linear(keras, *layers):
    (model := keras.Sequential([*layers, dense(keras, 1, 1)])).compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    "kind", [indexed, lambda keras, x, y: scripts.generator(x, y)], ids=["indexed", "generator"]
)
def test_float64_batches(keras, kind):
    def model():
        small = keras.layers.Lambda(
            lambda x: tf.cast(tf.cast(x, "float64") - 1e7, "float32"), dtype="float64"
        )
        return linear(keras, keras.Input((toy.FEATURES,), dtype="float64"), small)

    x = X.astype("float64") + 1e7
    assert_as_model_fit(model, lambda: {"x": kind(keras, x, X[:, :1]), "steps_per_epoch": 6}, 1e-6)


def test_class_weights_for_indexed_batches(keras):
    weights = {0: 1.0, 1: 2.0, 2: 0.5}
    assert_as_model_fit(lambda: compiled(keras), lambda: {"x": indexed(keras), "class_weight": weights})


def test_keras3_each_outputs_loss_counts_by_rows():
    inputs = keras3.Input([toy.FEATURES])
    model = keras3.Model(inputs, {name: dense(keras3, 1, 1, name=name)(inputs) for name in "ab"})
    model.compile(keras3.optimizers.SGD(0.0), {"a": "mse", "b": "mae"})
    y = dict.fromkeys("ab", X[:, :1])
    logs = sk.fit(model, X, y, 20, verbose=0, validation_data=(X, y)).history
    error = model(X)["a"].numpy() - y["a"]
    for prefix in ("", "val_"):
        found = logs[f"{prefix}a_loss"] + logs[f"{prefix}b_loss"]
        assert found == pytest.approx([np.mean(error**2), np.mean(abs(error))], rel=1e-5)


@pytest.mark.skipif(keras3.__version__.startswith("3.10."), reason="It traces for the declared shapes.")
def test_keras3_builds_a_model_on_data_of_undeclared_shapes():
    def data():
        rows = scripts.dataset(X, X[:, :1])
        return rows.map(lambda x, y: tuple(tf.numpy_function(lambda *both: both, [x, y], ["float32"] * 2)))

    assert_as_model_fit(lambda: linear(keras3), lambda: {"x": data(), "validation_data": data()}, 1e-6)


def test_keras3_a_layer_may_read_the_number_of_rows_where_all_batches_have_it():
    class Flat(keras3.layers.Layer):
        def call(self, x):
            return tf.reshape(x, [x.shape[0], 6])

    def model():
        (built := linear(keras3, Flat()))(X[:8])
        return built

    ours, theirs = model(), model()
    sk.fit(ours, scripts.dataset(X[:40], X[:40, :1]).filter(lambda *_: True), verbose=0)
    for start in range(0, 40, 8):
        theirs.train_on_batch(X[start : start + 8], X[start : start + 8, :1])
    scripts.assert_same_weights(ours, theirs, 1e-6)


@pytest.mark.parametrize("shuffle", [False, True, "batch"])
def test_an_array_on_disk_is_read_a_batch_at_a_time(keras, shuffle, tmp_path, monkeypatch):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"], file["y"] = X.astype("float64"), Y
    sizes, read = [], h5py.Dataset.__getitem__

    def noting(self, *given, **named):
        rows = read(self, *given, **named)
        sizes.append(len(rows) * (rows.ndim > 1))
        return rows

    monkeypatch.setattr(h5py.Dataset, "__getitem__", noting)
    monkeypatch.setattr(h5py.Dataset, "__array__", lambda self, *_, **__: self[:])
    options = {"batch_size": 8, "epochs": 2, "verbose": 0, "shuffle": shuffle, "seed": 1}
    with h5py.File(tmp_path / "rows.h5") as file:
        sk.fit(ours := compiled(keras), file["x"], file["y"], **options)
    sk.fit(theirs := compiled(keras), X, Y, **options)
    scripts.assert_same_weights(ours, theirs)
    assert max(sizes) == 8


def test_keras3_workers_outlast_a_signal_to_the_whole_job(tmp_path):
    class Scheduler(keras3.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1 and not told:
                told.extend(child.pid for child in multiprocessing.active_children())
                for process in (*told, os.getpid()):
                    os.kill(process, signal.SIGUSR1)

    def fit():
        data = indexed(keras3, workers=2, use_multiprocessing=True, max_queue_size=1)
        options = {"callbacks": [Scheduler(), Alive()], "signals": [signal.SIGUSR1], "model_dir": tmp_path}
        return sk.fit(compiled(keras3), data, epochs=2, verbose=0, **options).result.outcome

    class Alive(keras3.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            for child in multiprocessing.active_children():
                child.join(0.1)
            alive.append(len(multiprocessing.active_children()))

    told, alive = [], []
    assert fit() == "paused" and len(told) == 2 and set(alive) == {2}
    assert fit() == "completed"


def test_keras3_limits_for_a_quick_trial():
    keras3.config.set_max_epochs(2)
    keras3.config.set_max_steps_per_epoch(3)
    try:
        with pytest.warns(UserWarning, match="Limiting"):
            given = {"x": X, "y": Y, "batch_size": 4, "validation_data": (X[:12], Y[:12])}
            assert assert_as_model_fit(lambda: compiled(keras3), lambda: given).history.result.step == 6
    finally:
        keras3.config.set_max_epochs(None)
        keras3.config.set_max_steps_per_epoch(None)


@pytest.mark.parametrize("rows", [40, 44])
def test_arrays_that_are_read_in_place_give_the_batches_of_model_fit(rows, monkeypatch):
    monkeypatch.setattr("stationkeep.trainers.keras_fit.data._LARGEST_COPIED_BYTES", 0)
    monkeypatch.setattr("stationkeep.data.sources.array_source._BYTES_PER_READ", 2 * X[:8].nbytes)
    assert_as_model_fit(lambda: compiled(keras3), lambda: {"x": X[:rows], "y": Y[:rows], "batch_size": 8})
