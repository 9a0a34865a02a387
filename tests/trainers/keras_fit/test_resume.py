"""A `fit` that was cut off ends as an unbroken one does, and a bad step leaves no trace."""

import csv
import json
import shutil
import signal

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions, cli
from tests import toy
from tests.faults.children import InStep, send
from tests.step.strategies import course
from tests.trainers.keras_fit import scripts
from tests.trainers.keras_fit.scripts import X, Y, compiled, dataset, indexed


def shuffled():
    return toy.untuned(tf.data.Dataset.from_tensor_slices((X, Y))).shuffle(44, seed=3).batch(8)


DATA = {
    "arrays": lambda k: {"x": X, "y": Y, "batch_size": 8},
    "arrays in short epochs": lambda k: {"x": X, "y": Y, "batch_size": 8, "steps_per_epoch": 5},
    "a PyDataset that shuffles itself": lambda k: {"x": indexed(k, shuffles=True)},
    "a shuffled dataset": lambda k: {"x": shuffled()},
    "one of unknown length": lambda k: {"x": shuffled().filter(lambda x, y: True)},
    "one with shuffled files": lambda k: {"x": shuffled().unbatch().shuffle(30, seed=1).batch(8)},
    "an endless one": lambda k: {"x": shuffled().repeat(), "steps_per_epoch": 6},
}


@pytest.fixture
def ignoring_sigterm():
    earlier = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGTERM, earlier)


def preempt(step):
    return InStep(step, lambda: send(signal.SIGTERM))


def crash(step):
    def fail(run):
        raise KeyError("a crash")

    return toy.Once(step, fail)


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.filterwarnings(
    "error:(?!The data ran out):UserWarning:stationkeep|tests", "ignore:The data ran out"
)
def test_a_signal_in_mid_epoch_and_a_rollback_change_nothing(keras, kind, tmp_path, ignoring_sigterm):
    def fit(directory, model_seed, *added, seed=5):
        model = compiled(keras, seed=model_seed)
        settings = {"epochs": 4, "verbose": 0, "validation_data": (X[:9], Y[:9]), "seed": seed}
        sk.fit(model, **DATA[kind](keras), **settings, model_dir=tmp_path / directory, actions=added)
        return model

    unbroken = fit("unbroken", 0)
    first = fit("broken", 0, preempt(8)).history
    assert first.result.outcome == "preempted" and 8 <= first.result.step <= 9
    resumed = fit("broken", 7, toy.Once(10, toy.poison), seed=None)
    assert len(toy.events(tmp_path / "broken", "rollback")) == 1
    scripts.assert_same_weights(resumed, unbroken)
    scripts.assert_same_history(resumed.history, unbroken.history)
    assert resumed.history.epoch == [0, 1, 2, 3]


def test_the_order_is_a_function_of_the_seed_and_the_epoch(keras):
    class Noting(keras.Sequential):
        def train_step(self, batch):
            tf.numpy_function(lambda rows: seen.extend(rows[:, 0].tolist()), [batch[0]], [])
            return super().train_step(batch)

    def order(**arguments):
        seen.clear()
        (model := Noting([keras.Input((1,)), scripts.dense(keras, 1, 1)])).compile("sgd", "mse")
        rows = np.arange(20.0)[:, None] / 32
        sk.fit(model, rows, rows, batch_size=8, verbose=0, **{"epochs": 2, **arguments})
        return (np.reshape(seen, (-1, 20)) * 32).tolist()

    seen = []
    first = order(seed=1)
    assert sorted(first[0]) == sorted(first[1]) == list(range(20)) and first[0] != first[1]
    try:
        keras.utils.set_random_seed(1)
        assert order() == first
    finally:
        tf.random.set_seed(None)
    assert order() != first
    assert sorted(order(shuffle="batch")[0][8:16]) == list(range(8, 16))


