"""What ten times the size costs, and what the position in the data costs."""

import contextlib
import pathlib
import tempfile
import warnings
from unittest import mock

import numpy as np
import tensorflow as tf
import tf_keras
from stationkeep.engine.input import anchor

import stationkeep as sk
from benchmarks.speed.rounds import fitting, milliseconds, race, ratio, row, timed, untuned
from benchmarks.speed.weights import NOTHING, UpdatesOnly, stall
from examples import fashion_mnist

SELDOM = "at a save that has to read that buffer"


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

    position_rows(root, rounds)


def position_rows(root, rounds):
    # As many images as Fashion-MNIST's. TensorFlow compresses what it saves, and noise defeats that.
    pixels = np.random.default_rng(0).integers(256, size=(55_000, 784), dtype="uint8")
    split = fashion_mnist.Split(pixels, np.zeros(len(pixels), "int32"))
    buffered = tf.data.Dataset.from_tensor_slices((pixels / np.float32(255), split.labels)).shuffle(
        55_000, seed=0
    )
    shuffles = {
        "as the Fashion-MNIST example shuffles": fashion_mnist.train_batches(split, seed=0),
        "with its images in a shuffle buffer": buffered.repeat().batch(128),
        SELDOM: buffered.repeat().batch(128),
    }
    for what, data in shuffles.items():
        directory = pathlib.Path(tempfile.mkdtemp(dir=root))
        lifetime = mock.patch.object(anchor, "_LIFETIME", 0) if what == SELDOM else contextlib.nullcontext()
        with warnings.catch_warnings(action="ignore"), lifetime:
            seconds = race(
                {what: stall(trainer_of(data=untuned(data.map(lambda x, _: x[:, 0])), model_dir=directory))},
                3,
            )
        size = max(path.stat().st_size for path in directory.glob("_stationkeep/extras/input.*"))
        row(
            f"Stall and size of the data position, {what}",
            milliseconds(seconds, what),
            f"{size / 1e6:.3g} MB",
        )
