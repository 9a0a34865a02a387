"""What the input costs against `model.fit`'s: the time to the first step, and a large cache or array."""

import concurrent.futures
import multiprocessing
import resource
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import stationkeep as sk
from benchmarks.speed.rounds import milliseconds, race, ratio, row, untuned

ROWS, WIDTH = 50_000, 3_000  # 600 MB.


def _model():
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
    (model := keras.Sequential(layers)).compile("adam", "mse")
    return model


def _resnet():
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=10)
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def _fit(way, root, *arguments, model=None, **named):
    model = model or _model()
    if way == "ours":
        return sk.fit(model, *arguments, **named, verbose=0, model_dir=tempfile.mkdtemp(dir=root))
    return model.fit(*arguments, **named, verbose=0)


def _first_step(way, root, buffer, is_resnet=False):
    ends = []
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )
    x, model = (np.ones((16, 32, 32, 3), "f"), _resnet()) if is_resnet else (np.ones((1000, 16), "f"), None)
    rows = tf.data.Dataset.from_tensor_slices((x, np.ones(len(x), "f")))
    data, began = untuned(rows.shuffle(buffer, seed=0).batch(len(x) // 2)), time.perf_counter()
    _fit(way, root, data, model=model, callbacks=[stop], shuffle=False)
    return ends[0] - began


def _whole_run(way, root, kind):
    """Returns the processor time and the peak memory of a process of its own."""
    if kind == "cache":
        made = tf.data.Dataset.range(ROWS).map(lambda i: (tf.random.stateless_normal([WIDTH], [i, 0]), 1.0))
        data = [untuned(made.cache().shuffle(1000, seed=0).batch(128).prefetch(2))]
    else:
        data = [np.random.default_rng(0).random((ROWS, WIDTH), "float32"), np.ones(ROWS, "f"), 128]
    began = time.process_time()
    _fit(way, root, *data, epochs=5)
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _resume(root, rounds):
    """Returns the seconds of a call that takes one more step, early in a run and 100,000 batches into it."""

    def contender(steps):
        rows = tf.data.Dataset.from_tensor_slices(np.ones((ROWS, 16), "f"))
        data = untuned(rows.shuffle(ROWS, seed=0).map(lambda x: (x, x[0])).repeat().batch(8))
        directory, taken = tempfile.mkdtemp(dir=root), [steps]

        def call():
            options = {"loss": "mse", "train_data": data, "model_dir": directory, "progress": False}
            trainer, began = (
                sk.Trainer(_model(), optimizer=keras.optimizers.SGD(), **options),
                time.perf_counter(),
            )
            trainer.fit(taken[0])
            taken[0] += 1
            return time.perf_counter() - began

        return call

    return race({"early": contender(10), "late": contender(103_000)}, rounds)


def _in_new_processes(function, rounds, *arguments):
    found = {"ours": [], "keras": []}
    for way in [*found] * min(rounds, 3):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found[way].append(pool.submit(function, way, *arguments).result())
    return found


def first_call_row(root, rounds):
    seconds = _in_new_processes(_first_step, rounds, root, 100_000)
    title = (
        "Time to the first step in a new process, against `model.fit`'s: 1,000 rows under `shuffle(100_000)`"
    )
    row(title, milliseconds(seconds, "ours"), ratio(seconds, "ours", "keras"))


def resnet_row(root, rounds):
    seconds = _in_new_processes(_first_step, rounds, root, 10_000_000, True)
    title = "The same for ResNet50, under `shuffle(10_000_000)`"
    row(title, milliseconds(seconds, "ours"), ratio(seconds, "ours", "keras"))


def other_rows(root, rounds):
    first_call_row(root, rounds)
    resnet_row(root, rounds)
    for buffer in (1_000, 100_000, 10_000_000):
        contenders = {way: lambda way=way: _first_step(way, root, buffer) for way in ("ours", "keras")}  # noqa: B023
        seconds = race(contenders, min(rounds, 11))
        title = f"The same in a process that has trained before, under `shuffle({buffer:_})`"
        row(title, milliseconds(seconds, "ours"), ratio(seconds, "ours", "keras"))
    seconds = _resume(root, min(rounds, 5))
    row(
        "A resume 103,000 batches into a shuffled `repeat`, against one after 10",
        milliseconds(seconds, "late"),
        ratio(seconds, "late", "early"),
    )
    for kind, title in (("cache", "a 600 MB `cache()`"), ("arrays", "600 MB of arrays")):
        found = _in_new_processes(_whole_run, rounds, root, kind)
        seconds, peaks = ({way: [each[index] for each in found[way]] for way in found} for index in (0, 1))
        row(
            f"Five epochs on {title}: processor time",
            milliseconds(seconds, "ours"),
            ratio(seconds, "ours", "keras"),
        )
        row(
            "The same: peak memory", f"{np.median(peaks['ours']) / 1e6:.0f} MB", ratio(peaks, "ours", "keras")
        )
