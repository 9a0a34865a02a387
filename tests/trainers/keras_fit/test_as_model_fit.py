"""`sk.fit` against `model.fit`: the same weights, history and calls."""

import multiprocessing

import keras as keras3
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
import tf_keras

import stationkeep as sk
from tests import toy
from tests.trainers.keras_fit import scripts
from tests.trainers.keras_fit.scripts import (
    X,
    Y,
    assert_as_model_fit,
    compiled,
    dataset,
    dense,
    generator,
    indexed,
)

WEIGHTS = {0: 1.0, 1: 2.0, 2: 0.5}


DATA = {
    "arrays": lambda k: {"x": X, "y": Y, "batch_size": 8, "validation_split": 0.25, "class_weight": WEIGHTS},
    "tensors": lambda k: {
        "x": tf.constant(X),
        "y": tf.constant(Y),
        "sample_weight": tf.constant(abs(X[:, 0])),
        "validation_data": (X[:10], Y[:10], abs(X[:10, 1])),
        "validation_batch_size": 4,
        "validation_freq": 2,
    },
    "frames": lambda k: {"x": pd.DataFrame(X.astype("float64")), "y": pd.Series(Y), "initial_epoch": 1},
    "arrays in short epochs": lambda k: {"x": X, "y": Y, "batch_size": 8, "steps_per_epoch": 4},
    "a dataset": lambda k: {
        "x": dataset(),
        "validation_data": dataset(),
        "validation_steps": 2,
        "class_weight": WEIGHTS,
    },
    "an endless dataset": lambda k: {
        "x": dataset().repeat(),
        "steps_per_epoch": 4,
        "validation_freq": [1, 3],
        "validation_data": (X, Y),
    },
    "a dataset that runs out": lambda k: {"x": dataset(), "steps_per_epoch": 4},
    "a PyDataset": lambda k: {
        "x": indexed(k),
        "validation_data": indexed(k, X[:8], Y[:8]),
        "class_weight": WEIGHTS,
    },
    "a generator": lambda k: {
        "x": generator(),
        "steps_per_epoch": 4,
        "validation_data": generator(X[:8], Y[:8]),
        "validation_steps": 1,
    },
}


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.filterwarnings("ignore:.*ran out")
def test_every_kind_of_data(keras, kind):
    assert_as_model_fit(
        lambda: compiled(keras),
        lambda: DATA[kind](keras),
    )


@pytest.mark.parametrize("kind", ["threads", "processes", "unknown length"])
def test_these_give_what_the_plain_form_gives(keras, kind):
    """tf_keras itself strays here: its workers call `on_epoch_end` twice, and it counts a step at the data's end."""
    if kind == "unknown length":
        plain = dict.fromkeys(["x", "validation_data"], dataset())
        given = dict.fromkeys(plain, dataset().filter(lambda x, y: True))
    else:
        plain, options = {"x": indexed(keras)}, {"workers": 2, "use_multiprocessing": kind == "processes"}
        given = {"x": indexed(keras, **options)} if keras is keras3 else {"x": indexed(keras), **options}
    theirs, ours, settings = compiled(keras), compiled(keras), {"epochs": 3, "shuffle": False, "verbose": 0}
    scripts.assert_same_history(sk.fit(ours, **given, **settings), theirs.fit(**plain, **settings))
    scripts.assert_same_weights(ours, theirs)
    assert multiprocessing.active_children() == []


def test_several_inputs_and_outputs_with_loss_weights(keras):
    def model():
        inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((4,), name="b", sparse=True)}
        both = dense(keras, 4, 1)(inputs["a"]) + dense(keras, 4, 2)(inputs["b"])
        built = keras.Model(
            inputs, [dense(keras, 1, 3, name="size")(both), dense(keras, 3, 4, name="kind")(both)]
        )
        scores = [["mae"], [keras.metrics.F1Score()]]
        built.compile("rmsprop", ["mse", "categorical_hinge"], loss_weights=[0.3, 2.0], metrics=scores)
        return built

    x = {"a": X[:40, :2], "b": scipy.sparse.csr_matrix(np.maximum(X[:40, 2:], 0))}
    y = [X[:40, 0], np.eye(3, dtype="float32")[Y[:40]]]
    assert_as_model_fit(model, lambda: {"x": x, "y": y, "batch_size": 8}, 1e-6)


