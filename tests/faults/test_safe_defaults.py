"""Under default settings, bad rows are told of and wear nothing down, and the model is the one that was scored."""

import re

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.optimization.adapters import adapt
from tests import toy
from tests.faults import ways
from tests.faults.ways import Script
from tests.trainers.keras_fit.scripts import X, Y, assert_same_weights, compiled

IN_ORDER = {"batch_size": 8, "shuffle": False, "verbose": 0}
WAYS = [Script(way, version, actions=(), evaluates=False) for way in ways.WAYS for version in toy.KERAS]


@pytest.mark.parametrize("script", WAYS, ids=lambda each: f"{each.way}-{each.version}")
def test_many_skips_and_a_pruning_schedule_that_is_too_long_are_told(script, tmp_path):
    edits = {"steps": 20, "bad": tuple(range(0, 20, 2)), "actions": ("pruning",)}
    pruning, skips = ways.run(Script(**vars(script) | edits), tmp_path).warnings
    assert "ends at step 30, and this call at step 20, with a sparsity of 0.438" in pruning
    assert skips.startswith("10 of 20 steps were skipped")


def scaled(keras, activation, scale, last="float32"):
    layers = [keras.layers.Dense(6, activation, dtype="mixed_float16"), keras.layers.Dense(1, dtype=last)]
    model = keras.Sequential([keras.Input([toy.FEATURES]), *layers])
    return model, keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.001), initial_scale=scale)


def scale_of(optimizer):
    return float(adapt(optimizer).loss_scale.variable)


@pytest.mark.parametrize("way", ["fit", "trainer"])
@pytest.mark.parametrize("bad", ["input", "label", "infinite label"])
@pytest.mark.filterwarnings("ignore:.*steps were skipped")
def test_bad_rows_leave_the_loss_scale_alone(keras, way, bad):
    (x, y), (model, optimizer) = (X.copy(), X[:, :1].copy()), scaled(keras, "relu", 256.0)
    (x if bad == "input" else y)[20] = np.inf if "infinite" in bad else np.nan
    if way == "fit":
        model.compile(optimizer, "mse")
        result = sk.fit(model, x, y, epochs=10, default_actions=False, **IN_ORDER).result
    else:
        data = tf.data.Dataset.from_tensor_slices((x, y)).batch(8).repeat()
        result = sk.Trainer(model, optimizer=optimizer, loss="mse", train_data=data, progress=False).fit(60)
    assert sum(row["skipped_steps"] for row in result.history) == 10 and scale_of(optimizer) == 256


@pytest.mark.parametrize("has_masked_labels", [False, True])
@pytest.mark.filterwarnings("ignore:.*steps were skipped")
def test_an_overflow_still_lowers_it(keras, has_masked_labels):
    def loss(y, prediction):
        return tf.square(tf.where(tf.math.is_nan(y), tf.zeros_like(y), y) - prediction)

    (model, optimizer), y = scaled(keras, None, 2.0**15, last="mixed_float16"), 8 + X[:, :1]
    y[:: 8 if has_masked_labels else 99] = np.nan if has_masked_labels else 8
    model.compile(optimizer, loss)
    rows = sk.fit(model, X, y, epochs=8, default_actions=False, **IN_ORDER).result.history
    assert 16 <= scale_of(optimizer) < 2**15 and rows[-1]["skipped_steps"] == 0


def test_a_diagnosis_names_the_rows_of_the_arrays_and_stores_none(keras, tmp_path, capsys):
    x = X.copy()
    x[37, 0] = np.nan
    sk.fit(compiled(keras), x, Y, batch_size=8, epochs=2, verbose=2, model_dir=tmp_path)
    assert [event["array_rows"] for event in toy.events(tmp_path, "diagnosis")] == [[37], [37]]
    assert re.search(r"row 37 of input '0' is NaN \(position \d in the batch\)", capsys.readouterr().out)
    assert not any(row.tobytes() in path.read_bytes() for path in tmp_path.rglob("*.*") for row in X)
    assert not (tmp_path / "incidents").exists()


def averaged(keras):
    return compiled(
        keras, optimizer=sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.1), False)
    )


def score(model, y=Y):
    logits = model(X, training=False)
    return float(tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)))


@pytest.mark.parametrize("is_kept", [False, True])
def test_fit_leaves_the_averages_and_goes_on_from_the_live_weights(keras, is_kept, tmp_path):
    options = {"validation_data": (X, Y), "model_dir": tmp_path if is_kept else None, **IN_ORDER}
    logged = sk.fit(model := averaged(keras), X, Y, epochs=2, **options).history["val_loss"][-1]
    assert score(model) == pytest.approx(logged, rel=1e-5)
    with model.optimizer.averaged_weights():
        assert score(model) == pytest.approx(logged, rel=1e-5)
    if is_kept:
        sk.load_weights(live := toy.model(keras), tmp_path)
        assert score(live) != pytest.approx(logged, rel=1e-3)
    sk.fit(model, X, Y, initial_epoch=2, epochs=4, **options)
    sk.fit(unbroken := averaged(keras), X, Y, epochs=4, **options | {"model_dir": None})
    assert_same_weights(model, unbroken)


def test_the_best_weights_that_are_restored_are_the_average_too(keras, tmp_path):
    for _ in range(2):  # The second finds the run finished.
        stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        options = {
            "validation_data": (X, Y[::-1]),
            "callbacks": [stopping],
            "model_dir": tmp_path,
            **IN_ORDER,
        }
        losses = sk.fit(model := averaged(keras), X, Y, epochs=9, **options).history["val_loss"]
        assert score(model, Y[::-1]) == pytest.approx(min(losses), rel=1e-5) != losses[-1]
        with model.optimizer.averaged_weights():
            assert score(model, Y[::-1]) == pytest.approx(min(losses), rel=1e-5)
        for asked in ({"averaged": True}, {"which": "best"}):
            sk.load_weights(loaded := toy.model(keras), tmp_path, **asked)
            assert_same_weights(loaded, model)


def test_a_swap_at_each_epoch_leaves_the_live_weights_and_the_averages_in_their_places(tmp_path):
    def fit(directory, callbacks):
        model = compiled(keras3, optimizer=keras3.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.8))
        sk.fit(model, X, Y, epochs=2, callbacks=callbacks, model_dir=tmp_path / directory, **IN_ORDER)

    fit("swapped", [keras3.callbacks.SwapEMAWeights(swap_on_epoch=True)])
    fit("plain", [])
    for averaged in (False, True):
        for name, model in (models := {name: toy.model(keras3) for name in ("swapped", "plain")}).items():
            sk.load_weights(model, tmp_path / name, averaged=averaged)
        assert_same_weights(*models.values())


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_with_keras_own_average_all_that_acts_on_a_score_gets_its_weights(swap_on_epoch, tmp_path):
    callbacks = [
        keras3.callbacks.SwapEMAWeights(swap_on_epoch),
        keras3.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        keras3.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
    ]
    model = compiled(keras3, optimizer=keras3.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.8))
    options = {
        "callbacks": callbacks,
        "actions": [actions.ExportBest("val_loss", "min")],
        "model_dir": tmp_path,
    }
    losses = sk.fit(model, X, Y, epochs=9, validation_data=(X, Y[::-1]), **options, **IN_ORDER).history[
        "val_loss"
    ]
    sk.load_weights(exported := toy.model(keras3), tmp_path, "best")
    for each in (model, exported, keras3.models.load_model(tmp_path / "best.keras")):
        assert score(each, Y[::-1]) == pytest.approx(min(losses), rel=1e-4)
