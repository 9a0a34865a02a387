"""What ten times the size costs, and what the position in the data costs."""

import functools
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import stationkeep as sk
from benchmarks.speed.rounds import fitting, milliseconds, race, ratio, row, timed
from benchmarks.speed.weights import NOTHING, UpdatesOnly


class Weights(tf.Module):
    def __init__(self, count, size):
        self.weights = [tf.Variable(tf.random.normal([size])) for _ in range(count)]


class Count(sk.Action):
    state = {"calls": 0}

    def __call__(self, output):
        self.state["calls"] += 1


def trainer_of(count=10, size=1000, actions=10, data=NOTHING, **arguments):
    return UpdatesOnly(
        Weights(count, size),
        optimizer=sk.optimization.ExponentialMovingAverage(tf_keras.optimizers.legacy.Adam()),
        train_data=data,
        actions=[sk.actions.Recovery(), *(Count() for _ in range(actions))],
        steps_per_loop=1,
        progress=False,
        **arguments,
    )


def other_rows(root, rounds):
    def whole_fit(**sizes):
        trainer = trainer_of(model_dir=tempfile.mkdtemp(dir=root), **sizes)
        return timed(fitting(trainer, 20))

    for what, name, size in [
        ("parameters", "size", 100_000),
        ("variables", "count", 30),
        ("actions", "actions", 100),
    ]:
        seconds = race(
            {"one": whole_fit(**{name: size}), "ten": whole_fit(**{name: 10 * size})}, min(rounds, 5)
        )
        row(
            f"Ten times the {what}: a restore, 20 loops and a save",
            milliseconds(seconds, "ten"),
            ratio(seconds, "ten", "one"),
        )
    first_step_rows(root, min(rounds, 3))


def first_step_rows(root, rounds):
    def first_step(variables, is_ours):
        def contender():
            inputs = keras.Input((4,))  # Side by side, since Keras recurses through a model's depth.
            model = keras.Model(
                inputs, keras.layers.Add()([keras.layers.Dense(4)(inputs) for _ in range(variables // 2)])
            )
            model.compile("sgd", "mse")
            fit = (
                functools.partial(sk.fit, model, model_dir=tempfile.mkdtemp(dir=root))
                if is_ours
                else model.fit
            )
            ends, began = [], time.perf_counter()
            note = keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
            )
            fit(np.zeros((8, 4), "float32"), np.zeros((8, 4), "float32"), verbose=0, callbacks=[note])
            return ends[0] - began

        return contender

    for variables in (200, 2000):
        seconds = race({"ours": first_step(variables, True), "fit": first_step(variables, False)}, rounds)
        row(
            f"Time to the first step with {variables:,} variables, against `model.fit`'s",
            milliseconds(seconds, "ours"),
            ratio(seconds, "ours", "fit"),
        )