@pytest.mark.parametrize(
    "options", [{"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 4}], ids=str
)
def test_what_compile_set(keras, options):
    model = assert_as_model_fit(
        lambda: compiled(keras, **options),
        lambda: {"x": X, "y": Y, "batch_size": 8, "validation_data": (X, Y)},
        2e-5,
    )
    assert not np.array_equal(model.get_weights()[0], toy.model(keras).get_weights()[0])


def test_jit_compile_reaches_the_step(keras):
    class Python(keras.layers.Identity):
        def call(self, x):
            return x + tf.reshape(tf.numpy_function(lambda: np.float32(0), [], tf.float32), [])

    model = keras.Sequential([keras.Input((toy.FEATURES,)), dense(keras, 1, 1), Python()])
    model.compile("sgd", "mse")
    vars(model).update(_jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        sk.fit(model, X, Y, verbose=0)


@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_callbacks_see_the_same_calls_and_logs(keras, steps_per_execution):
    theirs, ours = lists = [], []
    pending = list(lists)
    assert_as_model_fit(
        lambda: compiled(keras, steps_per_execution=steps_per_execution),
        lambda: {
            "x": X,
            "y": Y,
            "batch_size": 8,
            "validation_split": 0.25,
            "callbacks": [scripts.recorder(keras, pending.pop(0))],
        },
    )
    assert len(ours) > 30 and [call[:2] for call in ours] == [call[:2] for call in theirs]
    for (name, _, own), (_, _, other) in zip(ours, theirs, strict=True):
        assert own == pytest.approx(other, rel=1e-6), name


def test_a_warm_up_at_every_batch_and_a_stop_inside_an_epoch(keras):
    class WarmUp(keras.callbacks.Callback):
        count = 0

        def on_train_batch_begin(self, batch, logs=None):
            self.count += 1
            self.model.optimizer.learning_rate = 0.002 * self.count
            self.model.stop_training = self.count == 9

    model = assert_as_model_fit(
        lambda: compiled(keras),
        lambda: {"x": X, "y": Y, "batch_size": 8, "callbacks": [WarmUp()], "validation_data": (X, Y)},
    )
    assert (model.history.result.outcome, model.history.result.step) == ("stopped", 9)


def test_keras_own_callbacks_leave_the_loops_long(keras, tmp_path, monkeypatch):
    from stationkeep.step.train_loop import TrainLoop

    lengths, call = [], TrainLoop.__call__
    monkeypatch.setattr(
        TrainLoop, "__call__", lambda self, n, is_new: lengths.append(n) or call(self, n, is_new=is_new)
    )

    def arguments():
        callbacks = [
            keras.callbacks.ModelCheckpoint(str(tmp_path / "best.keras"), save_best_only=True),
            keras.callbacks.EarlyStopping(patience=2, min_delta=1.0, restore_best_weights=True),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.01 / (epoch + 1)),
            keras.callbacks.TensorBoard(str(tmp_path / "board"), write_graph=False),
            keras.callbacks.TerminateOnNaN(),
        ]
        return {
            "x": X,
            "y": Y,
            "batch_size": 8,
            "validation_data": (X, Y),
            "callbacks": callbacks,
            "epochs": 9,
        }

    assert_as_model_fit(lambda: compiled(keras), arguments)
    assert lengths == [6, 6, 6]


@pytest.mark.parametrize("make", [scripts.gan, scripts.vae])
@pytest.mark.filterwarnings("error::UserWarning:stationkeep|tests")
def test_a_models_own_step(keras, make):
    validation = {"validation_data": dataset().map(lambda x, y: x)} if make is scripts.vae else {}
    assert_as_model_fit(lambda: make(keras), lambda: {"x": X, "batch_size": 8, **validation})


def test_an_own_compute_loss_and_an_unbuilt_model(keras):
    class Penalized(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = dense(keras, 1, 1)

        def call(self, x):
            return self.head(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, **_):
            return super().compute_loss(x, y, y_pred, sample_weight) + tf.reduce_sum(self.head.kernel**2)

    def model():
        (built := Penalized()).compile("sgd", "mse")
        return built

    assert_as_model_fit(model, lambda: {"x": indexed(keras)})


def test_it_ends_with_the_optimizers_own_average_and_goes_on_as_keras_does(keras, tmp_path):
    make = lambda: compiled(keras, optimizer=keras.optimizers.Adam(0.01, use_ema=True))  # noqa: E731
    arguments = {"x": X, "y": Y, "batch_size": 8, "validation_split": 0.25}
    ours, theirs = assert_as_model_fit(make, lambda: arguments), make()
    theirs.fit(**arguments, epochs=3, shuffle=False, verbose=0)
    for model in (ours, theirs):
        model.fit(X, Y, shuffle=False, verbose=0)
    scripts.assert_same_weights(ours, theirs)
    assert ours.evaluate(X, Y, verbose=0) == theirs.evaluate(X, Y, verbose=0)
    ours.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predict(X, verbose=0), theirs.predict(X, verbose=0))


def test_an_override_of_fit_keeps_its_behaviour(keras, tmp_path):
    class Doubling(keras.Sequential):
        def fit(self, x, y=None, batch_size=4, factor=1, **kwargs):
            return super().fit(x * factor, y, batch_size, **kwargs)

    def model():
        (built := Doubling([keras.Input((toy.FEATURES,)), dense(keras, 1, 1)])).compile("sgd", "mse")
        return built

    ours = assert_as_model_fit(model, lambda: {"x": X, "y": Y, "factor": 2}, model_dir=tmp_path)
    assert ours.history.result.step == 33 and not hasattr(ours.fit(X, Y, verbose=0), "result")


def test_a_keras_hub_task_applies_its_preprocessor(tmp_path):
    hub = toy.keras_hub()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]

    def task():
        keras3.utils.set_random_seed(0)
        tokens = hub.models.BertTextClassifierPreprocessor(
            hub.tokenizers.BertTokenizer(words), sequence_length=6
        )
        backbone = hub.models.BertBackbone(len(words), 1, 2, 8, 8, max_sequence_length=6)
        return hub.models.BertTextClassifier(backbone, num_classes=2, preprocessor=tokens)

    x, y = tf.constant(["good film", "bad film", "good", "bad bad"] * 2), np.array([1, 0, 1, 0] * 2)
    try:
        assert_as_model_fit(
            task,
            lambda: {"x": x, "y": y, "batch_size": 4, "validation_split": 0.25},
            1e-6,
            model_dir=tmp_path,
        )
    finally:
        tf.random.set_seed(None)


def test_a_step_without_an_optimizer_runs_and_says_what_is_not_covered(keras):
    class ByHand(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(batch[0])[:, 0] - tf.cast(batch[1], "float32")) ** 2)
            for weight, gradient in zip(self.weights, tape.gradient(loss, self.weights), strict=True):
                weight.assign_sub(0.1 * gradient)
            return {"loss": loss}

    def model():
        (built := ByHand([keras.Input((toy.FEATURES,)), dense(keras, 1, 1)])).compile()
        return built

    with pytest.warns(UserWarning, match="changes 2 trainable variables.*not skipped") as caught:
        assert_as_model_fit(model, lambda: {"x": X, "y": Y, "batch_size": 8})
    assert len(caught) == 1


