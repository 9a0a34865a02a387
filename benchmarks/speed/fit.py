"""An epoch of `sk.fit` against one of `model.fit`, on Fashion-MNIST's arrays."""

import os
import tempfile
import time

import keras
import tf_keras

import stationkeep as sk
from benchmarks.speed.rounds import milliseconds, race, ratio, row
from examples.fashion_mnist import load_data

DATA = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
LIBRARIES = {"Keras 3": keras, "tf_keras": tf_keras}
CASES = {"default arguments": {}, "`steps_per_execution=100` in both": {"steps_per_execution": 100}}


def second_epoch(library, fit, **options):
    """From the end of the first epoch to the end of the second: with one save, and with no tracing."""
    dense, ends = library.layers.Dense, []
    model = library.Sequential([library.Input((784,)), dense(256, "relu"), dense(128, "relu"), dense(10)])
    loss = library.losses.SparseCategoricalCrossentropy(from_logits=True)

    class Watch(library.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            ends.append(time.perf_counter())

    model.compile("adam", loss, metrics=["accuracy"], **options)

    def contender():
        fit(model, epochs=2, callbacks=[Watch()])
        return ends[-1] - ends[-2]

    return contender


def other_rows(root, rounds, libraries=LIBRARIES, cases=CASES):
    images, labels = load_data(DATA).train
    x = images.astype("float32") / 255
    fits = {
        "fit": lambda model, **given: model.fit(x, labels, **given),
        "ours": lambda model, **given: sk.fit(
            model, x, labels, **given, model_dir=tempfile.mkdtemp(dir=root)
        ),
    }
    for name, library in libraries.items():
        for title, options in cases.items():
            contenders = {key: second_epoch(library, fit, **options) for key, fit in fits.items()}
            seconds = race(contenders, min(rounds, 7 if options else 3))
            row(
                f"An epoch of `sk.fit`, against `model.fit`'s: {name}, {title}",
                milliseconds(seconds, "ours"),
                ratio(seconds, "ours", "fit"),
            )