def test_callbacks_go_on_as_in_an_unbroken_run(keras, tmp_path, ignoring_sigterm):
    class WarmUp(keras.callbacks.Callback):
        count = 0

        def on_train_batch_begin(self, batch, logs=None):
            if (count := self.count) < 10:
                self.model.optimizer.learning_rate = 0.01 * (count + 1)
            self.count += 1

    def fit(name, model_seed, *added):
        directory, model = tmp_path / name, compiled(keras, seed=model_seed)
        directory.mkdir(exist_ok=True)
        callbacks = [
            WarmUp(),
            keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=5.0),
            keras.callbacks.EarlyStopping(patience=5, min_delta=5.0, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(
                str(directory / "{epoch}.keras"), "val_loss", save_best_only=True
            ),
            keras.callbacks.CSVLogger(str(directory / "log.csv")),
        ]
        noise = {"validation_data": (X, Y[::-1]), "checkpoint_interval": 14, "actions": added, "seed": 0}
        sk.fit(model, X, Y, 8, 20, 0, callbacks, **noise, model_dir=directory)
        return model

    unbroken = fit("unbroken", 0)
    fit("broken", 0, preempt(8))
    with pytest.raises(KeyError):  # The log has rows from after the checkpoint of step 14.
        fit("broken", 1, crash(27))
    for resumed in (fit("broken", 2, toy.Once(25, toy.poison)), fit("broken", 3)):
        scripts.assert_same_weights(resumed, unbroken)
        scripts.assert_same_history(resumed.history, unbroken.history)
        assert resumed.history.result.outcome == "stopped"
        assert (tmp_path / "broken/log.csv").read_text() == (tmp_path / "unbroken/log.csv").read_text()
    with open(tmp_path / "broken/log.csv") as rows:
        assert [row["epoch"] for row in csv.DictReader(rows)] == list("012345")
    saved = [
        sorted(path.name for path in (tmp_path / name).glob("*.keras")) for name in ("broken", "unbroken")
    ]
    assert saved[0] == saved[1] and len(saved[0]) < 6
    sk.load_weights(last := toy.model(keras), tmp_path / "broken")
    assert not np.array_equal(last.get_weights()[0], unbroken.get_weights()[0])  # The best ones are back.


def test_a_signal_in_a_validation(keras, tmp_path, ignoring_sigterm):
    class Signalling(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            if batch == 1 and pending:
                send(pending.pop())

    def fit(directory):
        data = dataset().map(lambda x, y: x)
        sk.fit(
            model := scripts.vae(keras),
            data,
            epochs=2,
            verbose=0,
            callbacks=[Signalling()],
            validation_data=data,
            model_dir=directory,
        )
        return model

    pending = [signal.SIGTERM]
    first = fit(tmp_path / "broken").history
    assert (first.result.outcome, first.result.step, first.epoch) == ("preempted", 6, [])
    resumed, unbroken = fit(tmp_path / "broken"), fit(tmp_path / "unbroken")
    scripts.assert_same_weights(resumed, unbroken)
    scripts.assert_same_history(resumed.history, unbroken.history)


def test_a_finished_run_says_so_and_more_epochs_go_on(keras, tmp_path, capsys):
    def fit(directory, epochs, model):
        sk.fit(model, X, Y, 8, epochs, 0, seed=0, model_dir=tmp_path / directory)
        return model

    first, unbroken = fit("run", 2, compiled(keras)), fit("unbroken", 4, compiled(keras))
    assert [event["step"] for event in toy.events(tmp_path / "unbroken", "save")] == [6, 12, 18, 24]
    assert capsys.readouterr().out == ""
    again = fit("run", 2, compiled(keras, seed=4))
    [line] = capsys.readouterr().out.splitlines()
    assert "completed already, after epoch 2" in line
    scripts.assert_same_weights(again, first)
    scripts.assert_same_history(again.history, first.history)
    for epochs, model in ((3, first), (4, compiled(keras, seed=5))):
        fit("run", epochs, model)
    scripts.assert_same_weights(model, unbroken)
    scripts.assert_same_history(model.history, unbroken.history)


def test_a_long_epoch_is_saved_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr("stationkeep.trainers.protection._SECONDS_BETWEEN_SAVES", 1e-9)
    sk.fit(compiled(keras3), dataset().repeat(), steps_per_epoch=250, verbose=0, model_dir=tmp_path)
    assert [event["step"] for event in toy.events(tmp_path, "save")] == [100, 200, 250]


@pytest.mark.parametrize("make", [compiled, scripts.gan, scripts.vae])
@pytest.mark.parametrize("devices", [1, 2])
def test_a_bad_batch_is_as_if_it_had_never_come(keras, make, devices):
    strategy = toy.mirrored(["/cpu:0", "/cpu:1"]) if devices > 1 else tf.distribute.get_strategy()
    x = X[:40].copy()
    x[17] = np.nan
    with strategy.scope():
        ours, clean = make(keras), make(keras)
    for model, rows in ((ours, np.arange(40)), (clean, np.r_[:16, 24:40])):
        sk.fit(model, x[rows], Y[rows] if make is compiled else None, 8, 2, 0, shuffle=False)
    scripts.assert_same_weights(ours, clean)
    scripts.assert_same_history(ours.history, clean.history)
    assert [row["skipped_steps"] for row in ours.history.result.history] == [1, 1]


def test_an_infinite_loss_with_finite_gradients_is_skipped_too(keras):
    y = X[:16, :1].copy()
    y[3] = np.inf
    (model := keras.Sequential([keras.Input((6,)), scripts.dense(keras, 1, 1)])).compile("sgd", "mae")
    history = sk.fit(model, X[:16], y, 8, verbose=0, shuffle=False)
    assert np.isfinite(history.history["loss"]).all() and history.result.history[0]["skipped_steps"] == 1


def test_without_the_default_actions_a_divergence_raises(keras):
    with pytest.raises(RuntimeError, match="not finite"):
        sk.fit(compiled(keras), X, Y, 8, 2, 0, actions=[toy.Once(6, toy.poison)], default_actions=False)


@pytest.mark.parametrize("kind", ["arrays", "one of unknown length"])
def test_a_second_rollback_leaves_out_batches_across_epochs(kind, tmp_path):
    class Ruin(sk.Action):
        when, left = actions.At(15), 2

        def __call__(self, output):
            if self.left:
                self.left -= 1
                toy.poison(self.run)

    model = compiled(keras3)
    history = sk.fit(model, **DATA[kind](keras3), epochs=5, verbose=0, actions=[Ruin()], model_dir=tmp_path)
    assert [event["to_step"] for event in toy.events(tmp_path, "rollback")] == [12, 6]
    assert (history.epoch, history.result.step) == ([0, 1, 2, 3, 4], 18)
    assert np.isnan(history.history["loss"]).tolist() == [False, True, True, False, False]


def test_actions_the_average_and_both_commands(keras, tmp_path, capsys):
    optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.05))
    added = [
        actions.MagnitudePruning(0.5, begin_step=0, end_step=10, frequency=5),
        actions.ExportBest("val_loss", "min", among="all"),
        actions.EarlyStopping("val_accuracy", "max", 9),
        actions.EMACheckpointing(),
        actions.PostHocSnapshots(6),
        actions.SkipSpikes(),
        actions.ZClip(),
    ]
    model, plain = compiled(keras, optimizer=optimizer), compiled(keras)
    history = sk.fit(model, X, Y, 8, 4, 0, validation_data=(X, Y), model_dir=tmp_path, actions=added)
    assert np.mean(model.get_weights()[0] == 0) == 0.5
    sk.load_weights(plain, tmp_path, averaged=True)
    assert plain.evaluate(X, Y, 8, verbose=0)[0] == pytest.approx(history.history["val_loss"][-1])
    sk.load_weights(plain, tmp_path, "best")
    best = min(
        min(row["validation_loss/live"], row["validation_loss"])
        for row in history.result.history
        if "validation_loss" in row
    )
    assert plain.evaluate(X, Y, 8, verbose=0)[0] == pytest.approx(best)
    assert sk.load_posthoc_average(plain, tmp_path, 0.08) == 24
    assert cli.main(["inspect", str(tmp_path), "--json", "--verify"]) == 0
    assert json.loads(capsys.readouterr().out)["target"] == 24
    assert cli.main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0