def test_an_update_inside_a_condition_runs_too(keras):
    class Sometimes(keras.Sequential):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(batch[0]) ** 2)
            pairs = list(zip(tape.gradient(loss, self.weights), self.weights, strict=True))
            tf.cond(batch[1][0] > 0, lambda: (self.optimizer.apply_gradients(pairs), 0)[1], lambda: 0)
            return {"loss": loss}

    def model():
        (built := Sometimes([keras.Input((toy.FEATURES,)), dense(keras, 1, 1)])).compile("adam")
        built.optimizer.build(built.weights)
        return built

    with pytest.warns(UserWarning, match="inside a `tf.cond`"):
        assert_as_model_fit(model, lambda: {"x": X, "y": Y, "batch_size": 8})


@pytest.mark.parametrize("verbose", [0, 1, 2])
def test_verbose(keras, verbose, capsys):
    sk.fit(compiled(keras), X, Y, 8, 2, verbose, validation_split=0.25)
    printed = capsys.readouterr().out
    assert ("Epoch 2/2" in printed and printed.count("val_accuracy") == 2) if verbose else printed == ""
    assert ("\b" in printed or "\r" in printed or "1/5" in printed) == (verbose == 1)


def test_tf_keras_trains_what_was_trainable_at_compile():
    def model():
        built = compiled(tf_keras)
        built.layers[0].trainable = False
        return built

    assert not assert_as_model_fit(model, lambda: {"x": X, "y": Y}).layers[0].trainable


BAD = {
    "not compiled": ({"model": None}, "not compiled"),
    "rows that differ": ({"y": Y[:-1]}, "[Cc]ardinality"),
    "no rows": ({"x": X[:0], "y": Y[:0]}, "empty"),
    "targets beside a dataset": ({"x": dataset()}, "Leave out `y`"),
    "an endless dataset": ({"x": dataset().repeat(), "y": None}, "steps_per_epoch"),
    "an endless validation": ({"validation_data": dataset().repeat()}, "`validation_data` repeats endlessly"),
    "an action with nothing to score": (
        {"actions": [sk.actions.ExportBest("val_loss", "min")]},
        "no validation",
    ),
    "half an epoch": ({"epochs": 0.5}, "`epochs`"),
    "a misspelt argument": ({"epoch": 2}, "`epoch`"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_named_before_anything_is_written(keras, case, tmp_path):
    changes, message = BAD[case]
    model = toy.model(keras) if "model" in changes else compiled(keras)
    with pytest.raises((ValueError, TypeError), match=message):
        sk.fit(**{"x": X, "y": Y, **changes, "model": model}, model_dir=tmp_path / "run", shuffle=False)
    assert not (tmp_path / "run").exists()


def test_another_backend_is_refused(monkeypatch, tmp_path):
    model = compiled(keras3)
    monkeypatch.setattr(keras3.config, "backend", lambda: "jax")
    with pytest.raises(ValueError, match="TensorFlow backend, not jax"):
        sk.fit(model, X, Y, model_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
