"""Costs that grow with the weights: the average's update, the swap, and a checkpoint."""

import concurrent.futures
import functools
import multiprocessing
import os
import pathlib
import tempfile
from unittest import mock

import tensorflow as tf
import tf_keras
from official.modeling import optimization as garden

import stationkeep as sk
from benchmarks.speed.rounds import Stopwatch, against_both, race, row, timed, untuned
from stationkeep.optimization.adapters import adapt

NETWORKS = {"ResNet-50": tf_keras.applications.ResNet50, "MobileNetV2": tf_keras.applications.MobileNetV2}
NOTHING = untuned(tf.data.Dataset.from_tensors([0.0]).repeat())


class UpdatesOnly(sk.Trainer):
    """Its step is an update with no forward pass, so that the copy which a save defers to it stands out."""

    def train_step(self, batch):
        pairs = [(tf.fill(v.shape, batch[0] + 1e-3), v) for v in self.model.trainable_variables]
        self.apply_gradients(self.optimizer, pairs, batch[0])


def saving_trainer(model):
    optimizer = sk.optimization.ExponentialMovingAverage(tf_keras.optimizers.legacy.Adam())
    return UpdatesOnly(model, optimizer=optimizer, train_data=NOTHING, steps_per_loop=1, progress=False)


class SaveAtThird(Stopwatch):
    def __call__(self, output):
        super().__call__(output)
        if len(self.times) == 4:
            self.run.request_checkpoint()


def stall(trainer):
    """A contender: how much longer a save and the next update take than an update alone."""

    trainer.add_action(watch := SaveAtThird())

    def contender():
        trainer.fit(int(trainer.global_step) + 4)
        *_, second, third, fourth = watch.times
        return (fourth - third) - (third - second)

    return contender


def main_rows(root, rounds):
    for name, network in NETWORKS.items():
        _rows(name, network, root, rounds)


def _rows(name, network, root, rounds):
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")  # Model Garden's swap needs one.
    with strategy.scope():
        model = network(weights=None)
        theirs = garden.ExponentialMovingAverage(tf_keras.optimizers.legacy.Adam())
        theirs.shadow_copy(model)
        zeros = [(tf.zeros_like(v), v) for v in model.trainable_variables]
    strategy.run(lambda: theirs.apply_gradients(zeros))
    trainer = saving_trainer(network(weights=None))
    our_stall = stall(trainer)
    our_stall()
    weights = model.trainable_variables
    sums = [tf.Variable(tf.zeros_like(weight)) for weight in weights]

    def add():
        for total, weight in zip(sums, weights, strict=True):
            total.assign_add(weight)

    def in_scope(call):
        with strategy.scope():
            call()

    def five(function):
        compiled = tf.function(lambda: (function(), None)[1], autograph=False)
        return timed(lambda: [compiled() for _ in range(5)])

    updates = {
        "limit": five(add),
        "garden": five(functools.partial(in_scope, functools.partial(theirs.update_average, strategy))),
        "ours": five(adapt(trainer.optimizer).averages.update),
    }
    against_both(f"EMA update alone, {name}", race(updates, rounds), per=5)
    swaps = {
        "garden": timed(lambda: [in_scope(theirs.swap_weights) for _ in range(2)]),
        "ours": timed(lambda: [trainer.optimizer.swap_weights() for _ in range(2)]),
    }
    against_both(f"Swap, {name}", race(swaps, rounds), per=2)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=theirs)
    manager = tf.train.CheckpointManager(checkpoint, tempfile.mkdtemp(dir=root), max_to_keep=1)
    against_both(
        f"Checkpoint stall, {name}", race({"garden": timed(manager.save), "ours": our_stall}, min(rounds, 7))
    )


def peak_bytes():
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def memory_of_saving():
    """The bytes that saving adds to the peak, and those of the state."""
    # A tiny run loads the code first, so that it does not count.
    saving_trainer(tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(1,))])).fit(1)
    layers = [tf_keras.layers.Dense(1000, use_bias=False) for _ in range(27)]
    trainer = saving_trainer(tf_keras.Sequential([tf_keras.Input((1000,)), *layers]))
    trainer.as_orbit().train(tf.constant(20))
    before = peak_bytes()
    trainer.add_action(SaveAtThird())
    trainer.fit(60)
    return peak_bytes() - before, 4 * 4 * trainer.model.count_params()


def other_rows(root, rounds):
    allocators = {
        "against the state's size": {},
        "with an allocator that gives back what is freed": {
            "TF_ENABLE_ONEDNN_OPTS": "0",
            "MALLOC_MMAP_THRESHOLD_": "1000000",
        },
        "with oneDNN off and glibc's defaults": {"TF_ENABLE_ONEDNN_OPTS": "0"},
    }
    for title, variables in allocators.items():
        # In a new process, since TensorFlow's allocator keeps what earlier saves have freed.
        with (
            mock.patch.dict(os.environ, variables),
            concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            extra, state = process.submit(memory_of_saving).result()
        row(f"Peak memory added by saving, {title}", f"{extra / 1e6:.0f} MB", f"{extra / state:.2f}x")
