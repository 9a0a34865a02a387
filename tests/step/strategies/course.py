"""One eventful run, to be taken under any strategy: pruning, a skipped step, a rollback and uneven batches."""

import numpy as np
import pytest
import tensorflow as tf

from stationkeep import actions, distribute
from tests import toy
from tests.toy import untuned

CPUS = [f"/cpu:{index}" for index in range(4)]
STRATEGIES = {
    "default": tf.distribute.get_strategy,
    "one_device": lambda: tf.distribute.OneDeviceStrategy(CPUS[1]),
    "mirrored": lambda: toy.mirrored(CPUS[:2]),
    "placement": lambda: distribute.LogicalDeviceStrategy([CPUS[:2], CPUS[2:]]),
    "spmd": lambda: distribute.SPMDStrategy(
        {"batch": 2, "model": 2}, layouts={"hidden/kernel": [None, "model"], "embeddings": [None, "model"]}
    ),
}
WORDS, HALFWAY, END = 10, 8, 12
EVAL_ROWS = 9


def arrays(rows, seed=0):
    x, y = toy.arrays(rows, seed)
    return {"x": x, "word": (np.arange(rows, dtype="int32") * 7) % WORDS}, y


def train_data():
    """Epochs of 8, 8 and 1 rows, so the last leaves a replica with none. The second batch of all is NaN."""

    def spoiled(index, batch):
        features, y = batch
        return {**features, "x": features["x"] * tf.where(index == 1, np.nan, 1.0)}, y

    epoch = tf.data.Dataset.from_tensor_slices(arrays(17)).shuffle(17, seed=1).batch(8)
    return untuned(epoch.repeat().enumerate().map(spoiled))


def eval_data():
    return tf.data.Dataset.from_tensor_slices(arrays(EVAL_ROWS, seed=1)).batch(8)


def model(keras, seed=0):
    """Its last layer is on each replica's second device. The embedding's gradient is sparse."""

    class Partitioned(keras.Model):
        def __init__(self):
            super().__init__()
            initial = keras.initializers.GlorotUniform
            self.words = keras.layers.Embedding(WORDS, 8, embeddings_initializer=initial(seed + 3))
            self.hidden = keras.layers.Dense(8, "tanh", kernel_initializer=initial(seed + 1), name="hidden")
            self.logits = keras.layers.Dense(toy.CLASSES, kernel_initializer=initial(seed + 2), name="logits")
            with second_device():
                self.logits.build((None, 8))

        @tf.autograph.experimental.do_not_convert
        def call(self, features, training=None):
            hidden = self.hidden(features["x"]) + self.words(features["word"])
            with second_device():
                return self.logits(hidden)

    return Partitioned()


def second_device():
    is_placed = isinstance(tf.distribute.get_strategy(), distribute.LogicalDeviceStrategy)
    return distribute.logical_device(int(is_placed))


def trainer(keras, name, model_dir=None, *, seed=0, **arguments):
    strategy = STRATEGIES[name]()
    with strategy.scope():
        built = model(keras, seed)
    defaults = {
        "train_data": train_data(),
        "eval_data": eval_data(),
        "steps_per_loop": 4,
        "checkpoint_interval": 4,
    }
    return toy.trainer(keras, model_dir, strategy=strategy, model=built, **{**defaults, **arguments})


def eventful(keras, name, model_dir, **arguments):
    """Returns the trainer and its pruning action. The weights turn to NaN at step 5, once."""
    pruning = actions.MagnitudePruning(0.5, begin_step=2, end_step=10, frequency=4)
    added = [actions.Recovery(), pruning, toy.Once(5, toy.poison)]
    return trainer(keras, name, model_dir, actions=added, **arguments), pruning


def assert_close(first, second):
    """Every weight, slot, average, mask and counter of two saved states."""
    first, second = dict(first), dict(second)
    own, other = (tf.nest.flatten(each.pop("actions")) for each in (first, second))
    assert own == pytest.approx(other, abs=1e-4)  # `Recovery` remembers losses.
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_allclose(first[key], second[key], atol=1e-4, rtol=0, err_msg=key)
