"""Large models of which a step changes little: an embedding table, and a frozen base."""

import concurrent.futures
import multiprocessing
import pathlib
import tempfile
import time

import numpy as np
import tensorflow as tf
import tf_keras

import stationkeep as sk
from benchmarks.speed.rounds import fitting, milliseconds, race, ratio, row
from benchmarks.speed.steps import FAR, bare, cached, cross_entropy
from benchmarks.speed.weights import NOTHING, UpdatesOnly, peak_bytes
from stationkeep.optimization import ExponentialMovingAverage

ROWS, layers, legacy = 1_000_000, tf_keras.layers, tf_keras.optimizers.legacy


def recommender():
    """256 examples of 8 ids each make a step's 2,048."""
    table = layers.Embedding(ROWS, 32)
    return tf_keras.Sequential(
        [
            tf_keras.Input((8,), dtype="int32"),
            table,
            layers.Flatten(),
            layers.Dense(64, "relu"),
            layers.Dense(10),
        ]
    )


def clicks():
    return cached(np.random.default_rng(0).integers(ROWS, size=(256_000, 8), dtype="int32"), batch=256)


def table_rows(root, rounds):
    def guarded(optimizer):
        trainer = sk.Trainer(
            recommender(), optimizer=optimizer, loss=cross_entropy, train_data=clicks(),
            model_dir=tempfile.mkdtemp(dir=root), actions=[sk.actions.Recovery()], steps_per_loop=100,
            checkpoint_interval=FAR, max_to_keep=1, save_data_position=False,
        )  # fmt: skip
        return fitting(trainer, 1000, after_loops=1)

    seconds = race(
        {
            "limit": bare(recommender(), clicks(), 1000, 100, legacy.Adagrad),
            "plain": guarded(legacy.Adagrad()),
            "averaged": guarded(ExponentialMovingAverage(legacy.Adagrad())),
        },
        min(rounds, 11),
    )
    titles = {
        "plain": "A step on a 1,000,000 x 32 table, against the bare loop",
        "averaged": "The same with EMA",
    }
    for name, title in titles.items():
        row(title, milliseconds(seconds, name, 1000), ratio(seconds, name, "limit"))


def fine_tuned(frozen_layers=64, *, is_frozen=True):
    """Layers of 4 MB each, under a head of 1 MB."""
    base = [layers.Dense(1024, use_bias=False, trainable=not is_frozen) for _ in range(frozen_layers)]
    return tf_keras.Sequential([tf_keras.Input((1024,)), *base, layers.Dense(256, use_bias=False)])


def updating(model, optimizer, **arguments):
    return UpdatesOnly(model, optimizer=optimizer, train_data=NOTHING, progress=False, **arguments)


def files_in(directory):
    statuses = (path.stat() for path in pathlib.Path(directory).rglob("*") if path.is_file())
    return {(status.st_ino, status.st_mtime_ns): status.st_size for status in statuses}


def save_rows(root, rounds):
    new_bytes = {}

    def saving(name, model):
        """From the request until the checkpoint is on the disk. It is a call's last, after two that it waits for."""
        directory, seen = tempfile.mkdtemp(dir=root), {}
        trainer = updating(
            model, legacy.SGD(), model_dir=directory, steps_per_loop=1, checkpoint_interval=1, max_to_keep=2
        )

        def note(output):
            step = int(trainer.global_step)
            while step == seen["end"] and not tf.train.latest_checkpoint(directory).endswith(f"-{step - 1}"):
                time.sleep(0.2)
            time.sleep(0.2)  # The oldest checkpoint is deleted last.
            seen.update(files=files_in(directory) if step == seen["end"] else {}, time=time.perf_counter())

        trainer.add_action(note)

        def contender():
            seen["end"] = int(trainer.global_step) + 3
            trainer.fit(seen["end"])
            seconds = time.perf_counter() - seen["time"]
            new_bytes[name] = sum(
                size for key, size in files_in(directory).items() if key not in seen["files"]
            )
            return seconds

        return contender

    models = {"frozen": fine_tuned(), "all": fine_tuned(is_frozen=False)}
    seconds = race({name: saving(name, model) for name, model in models.items()}, min(rounds, 11))
    title = "A save with 256 MB frozen and 1 MB trained, against saving it all"
    row(f"{title}: time", milliseconds(seconds, "frozen"), ratio(seconds, "frozen", "all"))
    row(
        "The same: new bytes",
        f"{new_bytes['frozen'] / 1e6:.2f} MB",
        f"{new_bytes['frozen'] / new_bytes['all']:.3f}x",
    )


def averaging(model, root, trainable_weights_only=False):
    optimizer = ExponentialMovingAverage(legacy.SGD(), trainable_weights_only)
    return updating(
        model, optimizer, model_dir=tempfile.mkdtemp(dir=root), checkpoint_interval=FAR, max_to_keep=1
    )


def memory_of_averaging(root):
    """The bytes that averaging all the weights adds to the peak."""
    model = fine_tuned()
    updating(model, legacy.SGD()).as_orbit().train(tf.constant(20))
    before = peak_bytes()
    averaging(model, root).as_orbit().train(tf.constant(20))
    return peak_bytes() - before


def average_rows(root, rounds):
    contenders = {
        only: fitting(averaging(fine_tuned(), root, only), 1000, after_loops=1) for only in (False, True)
    }
    seconds = race(contenders, min(rounds, 7))
    title = "An update that also averages those 256 MB, against one that averages the trained part"
    row(title, milliseconds(seconds, False, 1000), ratio(seconds, False, True))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        extra = process.submit(memory_of_averaging, root).result()
    row(
        "The peak memory that it adds, against the model's size",
        f"{extra / 1e6:.0f} MB",
        f"{extra / 257 / 2**20:.2f}x",
    )


def other_rows(root, rounds):
    for rows in (table_rows, save_rows, average_rows):
        rows(root, rounds)
