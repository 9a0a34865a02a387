"""Strikes runs with kills, signals, pauses and failing storage, through all three ways in, at random moments.

Each run has to end bit for bit where an unbroken one does. Run it with `make chaos`, or `make chaos FAULTS=1000`.
"""

import argparse
import collections
import errno
import json
import multiprocessing
import os
import pathlib
import random
import signal
import tempfile
import threading
import warnings

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions, optimization

LOOP, EVALUATION, FAR = 10, 40, 10**9
# After each but the first, the same call is made again in the same process.
KINDS = {"kill": 1, "SIGTERM": 2, "SIGUSR1": 2, "pause": 2, "storage": 5}


class RollBackNowAndThen(actions.Action):
    """Puts rollbacks among the moments that a fault can hit."""

    when = actions.Every(steps=17 * LOOP)
    rewinds = False
    state = {"last": 0}

    def __call__(self, output):
        if self.run.step > self.state["last"]:
            self.state["last"] = self.run.step
            self.run.request_rollback("on schedule", min_steps_back=3 * LOOP)


class Chaos(actions.Action):
    """From a thread, once the call has begun. It notes each fault in a file before it strikes."""

    def __init__(self, faults, tally):
        self._faults, self._tally, self._failures = faults, tally, []
        replace = os.replace

        def failing(source, target):
            if self._failures:
                code = self._failures.pop()
                raise OSError(code, os.strerror(code))
            replace(source, target)

        os.replace = failing

    def __call__(self, output):
        pass

    def begin(self, run):
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._strike)
        self._thread.start()

    def end(self, outcome):
        self._ended.set()
        self._thread.join()
        self._failures.clear()

    def _strike(self):
        while self._faults and not self._ended.wait(self._faults[0][1]):
            if self._failures or not self.run.activity.has_stepped:
                continue
            kind, delay = self._faults.pop(0)
            with open(self._tally, "a") as tally:
                tally.write(f"{kind}\n")
            if kind == "storage":  # An outage that a retry outlasts, or a full disk, which costs that save.
                self._failures.append(errno.EIO if delay < 0.1 else errno.ENOSPC)
                continue
            if kind == "pause":
                self.run.request_pause("chaos")
            else:
                os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.Signals[kind])
            return


class Runner(sk.StandardTrainer, sk.StandardEvaluator):
    def __init__(self, model, optimizer, loss, train, held_out):
        sk.StandardTrainer.__init__(self, train)
        sk.StandardEvaluator.__init__(self, held_out)
        self.model, self.optimizer, self.loss, self.step = (
            model,
            optimizer,
            loss,
            sk.utils.create_global_step(),
        )

    def train_step(self, iterator):
        x, y = next(iterator)
        with tf.GradientTape() as tape:
            loss = self.loss(y, self.model(x, training=True))
        weights = self.model.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.step.assign_add(1)

    def eval_step(self, iterator):
        x, y = next(iterator)
        return {"validation_loss": self.loss(y, self.model(x))}

    def eval_reduce(self, state=None, step_outputs=None):
        return step_outputs

    def eval_end(self, output):
        return output


def through_trainer(model, optimizer, loss, train, held_out, directory, **options):
    trainer = sk.Trainer(
        model, optimizer=optimizer, loss=loss, train_data=train, eval_data=held_out, model_dir=directory,
        steps_per_loop=LOOP, checkpoint_interval=2 * LOOP, progress=False, **options,
    )  # fmt: skip
    return lambda steps: trainer.fit(steps, eval_interval=EVALUATION)


def through_fit(model, optimizer, loss, train, held_out, directory, **options):
    model.compile(optimizer, loss, jit_compile=False)
    return lambda steps: sk.fit(
        model, train, epochs=steps // EVALUATION, steps_per_epoch=EVALUATION, validation_data=held_out, verbose=0,
        model_dir=directory, checkpoint_interval=2 * LOOP, **options,
    )  # fmt: skip


def through_controller(model, optimizer, loss, train, held_out, directory, **options):
    runner = Runner(model, optimizer, loss, train, held_out)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, global_step=runner.step)
    manager = tf.train.CheckpointManager(
        checkpoint, directory, 5, step_counter=runner.step, checkpoint_interval=LOOP
    )
    controller = sk.GuardedController(
        global_step=runner.step, trainer=runner, evaluator=runner, steps_per_loop=LOOP, checkpoint_manager=manager,
        **options,
    )  # fmt: skip
    return lambda steps: controller.train_and_evaluate(steps, eval_interval=EVALUATION)


