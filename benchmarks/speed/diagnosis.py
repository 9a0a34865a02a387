"""What `Diagnose` costs a healthy step, and how long one diagnosis takes."""

import statistics
import time

import numpy as np
import tensorflow as tf
import tf_keras

import stationkeep as sk
from benchmarks.speed.rounds import milliseconds, pooled_race, ratio, row
from benchmarks.speed.steps import cross_entropy, images, mlp, ours


class Timed(sk.actions.Diagnose):
    def on_incident(self, incident):
        began = time.perf_counter()
        super().on_incident(incident)
        self.seconds = [*getattr(self, "seconds", ()), time.perf_counter() - began]


def one_diagnosis(model, shape):
    x = np.random.default_rng(0).random(shape, dtype="float32")
    x[3] = np.nan
    data = tf.data.Dataset.from_tensors((x, np.zeros(len(x), "int64"))).repeat()
    settings = {"loss": cross_entropy, "train_data": data, "actions": [timed := Timed()], "progress": False}
    sk.Trainer(model, optimizer=tf_keras.optimizers.legacy.Adam(), **settings).fit(3)
    return f"{statistics.median(timed.seconds) * 1e3:.4g} ms"


def other_rows(root, rounds):
    def contenders():
        added = {"without": [], "with": [sk.actions.Diagnose()]}
        return {name: ours(mlp(), images(), 100, 100, root, more=more) for name, more in added.items()}

    seconds = pooled_race(contenders, rounds)
    row(
        "A healthy step with `Diagnose`, against one without",
        milliseconds(seconds, "with", 100),
        ratio(seconds, "with", "without"),
    )
    row("One diagnosis of a NaN row, MLP", one_diagnosis(mlp(), (64, 784)), "")
    resnet = tf_keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3))
    row("The same, ResNet-50 on 8 images of 64 pixels a side", one_diagnosis(resnet, (8, 64, 64, 3)), "")