def test_a_generator_goes_on_where_it_was(keras, tmp_path):
    arguments = {"steps_per_epoch": 4, "verbose": 0}
    sk.fit(unbroken := compiled(keras), scripts.generator(), epochs=2, **arguments)
    for epochs in (1, 2):
        model = compiled(keras, seed=epochs - 1)
        history = sk.fit(model, scripts.generator(), epochs=epochs, **arguments, model_dir=tmp_path)
        assert (history.result.step, len(history.history["loss"])) == (4 * epochs, epochs)
    scripts.assert_same_weights(model, unbroken)


def test_other_data_or_another_kind_of_run_is_named(tmp_path):
    sk.fit(compiled(keras3), X, Y, 8, verbose=0, model_dir=tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    with pytest.raises(ValueError, match="`x`"):
        sk.fit(compiled(keras3), X + 1, Y, 8, 2, verbose=0, model_dir=tmp_path / "run")
    (frozen := toy.model(keras3)).layers[0].trainable = False
    frozen.compile("adam", "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="trainable was True, and is now False"):
        sk.fit(frozen, X, Y, 8, 2, verbose=0, model_dir=tmp_path / "copy")


@pytest.mark.parametrize("name", course.STRATEGIES)
def test_a_strategy_gives_what_one_device_gives(keras, name, tmp_path):
    strategy, expected = course.STRATEGIES[name](), compiled(keras, stateful=False)
    arguments = {"batch_size": 8, "shuffle": False, "verbose": 0, "validation_data": (X[:16], Y[:16])}
    expected.fit(X, Y, epochs=2, **arguments)
    for epochs in (1, 2):
        with strategy.scope():
            model = compiled(keras, stateful=False, seed=epochs - 1)
        history = sk.fit(model, X, Y, epochs=epochs, **arguments, model_dir=tmp_path)
    scripts.assert_same_history(history, expected.history, 1e-5)
    sk.load_weights(ours := toy.model(keras, stateful=False), tmp_path)
    scripts.assert_same_weights(ours, expected, 1e-5)
