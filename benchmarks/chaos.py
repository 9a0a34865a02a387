"""Kills a run with SIGKILL at random moments, and checks that it ends bit for bit where an unbroken one does.

Run it with `make chaos`, or `make chaos KILLS=200`.
"""

import argparse
import json
import multiprocessing
import pathlib
import random
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions, optimization

LOOP = 10


class RollBackNowAndThen(actions.Action):
    """Puts rollbacks among the moments that a kill can hit."""

    when = actions.Every(steps=17 * LOOP)
    rewinds = False
    state = {"last": 0}

    def __call__(self, output):
        if self.run.step > self.state["last"]:
            self.state["last"] = self.run.step
            self.run.request_rollback("on schedule", min_steps_back=3 * LOOP)


def train(version, directory, steps, is_training):
    library = {"keras": keras, "tf_keras": tf_keras}[version]
    tf_keras.backend.experimental.enable_tf_random_generator()
    library.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(512, 32)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, np.argmax(x[:, :4], axis=1)))
    layers = library.layers
    hidden = [layers.Dense(256, "relu"), layers.BatchNormalization(), layers.Dropout(0.1, seed=1)]
    trainer = sk.Trainer(
        library.Sequential([library.Input((32,)), *hidden, layers.Dense(4)]),
        optimizer=optimization.ExponentialMovingAverage(library.optimizers.Adam()),
        loss=library.losses.SparseCategoricalCrossentropy(from_logits=True),
        train_data=data.shuffle(512, seed=1).repeat().batch(16),
        eval_data=data.batch(256),
        model_dir=directory,
        steps_per_loop=LOOP,
        checkpoint_interval=2 * LOOP,
        progress=False,
        actions=[
            actions.Recovery(),
            actions.MagnitudePruning(0.8, begin_step=50, end_step=1000, frequency=50),
            actions.EMACheckpointing(),
            actions.ExportBest("validation_loss", "min"),
            actions.EarlyStopping("validation_loss", "min", patience=10**6),
            RollBackNowAndThen(),
            lambda output: is_training.set(),
        ],
    )
    trainer.fit(steps, eval_interval=4 * LOOP)


def final_state(directory):
    """The newest checkpoint, the state saved beside it, and both exports."""
    newest = pathlib.Path(tf.train.latest_checkpoint(directory))
    exports = [tf.train.latest_checkpoint(directory / name) for name in ("best", "ema_checkpoints")]
    state = {}
    for index, prefix in enumerate(
        [newest, directory / f"_stationkeep/extras/state.{newest.name}", *exports]
    ):
        reader = tf.train.load_checkpoint(str(prefix))
        state |= {(index, key): reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    state[1, "json"] = json.dumps(json.loads(state[1, "json"])["values"]["actions"], sort_keys=True)
    return state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    parser.add_argument("--keras", choices=["keras", "tf_keras"], default="keras")
    arguments = parser.parse_args()
    # A forked child need not import TensorFlow again, which takes longer than its whole life.
    processes, moments = multiprocessing.get_context("forkserver"), random.Random(arguments.seed)

    def run(directory, steps, kill_after=None):
        is_training = processes.Event()
        child = processes.Process(target=train, args=(arguments.keras, directory, steps, is_training))
        child.start()
        if kill_after is not None:
            # One kill in five comes while the run is starting, restoring and tidying up.
            if moments.random() < 0.8:
                is_training.wait(120)
            time.sleep(kill_after)
            child.kill()
        child.join()
        if child.exitcode != (0 if kill_after is None else -9):
            raise SystemExit(f"A run ended by itself, with exit code {child.exitcode}.")

    with tempfile.TemporaryDirectory() as root:
        broken, unbroken = pathlib.Path(root, "broken"), pathlib.Path(root, "unbroken")
        for kill in range(arguments.kills):
            run(broken, 10**9, kill_after=moments.uniform(0, 1.5))
            print(
                f"kill {kill + 1}: newest is {pathlib.Path(tf.train.latest_checkpoint(broken) or 'none').name}"
            )
        events = (broken / "events.jsonl").read_text().splitlines()
        steps = max(json.loads(line)["step"] for line in events if line.endswith("}")) // 40 * 40 + 200
        for directory in (broken, unbroken):
            run(directory, steps)
        ours, reference = final_state(broken), final_state(unbroken)
        different = [key for key in reference | ours if not np.array_equal(ours.get(key), reference.get(key))]
        litter = [
            path
            for path in broken.rglob("*")
            if "tmp" in path.name or "temp" in path.name or path.name == "staging"
        ]
    if different or litter:
        raise SystemExit(f"Different from the unbroken run: {different}\nLitter: {litter}")
    print(
        f"After {arguments.kills} kills, all {len(reference)} tensors at step {steps} equal an unbroken run's."
    )


if __name__ == "__main__":
    main()
