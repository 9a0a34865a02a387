"""Callbacks and actions count if they change what a run learns."""

import argparse
import functools
import time

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from tests import runners, toy
from tests.experiment.scripts import X, Y, assert_same_weights, causes, mlp, refusal


def fit(keras, directory, *callbacks, epochs=2, model=None, **options):
    options |= {"validation_data": (X, Y), "verbose": 0, "seed": 1, "callbacks": list(callbacks)}
    return sk.fit(model or mlp(keras), X, Y, epochs=epochs, model_dir=directory, **options)


def scaled(epoch, rate, factor):
    return rate * factor


def steering(keras, number):
    """Callbacks that depend on `number`, each in another way."""
    callbacks, flags, config = (
        keras.callbacks,
        argparse.Namespace(decay=number, epochs=time.time()),
        {"decay": number},
    )

    class Assigning(callbacks.Callback):
        def __init__(self, factor):
            super().__init__()
            self._rate, self.seen = factor / 10, []

        def on_epoch_end(self, epoch, logs=None):
            self.seen.append(logs["loss"])
            self._rate *= 0.9
            self._assign()

        def _assign(self):
            self.model.optimizer.learning_rate.assign(self._rate)

    def stop(epoch, logs):
        stopper.model.stop_training = logs["loss"] < number / 100

    stopper = callbacks.LambdaCallback(on_epoch_end=stop)
    return {
        "a closure": callbacks.LearningRateScheduler(lambda epoch, rate: rate * number),
        "a default": callbacks.LearningRateScheduler(lambda epoch, rate, by=number: rate * by),
        "a flag": callbacks.LearningRateScheduler(lambda epoch, rate: rate * flags.decay),
        "a dict": callbacks.LearningRateScheduler(lambda epoch, rate: rate * config["decay"]),
        "a partial": callbacks.LearningRateScheduler(functools.partial(scaled, factor=number)),
        "a patience": callbacks.EarlyStopping(patience=int(100 * number), min_delta=0.001),
        "a factor": callbacks.ReduceLROnPlateau(factor=number, patience=0, min_delta=9),
        "an attribute": Assigning(number),
        "a LambdaCallback": stopper,
    }


def test_a_setting_is_found_wherever_it_is_held(keras, tmp_path):
    fit(keras, tmp_path, *(first := steering(keras, 0.5)).values(), model=(model := mlp(keras)))
    for kind, edited in steering(keras, 0.25).items():
        callbacks = (steering(keras, 0.5) | {kind: edited}).values()
        [cause] = causes(refusal(tmp_path, lambda: fit(keras, tmp_path, *callbacks)))  # noqa: B023
        assert cause.startswith("callbacks/") and "25" in cause, kind
    # The same objects again, with the state that the run has given them; and then new ones.
    assert fit(keras, tmp_path, *first.values(), model=model, epochs=3).epoch == [0, 1, 2]
    assert fit(keras, tmp_path, *steering(keras, 0.5).values(), epochs=4).epoch == [0, 1, 2, 3]
    without = [each for kind, each in steering(keras, 0.5).items() if kind != "a patience"]
    assert causes(refusal(tmp_path, lambda: fit(keras, tmp_path, *without))) == [
        "callbacks/EarlyStopping was removed"
    ]


def scheduler(source):
    exec(source, scope := {"np": np, "seen": [], "counts": {"calls": 0}})
    return keras3.callbacks.LearningRateScheduler(scope["schedule"]), scope


def test_code_counts_and_its_comments_names_and_prints_do_not(tmp_path):
    original = "def schedule(epoch, rate):\n seen.append(epoch)\n counts['calls'] += 1\n return rate * 0.9"
    callback, scope = scheduler(original)
    fit(keras3, tmp_path, callback)
    fit(keras3, tmp_path, keras3.callbacks.LearningRateScheduler(scope["schedule"]), epochs=3)
    tidied = """

def schedule(number, now):
    "Lowers it."
    # A comment.
    seen.append(number)
    print(f"epoch {number}", 5)
    counts['calls'] += 1
    return (
        now * 0.9
    )"""
    assert fit(keras3, tmp_path, scheduler(tidied)[0], epochs=4).epoch == [0, 1, 2, 3]
    for old, new, words in (
        ("0.9", "0.8", "the constant 0.9 in `schedule` is now 0.8"),
        ("*", "/", "has changed"),
    ):
        edited = scheduler(original.replace(old, new))[0]
        assert words in refusal(tmp_path, lambda: fit(keras3, tmp_path, edited))  # noqa: B023


