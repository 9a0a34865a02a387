"""Own steps, accumulation, XLA, eager steps and data functions, each against plain NumPy."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import distribute
from tests import toy
from tests.step.strategies.course import CPUS, STRATEGIES
from tests.toy import untuned

X, _ = toy.arrays(24)
Y = X[:, :4] * 2
RATE = 0.1


class OwnStep(sk.Trainer):
    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(batch, training=True)
        variables = self.model.trainable_variables
        self.apply_gradients(
            self.optimizer, zip(tape.gradient(loss, variables), variables, strict=True), loss
        )
        return {"label": batch[1]}


def batches(size, rows=24):
    return untuned(tf.data.Dataset.from_tensor_slices((X[:rows], Y[:rows])).batch(size))


def by_context(context):
    return batches(context.get_per_replica_batch_size(8), rows=20)


def linear(keras, strategy, model_dir=None, cls=sk.Trainer, layers=list, **arguments):
    strategy = STRATEGIES[strategy]() if isinstance(strategy, str) else strategy
    with strategy.scope():
        dense = keras.layers.Dense(4, use_bias=False, kernel_initializer="zeros", name="hidden")
        model = keras.Sequential([keras.Input([toy.FEATURES]), *layers(), dense])
        optimizer = keras.optimizers.SGD(RATE)
    return cls(model, optimizer=optimizer, loss="mse", model_dir=model_dir, progress=False, **arguments)


def assert_descended_over(trainer, *spans):
    kernel = np.zeros((toy.FEATURES, 4))
    for x, y in ((X[slice(*span)], Y[slice(*span)]) for span in spans):
        kernel -= RATE * 2 * x.T @ (x @ kernel - y) / y.size
    np.testing.assert_allclose(trainer.model.get_weights()[0], kernel, atol=1e-5)


pytestmark = pytest.mark.filterwarnings("ignore:.*embeddings")
THIRDS = (0, 8), (8, 16), (16, 24)


@pytest.mark.parametrize("name", ["one_device", "mirrored", "placement", "spmd"])
def test_an_own_step_accumulates(keras, name):
    trainer = linear(keras, name, cls=OwnStep, train_data=batches(8), accumulation_steps=2)
    trainer.add_action((outputs := []).append)
    assert trainer.fit(5).outcome == "data_exhausted"
    assert_descended_over(trainer, (0, 16), (16, 24))
    assert outputs[0]["label"] == pytest.approx(Y.mean(), abs=1e-5)


@pytest.mark.parametrize("name", ["one_device", "mirrored", "spmd"])
def test_jit_compile(keras, name):
    cls = sk.Trainer if name == "mirrored" else OwnStep
    trainer = linear(keras, name, cls=cls, train_data=batches(8), jit_compile=True)
    trainer.fit(3)
    assert_descended_over(trainer, *THIRDS)


@pytest.mark.parametrize(
    ("name", "eagerly"),
    [("one_device", True), ("mirrored", True), ("placement", True), ("placement", False), ("spmd", False)],
)
def test_data_from_a_function(keras, name, eagerly):
    """The last step has a batch for only one of two replicas."""
    trainer = linear(keras, name, train_data=by_context, eval_data=by_context, run_eagerly=eagerly)
    result = trainer.fit(5)
    assert_descended_over(trainer, (0, 8), (8, 16), (16, 20))
    error = X[:20] @ trainer.model.get_weights()[0] - Y[:20]
    assert result.metrics["validation_loss"] == pytest.approx(np.mean(error**2), abs=1e-5)


def test_a_position_in_per_replica_data_does_not_carry_over_to_other_replicas(keras, tmp_path):
    """The two MirroredStrategies have collectives of different sizes, which TensorFlow would mix up."""
    linear(keras, "mirrored", tmp_path, train_data=by_context).fit(1)
    trainer = linear(keras, toy.mirrored(CPUS), tmp_path, train_data=by_context)
    with pytest.warns(match="position in `train_data` does not carry over"):
        trainer.fit(4)
    assert_descended_over(trainer, (0, 8), (0, 8), (8, 16), (16, 20))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("mirrored", {"cls": OwnStep, "jit_compile": True}, "cannot compile your own"),
        ("placement", {"jit_compile": True}, "compiles for one device"),
        ("spmd", {"run_eagerly": True}, "`run_eagerly` cannot be used"),
    ],
)
def test_what_cannot_work_is_refused(keras, name, arguments, message):
    with pytest.raises(ValueError, match=message):
        linear(keras, name, train_data=batches(8), **arguments)


def test_a_mesh_refuses_dropout_without_a_generator(tmp_path):
    tf_keras.backend.experimental.disable_tf_random_generator()
    try:
        dropout = lambda: [tf_keras.layers.Dropout(0.5)]  # noqa: E731
        trainer = linear(tf_keras, "spmd", tmp_path, layers=dropout, train_data=batches(8))
        with pytest.raises(ValueError, match=r"enable_tf_random_generator\(\)"):
            trainer.fit(1)
    finally:
        tf_keras.backend.experimental.enable_tf_random_generator()
    assert tf.train.latest_checkpoint(str(tmp_path)) is None


def test_a_mesh_keeps_whole_batch_statistics_and_undoes_a_bad_steps(keras):
    tf_keras.backend.experimental.enable_tf_random_generator()
    x = np.concatenate([X[:8], X[8:16] * np.nan])
    data = untuned(tf.data.Dataset.from_tensor_slices((x, Y[:16])).batch(8))
    layers = lambda: [keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.5)]  # noqa: E731
    trainer = linear(keras, distribute.SPMDStrategy({"batch": 2}), layers=layers, train_data=data)
    trainer.fit(2)
    np.testing.assert_allclose(trainer.model.layers[0].moving_mean.numpy(), X[:8].mean(0) / 2, atol=1e-6)


def test_a_mesh_and_a_mirrored_strategy_share_a_process():
    """Both would use TensorFlow's first group key, for different devices."""
    mirrored = toy.mirrored(CPUS[:2])
    total = tf.function(
        lambda: mirrored.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", 1.0)),
        autograph=False,
    )
    assert mirrored.experimental_local_results(total()) == (2, 2)
    mesh = distribute.SPMDStrategy({"batch": 2, "model": 2})
    split = mesh.experimental_split_to_logical_devices(tf.ones([4, 4]), [2, 2])
    assert mesh.run(tf.reduce_sum, (split,)) == 16
