"""How long a save holds training up in a bucket, against a local directory. It needs `unshare -n` and MinIO."""

import argparse
import tempfile

import tensorflow as tf
import tf_keras

import stationkeep as sk
from benchmarks.speed.rounds import Stopwatch, milliseconds, race, ratio, row, table, untuned
from tests.storage.buckets import server

NETWORKS = ("MobileNetV2", "ResNet50")
# The loop after which a call asks for its save. The next loop is its last.
SAVED_AT = 3


class SaveOnce(Stopwatch):
    def __call__(self, output):
        super().__call__(output)
        if len(self.times) == SAVED_AT + 1:
            self.run.request_checkpoint()


def contender(network, model_dir):
    """It measures how much longer a save and the next step, which pays for the copy, take than a step alone."""
    batch = tf.random.uniform([2, 32, 32, 3], seed=0), tf.constant([0, 1])
    trainer = sk.Trainer(
        getattr(tf_keras.applications, network)(weights=None, input_shape=(32, 32, 3)),
        optimizer=sk.optimization.ExponentialMovingAverage(tf_keras.optimizers.legacy.Adam(1e-5)),
        loss="sparse_categorical_crossentropy", train_data=untuned(tf.data.Dataset.from_tensors(batch).repeat()),
        model_dir=model_dir, actions=[watch := SaveOnce()], steps_per_loop=1, checkpoint_interval=10**9,
        max_to_keep=1, progress=False,
    )  # fmt: skip

    def stall():
        trainer.fit(int(trainer.global_step) + SAVED_AT + 1)
        *_, before, saved, after = watch.times
        return (after - saved) - (saved - before)

    return stall


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, server.running(root):
        table("Stall of a save", "On a disk", "In a bucket", "Ratio")
        for network in arguments.networks:
            places = {"disk": f"{root}/{network}", "bucket": f"s3://{server.new_bucket()}/run"}
            seconds = race(
                {name: contender(network, place) for name, place in places.items()}, arguments.rounds
            )
            row(network, *(milliseconds(seconds, name) for name in places), ratio(seconds, "bucket", "disk"))


if __name__ == "__main__":
    main()
