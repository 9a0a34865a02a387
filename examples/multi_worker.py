"""Trains one model on a cluster of local processes. Run it again, and it resumes.

    stationkeep run --workers 2 -- python examples/multi_worker.py

On real machines, set TF_CONFIG on each and run the script there. TensorFlow's servers have no
authentication and listen on every interface, even for a local cluster, so use a network that you trust.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf

import stationkeep as sk

BATCH = 64


def train(model_dir: str, steps: int) -> None:
    """What every worker runs."""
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--model-dir", default="runs/multi_worker")
    arguments = parser.parse_args()
    train(arguments.model_dir, arguments.steps)