WAYS = {"trainer": through_trainer, "fit": through_fit, "controller": through_controller}


def train(way, version, directory, steps, faults, tally):
    library = {"keras": keras, "tf_keras": tf_keras}[version]
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    tf_keras.backend.experimental.enable_tf_random_generator()
    library.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(512, 32)).astype("float32")
    options = tf.data.Options()
    options.autotune.enabled = False
    data = tf.data.Dataset.from_tensor_slices((x, np.argmax(x[:, :4], axis=1))).with_options(options)
    layers = library.layers
    hidden = [layers.Dense(64, "relu"), layers.BatchNormalization(), layers.Dropout(0.1, seed=1)]
    added = [
        actions.Recovery(),
        actions.MagnitudePruning(0.8, begin_step=50, end_step=1000, frequency=50),
        actions.EarlyStopping("validation_loss", "min", patience=FAR),
        RollBackNowAndThen(),
        Chaos(faults, tally),
    ]
    call = WAYS[way](
        library.Sequential([library.Input((32,)), *hidden, layers.Dense(4)]),
        optimization.ExponentialMovingAverage(library.optimizers.Adam()),
        library.losses.SparseCategoricalCrossentropy(from_logits=True),
        data.shuffle(512, seed=1).repeat().batch(16),
        data.batch(512),
        str(directory),
        actions=added,
        signals=[signal.SIGTERM, signal.SIGUSR1],
    )
    while True:
        try:
            call(steps)
        except (
            OSError
        ) as error:  # The disk was full at a save or a rollback that the call could not do without.
            if "No space left" not in str(error):
                raise
        if not faults:
            return


def final_state(directory):
    """The newest checkpoint, and the state saved beside it."""
    newest, state = pathlib.Path(tf.train.latest_checkpoint(directory)), {}
    for prefix in (newest, directory / f"_stationkeep/extras/state.{newest.name}"):
        reader = tf.train.load_checkpoint(str(prefix))
        state |= {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    state["json"] = json.dumps(json.loads(state["json"])["values"]["actions"], sort_keys=True)
    return {key: value for key, value in state.items() if not key.startswith(("save_counter", "_CHECKPOINT"))}


def survives(way, version, count, moments, root):
    # A forked child need not import TensorFlow again, which takes longer than its whole life.
    processes = multiprocessing.get_context("forkserver")
    broken, unbroken, tally = root / "broken", root / "unbroken", root / "tally"

    def run(directory, steps, faults):
        child = processes.Process(target=train, args=(way, version, directory, steps, faults, tally))
        child.start()
        child.join()
        if child.exitcode != (-signal.SIGKILL if faults else 0):
            raise SystemExit(f"A run through {way} ended by itself, with exit code {child.exitcode}.")

    kinds = [*moments.choices(list(KINDS), list(KINDS.values()), k=count - 1), "kill"]
    while kinds:
        own, kinds = kinds[: (end := kinds.index("kill") + 1)], kinds[end:]
        run(broken, FAR // EVALUATION * EVALUATION, [(kind, moments.uniform(0.01, 0.15)) for kind in own])
    [log] = broken.glob("**/events.jsonl")
    reached = max(json.loads(line)["step"] for line in log.read_text().splitlines() if line.endswith("}"))
    for directory in (broken, unbroken):
        run(directory, steps := (reached // EVALUATION + 5) * EVALUATION, [])
    ours, reference = final_state(broken), final_state(unbroken)
    different = [key for key in reference | ours if not np.array_equal(ours.get(key), reference.get(key))]
    litter = [
        path
        for path in broken.rglob("*")
        if "tmp" in path.name or "temp" in path.name or path.name == "staging"
    ]
    if different or litter:
        raise SystemExit(f"Through {way}, different from the unbroken run: {different}\nLitter: {litter}")
    struck = collections.Counter(tally.read_text().split())
    print(
        f"{way}, {version}: after {dict(struck)}, all {len(reference)} tensors at step {steps} are equal.",
        flush=True,
    )
    return struck


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0, help="of the faults and their moments")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--keras", choices=["keras", "tf_keras"], default="keras")
    arguments = parser.parse_args()
    moments, total = random.Random(arguments.seed), collections.Counter()
    for way in arguments.ways:
        with tempfile.TemporaryDirectory() as root:
            count = -(-arguments.faults // len(arguments.ways))
            total += survives(way, arguments.keras, count, moments, pathlib.Path(root))
    print(f"{total.total()} faults in all: {dict(total)}")


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(
        ["tensorflow", "keras", "tf_keras", "stationkeep.trainers.keras_fit.fit"]
    )
    main()
