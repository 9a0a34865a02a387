"""What ten times the size costs, and what the position in the data costs."""

import tempfile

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
