"""Trains one model on a cluster of local processes. Run it again, and it resumes.

    python examples/multi_worker.py --workers 2 --model-dir runs/multi_worker

On real machines, set TF_CONFIG on each and run the same command there. TensorFlow's servers have no
authentication and listen on every interface, even for a local cluster, so use a network that you trust.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

BATCH = 64


def train(model_dir: str, steps: int) -> None:
    """What every worker runs."""
    import keras
    import numpy as np
    import tensorflow as tf

    import stationkeep as sk

    # The strategy has to precede TensorFlow's first operation.
    strategy = sk.distribute.get_distribution_strategy("multi_worker_mirrored")
    x = np.random.default_rng(0).normal(size=(5000, 8)).astype("float32")
    y = (x[:, 0] * x[:, 1] > 0).astype("int32")

    def train_data(context: tf.distribute.InputContext) -> tf.data.Dataset:
        rows = tf.data.Dataset.from_tensor_slices((x[:4000], y[:4000]))
        own = rows.shard(context.num_input_pipelines, context.input_pipeline_id)
        return own.shuffle(1000, seed=0).repeat().batch(max(1, BATCH // context.num_replicas_in_sync))

    with strategy.scope():
        trainer = sk.Trainer(
            keras.Sequential([keras.Input([8]), keras.layers.Dense(32, "relu"), keras.layers.Dense(2)]),
            optimizer=sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.01)),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
            train_data=train_data,
            eval_data=tf.data.Dataset.from_tensor_slices((x[4000:], y[4000:])).batch(BATCH),
            model_dir=model_dir,
            actions=[sk.actions.Recovery(), sk.actions.ExportBest("accuracy", mode="max")],
        )
    trainer.fit(steps, eval_interval=100)


def launch(workers: int) -> int:
    """Runs this command once for each worker, and returns an exit status."""
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)]
        hosts = [f"127.0.0.1:{server.getsockname()[1]}" for server in free]
    processes = []
    for index in range(workers):
        config = {"cluster": {"worker": hosts}, "task": {"type": "worker", "index": index}}
        environment = {**os.environ, "TF_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"}
        processes.append(subprocess.Popen([sys.executable, *sys.argv], env=environment))

    def pass_on(number: int, _: object) -> None:
        for process in processes:
            process.send_signal(number)

    # Ctrl-C reaches the workers by itself. On either signal they save, and then end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, pass_on)
    return max(process.wait() != 0 for process in processes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--model-dir", default="runs/multi_worker")
    arguments = parser.parse_args()
    if arguments.workers < 1:
        parser.error(f"--workers must be at least 1. Received: {arguments.workers}")
    if "TF_CONFIG" in os.environ:
        train(arguments.model_dir, arguments.steps)
    else:
        sys.exit(launch(arguments.workers))
