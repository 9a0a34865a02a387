"""TensorFlow gives every MirroredStrategy, and DTensor, the same collective keys."""

import tensorflow as tf

from stationkeep import distribute
from tests import toy
from tests.faults.children import exit_code, start


def train_under_each():
    cpus = distribute.use_cpu_devices(4)
    for make in (
        lambda: tf.distribute.MirroredStrategy(cpus[:2]),
        lambda: tf.distribute.MirroredStrategy(cpus[:3]),
        lambda: distribute.SPMDStrategy({"batch": 4}),
    ):
        trainer = toy.trainer(toy.KERAS["keras3"], stateful=False, strategy=make(), eval_data=None)
        assert trainer.fit(2).step == 2


def test_trainers_under_different_strategies_follow_one_another():
    """In a process of its own, since a clash would abort the collectives of every later test."""
    assert exit_code(start(train_under_each)) == 0