def test_those_that_only_watch_come_and_go(keras, tmp_path):
    class Timer(keras.callbacks.Callback):
        def __init__(self, every):
            super().__init__()
            self.every, self.began, self.steps = every, time.perf_counter(), tf.Variable(0)

        def on_epoch_end(self, epoch, logs=None):
            self.steps.assign_add(1)
            self.lr = float(self.model.optimizer.learning_rate.numpy())
            logs["seconds"] = time.perf_counter() - self.began

    class Deadline(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.end, self.note = time.time() + 3600, f"run-{time.time_ns()}"

        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = time.time() > self.end or not self.note

    def watchers(number):
        return [
            Timer(number),
            keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch * number)),
            keras.callbacks.ModelCheckpoint(str(tmp_path / f"{number}.weights.h5"), save_weights_only=True),
            keras.callbacks.TerminateOnNaN(),
        ]

    for epochs, added in enumerate(([], watchers(1), watchers(2), []), 1):
        stopping = keras.callbacks.EarlyStopping(patience=9, verbose=epochs % 2)
        assert len(fit(keras, tmp_path / "run", Deadline(), stopping, *added, epochs=epochs).epoch) == epochs


def test_an_action_can_say_which_it_is(tmp_path):
    class Hidden(sk.Action):
        def __init__(self, amount, changes_training):
            self.amount, self.changes_training = amount, changes_training

        def __call__(self, output):
            getattr(self.run.model.trainable_weights[-1], "assign" + "_add")(tf.fill([3], self.amount))

    class Stated(Hidden):
        def __call__(self, output):
            self.run.model.trainable_weights[-1].assign_add(tf.fill([3], self.amount))

    fit(keras3, tmp_path, actions=[Hidden(0.1, True), Stated(0.1, False)])
    fit(keras3, tmp_path, actions=[Hidden(0.1, True), Stated(0.2, False)], epochs=3)
    message = refusal(tmp_path, lambda: fit(keras3, tmp_path, actions=[Hidden(0.2, True)]))
    assert causes(message) == ["actions/Hidden/amount was 0.1, and is now 0.2"]


def test_built_in_actions(tmp_path):
    def added(sparsity=0.5, patience=9, threshold=6.0, every=1, plateau=5):
        return [
            actions.MagnitudePruning(sparsity, begin_step=0, end_step=4),
            actions.EarlyStopping("val_loss", "min", patience),
            actions.SkipSpikes(threshold=threshold),
            actions.ConditionalAction(lambda output: every > 0, print),
            actions.KerasCallback(keras3.callbacks.ReduceLROnPlateau(patience=plateau)),
        ]

    fit(keras3, tmp_path, actions=added(), default_actions=False)
    fit(keras3, tmp_path, actions=[*added(every=2), actions.Recovery(max_trials=1)], epochs=3)
    fit(
        keras3, tmp_path, actions=[*added(), actions.Recovery(max_trials=5), actions.TimeLimit(999)], epochs=4
    )
    for edit in ({"sparsity": 0.6}, {"patience": 3}, {"threshold": 4.0}, {"plateau": 2}):
        [cause] = causes(refusal(tmp_path, lambda: fit(keras3, tmp_path, actions=added(**edit))))  # noqa: B023
        assert cause.endswith(f"and is now {next(iter(edit.values()))}")


@pytest.mark.parametrize("way", ["trainer", "runner"])
def test_a_script_in_stages_adds_actions_as_it_goes_and_can_be_run_again(way, tmp_path):
    def script(sparsity, steps=20):
        pruning = actions.EarlyStopping("validation_loss", "min", patience=int(sparsity * 100))
        if way == "trainer":
            (trainer := toy.trainer(keras3, tmp_path)).fit(10)
            trainer.add_action(pruning)
            trainer.fit(steps)
            return trainer.model
        runner = runners.Classifier(keras3, toy.model(keras3), keras3.optimizers.Adam(), toy.train_data())
        (controller := runners.controller(runner, tmp_path)).train(10)
        controller.eval_actions.append(pruning)
        controller.train(steps)
        return runner.model

    assert_same_weights(script(0.5), script(0.5))
    with pytest.raises(ValueError, match="patience was 50, and is now 60"):
        script(0.6, steps=30)
