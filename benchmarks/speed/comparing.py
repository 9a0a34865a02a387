"""What it costs to describe an experiment and compare it with its directory's."""

import contextlib
import statistics
import tempfile
import time
from unittest import mock

import keras
import numpy as np

import stationkeep as sk
from benchmarks.speed.rounds import ratio, row
from stationkeep.session.experiment import data
from stationkeep.session.experiment.experiment import ComparedExperiment
from stationkeep.trainers import model_dir

_MEASURED = [
    (data, "of_python_data"),
    (model_dir.ModelDir, "describe"),
    *((ComparedExperiment, name) for name in ("begin_call", "admit", "recorded")),
]


class _FirstStep(BaseException):
    pass


class _Stop(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        raise _FirstStep


@contextlib.contextmanager
def _timing_the_comparison():
    """Yields a list of the seconds in each outermost call. The rest of a start varies by more than all of these."""
    seconds, depth = [], [0]

    def timed(function):
        def call(*arguments, **named):
            began, depth[0] = time.perf_counter(), depth[0] + 1
            try:
                return function(*arguments, **named)
            finally:
                depth[0] -= 1
                seconds.extend([time.perf_counter() - began] * (not depth[0]))

        return call

    with contextlib.ExitStack() as stack:
        for holder, name in _MEASURED:
            stack.enter_context(mock.patch.object(holder, name, timed(getattr(holder, name))))
        yield seconds


def _resumes(root, make_model, make_data, rounds):
    """Returns the seconds up to the end of a resumed run's first step, with the comparison and without it."""
    options = {"steps_per_epoch": 1, "verbose": 0, "model_dir": tempfile.mkdtemp(dir=root)}
    sk.fit(make_model(), **make_data(), **options)
    found = {"with": [], "without": []}
    for _ in range(rounds):
        model, arguments = make_model(), make_data()
        with _timing_the_comparison() as comparing, contextlib.suppress(_FirstStep):
            began = time.perf_counter()
            sk.fit(model, **arguments, epochs=2, callbacks=[_Stop()], **options)
        found["with"].append(time.perf_counter() - began)
        found["without"].append(found["with"][-1] - sum(comparing))
    return found


def _resnet(is_frozen):
    base = keras.applications.ResNet50(
        weights=None, input_shape=(64, 64, 3), include_top=False, pooling="avg"
    )
    base.trainable = not is_frozen
    (model := keras.Sequential([base, keras.layers.Dense(10)])).compile("adam", "mse")
    return model


def _linear():
    (model := keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])).compile("sgd", "mse")
    return model


class _Rows(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 8

    def __getitem__(self, index):
        return self.x[8 * index :][:8], self.y[8 * index :][:8]


def other_rows(root, rounds):
    random, rounds = np.random.default_rng(0), min(rounds, 5)
    images = {"x": random.random((8, 64, 64, 3), "float32"), "y": random.random((8, 10), "float32")}
    for title, is_frozen in (("ResNet50", False), ("the same, frozen", True)):
        seconds = _resumes(root, lambda: _resnet(is_frozen), lambda: images, rounds)  # noqa: B023
        extra = statistics.median(np.subtract(seconds["with"], seconds["without"]))
        name = f"A resume up to its first step, against the same without the comparison: {title}"
        row(name, f"{extra * 1e3:.0f} ms more", ratio(seconds, "with", "without"))
    for title, width, holder in (
        ("images", 784, None),
        ("rows of 16 floats", 16, None),
        ("a `PyDataset`", 784, _Rows),
    ):
        x, y = (random.random((10**9 // 4 // (width + 1), size), "float32") for size in (width, 1))
        given = (lambda: {"x": holder(x, y)}) if holder else (lambda: {"x": x, "y": y, "batch_size": 8})  # noqa: B023
        seconds = _resumes(root, _linear, given, rounds)
        extra = statistics.median(np.subtract(seconds["with"], seconds["without"]))
        row(f"Comparing 1 GB of arrays: {title}", f"{extra * 1e3:.0f} ms", "")
