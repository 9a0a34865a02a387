"""Callbacks that compile, stop, write summaries or keep state of any shape, unbroken and resumed."""

import collections

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stationkeep as sk
from tests import toy
from tests.trainers.keras_fit import scripts
from tests.trainers.keras_fit.scripts import X, Y, assert_as_model_fit, compiled, dense

ROWS = {"x": X, "y": Y, "batch_size": 8, "shuffle": False, "verbose": 0, "epochs": 5}


def pause(step):
    return toy.Once(step, lambda run: run.request_pause("a test"))


def fine_tuning(keras, hook, seed=0, rate=0.001):
    """A model whose base is frozen, and a callback that unfreezes it at the third call of a hook."""

    def unfreeze(self, *_, **__):
        self.calls += 1
        if self.calls == 3:
            self.model.layers[0].trainable = True
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            self.model.compile(keras.optimizers.RMSprop(rate), loss, metrics=["accuracy"])
            made = self.model.make_train_function(force=True)
            self.model.train_function = made or self.model.train_function

    model = toy.model(keras, stateful=False)
    model.layers[1].set_weights(toy.model(keras, seed=seed, stateful=False).layers[1].get_weights())
    model.layers[0].trainable = False
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model, [type("Unfreeze", (keras.callbacks.Callback,), {"calls": 0, hook: unfreeze})()]


@pytest.mark.parametrize(
    "hook", ["on_epoch_begin", "on_epoch_end", "on_train_batch_begin", "on_train_batch_end"]
)
@pytest.mark.filterwarnings("error::UserWarning:stationkeep|tests")
def test_a_second_phase_resumes_and_rolls_back(keras, hook, tmp_path):
    def fit(directory, seed, *added):
        model, callbacks = fine_tuning(keras, hook, seed)
        sk.fit(model, **ROWS, callbacks=callbacks, model_dir=tmp_path / directory, actions=added)
        return model

    theirs, callbacks = fine_tuning(keras, hook)
    theirs.fit(**ROWS, callbacks=callbacks)
    fit("run", 0, pause(2))
    fit("run", 1, pause(19))
    for ours in (fit("run", 2, toy.Once(21, toy.poison)), fit("run", 3)):
        scripts.assert_same_weights(ours, theirs, 1e-6)
        scripts.assert_same_history(ours.history, theirs.history, 1e-6)
    assert len(toy.events(tmp_path / "run", "rollback")) == 1
    sk.load_weights(loaded := toy.model(keras, stateful=False), tmp_path / "run")
    scripts.assert_same_weights(loaded, theirs, 1e-6)


def test_an_edit_of_the_second_phase_is_refused_before_the_model_is_compiled_again(tmp_path):
    model, callbacks = fine_tuning(keras3, "on_epoch_begin")
    sk.fit(model, **ROWS, callbacks=callbacks, model_dir=tmp_path)
    model, callbacks = fine_tuning(keras3, "on_epoch_begin", rate=0.5)
    with pytest.raises(ValueError, match="Unfreeze"):
        sk.fit(model, **ROWS, callbacks=callbacks, model_dir=tmp_path)
    assert isinstance(model.optimizer, keras3.optimizers.Adam) and not model.layers[0].trainable


def test_a_callback_may_compile_as_the_training_begins(keras, tmp_path):
    class Replace(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.compile(keras.optimizers.SGD(0.1), loss)

    def fit(seed, *added):
        model = compiled(keras, seed=seed)
        sk.fit(model, **ROWS, callbacks=[Replace()], model_dir=tmp_path, actions=added)
        return model

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    (theirs := toy.model(keras)).compile(keras.optimizers.SGD(0.1), loss)
    theirs.fit(**ROWS)
    fit(0, pause(8))
    scripts.assert_same_weights(fit(1), theirs, 1e-6)


def test_a_compile_that_a_resume_cannot_repeat_is_named(tmp_path):
    class ByTheOptimizer(keras3.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if self.model.optimizer.iterations.numpy() == 6 and epoch == 1:
                self.model.compile("sgd", "sparse_categorical_crossentropy")

    sk.fit(compiled(keras3), **ROWS, callbacks=[ByTheOptimizer()], model_dir=tmp_path)
    with pytest.raises(ValueError, match=r"`ByTheOptimizer.on_epoch_begin` compiled the model again"):
        sk.fit(compiled(keras3), **ROWS, callbacks=[ByTheOptimizer()], model_dir=tmp_path)


def keeper(keras):
    class Keeper(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.counts, self.own_data = np.zeros(3), np.full((5, 7), 1234.5)
            self.nested = {"totals": [tf.Variable(0.0)], "recent": collections.deque(maxlen=2), "seen": set()}
            self.mean = keras.metrics.Mean()

        def on_train_begin(self, logs=None):
            self.first = self.model.get_weights()

        def on_epoch_end(self, epoch, logs=None):
            self.counts[epoch % 3] += logs["loss"]
            self.nested["totals"][0].assign_add(logs["loss"])
            self.nested["recent"].append(tf.constant(logs["loss"]))
            self.nested["seen"].add(epoch)
            self.mean.update_state(logs["loss"])

        def values(self):
            recent, [total] = self.nested["recent"], self.nested["totals"]
            numbers = [total.numpy(), np.array(recent), self.mean.result().numpy()]
            return [self.counts, self.first, self.nested["seen"], recent.maxlen, *numbers]

    return Keeper()


def test_a_csv_log_at_a_bare_name_drops_the_rows_after_the_checkpoint(keras, tmp_path, monkeypatch):
    def fit(*added):
        callbacks = [keras.callbacks.CSVLogger("log.csv")]
        sk.fit(
            compiled(keras),
            **ROWS,
            callbacks=callbacks,
            model_dir="run",
            checkpoint_interval=7,
            actions=added,
        )

    monkeypatch.chdir(tmp_path)
    fit(toy.Once(19, toy.poison))
    assert [line[0] for line in (tmp_path / "log.csv").read_text().splitlines()[1:]] == list("01234")


@pytest.mark.parametrize("hook", ["on_test_begin", "on_test_batch_end"])
def test_stop_evaluating(hook):
    stop = {hook: lambda self, *_, **__: setattr(self.model, "stop_evaluating", True)}
    callback = type("Stop", (keras3.callbacks.Callback,), stop)
    given = lambda: {"x": X, "y": Y, "batch_size": 8, "validation_data": (X, Y), "callbacks": [callback()]}  # noqa: E731
    assert_as_model_fit(lambda: compiled(keras3), given)


def test_a_stop_as_an_epoch_begins_takes_one_batch(keras):
    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.stop_training = epoch == 1

    assert_as_model_fit(
        lambda: compiled(keras), lambda: {"x": X, "y": Y, "batch_size": 8, "callbacks": [Stop()]}
    )


def points(folder):
    events = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {tag: [point.step for point in events.Tensors(tag)] for tag in events.Tags()["tensors"]}


def test_a_layers_summaries_have_the_tags_of_model_fit(keras, tmp_path):
    class Logging(keras.layers.Layer):
        def call(self, x):
            tf.summary.scalar("mean", tf.reduce_mean(x))
            return x

    def model():
        layers = [keras.Input((toy.FEATURES,)), dense(keras, 1, 1), Logging(name="logging")]
        (built := keras.Sequential(layers, name="net")).compile("sgd", "mse")
        return built

    def tags(fit, name):
        board = keras.callbacks.TensorBoard(tmp_path / name, update_freq=1, write_graph=False)
        fit(model(), X, X[:, :1], 22, verbose=0, callbacks=[board], validation_split=0.5)
        return [set(points(tmp_path / name / part)) for part in ("train", "validation")]

    theirs = tags(lambda model, *given, **named: model.fit(*given, **named), "theirs")
    assert tags(sk.fit, "ours") == theirs and any(tag.endswith("mean") for tag in theirs[0])


def test_a_resume_leaves_the_points_of_a_tensorboard_callback_in_the_runs_directory(keras, tmp_path):
    for added in ([pause(2)], [toy.Once(4, toy.poison)]):
        board = keras.callbacks.TensorBoard(tmp_path, write_graph=False)
        sk.fit(compiled(keras), X, Y, 22, 4, 0, [board], model_dir=tmp_path, actions=added)
    assert set(points(tmp_path / "train")["epoch_loss"]) == {0, 1, 2, 3}
    assert list((tmp_path / "stationkeep/train").iterdir()) and not list(tmp_path.glob("train/*.stationkeep"))


def test_a_long_replay_only_warns_when_it_is_to_be_quiet(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("stationkeep.data.replay._QUIET_SECONDS", 0.0)
    monkeypatch.setattr("stationkeep.data.replay._SECONDS_BETWEEN_LOOKS", 0.001)
    options = {"steps_per_epoch": 4, "verbose": 0, "model_dir": tmp_path}
    sk.fit(compiled(tf_keras), scripts.generator(), **options)
    with pytest.warns(UserWarning, match="up to the saved position.*keep_data"):
        sk.fit(compiled(tf_keras), scripts.generator(), epochs=2, **options)
    assert tuple(capfd.readouterr()) == ("", "")


def test_terminate_on_nan_lets_a_skipped_step_pass_and_ends_a_run_with_no_other(keras):
    def epochs(bad_rows, **options):
        (x := X.copy())[bad_rows] = np.inf
        (model := keras.Sequential([keras.Input((toy.FEATURES,)), dense(keras, 1, 1)])).compile("sgd", "mse")
        return len(sk.fit(model, x, Y, 8, 3, 0, [keras.callbacks.TerminateOnNaN(**options)]).epoch)

    assert (epochs(3), epochs(slice(None))) == (3, 1)
    if keras is keras3:
        with pytest.raises(RuntimeError, match="NaN or Inf loss"):
            epochs(3, raise_error=True)


def test_a_second_phase_on_two_replicas(tmp_path):
    (theirs, callbacks), options = fine_tuning(tf_keras, "on_epoch_begin"), {**ROWS, "x": X[:40], "y": Y[:40]}
    theirs.fit(**options, callbacks=callbacks)
    for added in ([pause(13)], []):
        with toy.mirrored(["/cpu:0", "/cpu:1"]).scope():
            ours, callbacks = fine_tuning(tf_keras, "on_epoch_begin")
        sk.fit(ours, **options, callbacks=callbacks, model_dir=tmp_path, actions=added)
    scripts.assert_same_weights(ours, theirs, 1e-4)
