"""Four small networks, and a run of each that meets a NaN batch and a divergence."""

import dataclasses
import warnings

import numpy as np
import tensorflow as tf

import stationkeep as sk
from tests import toy
from tests.accelerators import steps

LENGTH, WORDS = 6, 50


def on_sequences(keras, policy, network):
    layers, own = keras.layers, {"dtype": policy}
    inputs = {"words": keras.Input((LENGTH,), dtype="int32"), "weights": keras.Input((LENGTH, 1))}
    hidden = layers.Multiply(**own)([layers.Embedding(WORDS, 16, **own)(inputs["words"]), inputs["weights"]])
    if network == "attention":
        hidden = layers.MultiHeadAttention(2, 8, **own)(hidden, hidden)
    pool = layers.LSTM(16, **own) if network == "lstm" else layers.GlobalAveragePooling1D(**own)
    return keras.Model(inputs, layers.Dense(toy.CLASSES)(pool(hidden)))


def sequences(bad):
    def batch(index):
        words = tf.random.stateless_uniform([steps.BATCH, LENGTH], [index, 0], 0, WORDS, tf.int32)
        weights = tf.ones([steps.BATCH, LENGTH, 1]) * tf.where(index == bad, np.nan, 1.0)
        return {"words": words, "weights": weights}, words[:, -1] % toy.CLASSES

    return toy.untuned(tf.data.Dataset.range(100).map(batch))


@dataclasses.dataclass(frozen=True)
class Case:
    network: str
    version: str
    policy: str = "float32"
    jit_compile: bool = False
    is_deterministic: bool = True
    hides_the_gpu: bool = False

    def __str__(self):
        return f"{self.network}-{self.version}-{self.policy}-{'xla' if self.jit_compile else 'graph'}"


def poison(run):
    run.model.trainable_weights[-1].assign(run.model.trainable_weights[-1] * np.nan)


def train(case, directory, epochs):
    """Trains in epochs of 10 steps, in a new process. Batch 14 is NaN, and step 30 ruins the weights once."""
    if case.hides_the_gpu:
        tf.config.set_visible_devices([], "GPU")
    if case.is_deterministic:
        tf.config.experimental.enable_op_determinism()
    keras = toy.KERAS[case.version]
    keras.utils.set_random_seed(0)
    if case.network == "convolution":
        model, data = steps.network(keras, case.policy), steps.data(bad=13)
    else:
        model, data = on_sequences(keras, case.policy, case.network), sequences(bad=13)
    optimizer = keras.optimizers.Adam(0.01)
    if case.policy == "mixed_float16":
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=128.0)
    model.compile(
        sk.optimization.ExponentialMovingAverage(optimizer), steps.loss(keras), jit_compile=case.jit_compile
    )
    added = [sk.actions.MagnitudePruning(0.5, begin_step=5, end_step=15, frequency=5), toy.Once(30, poison)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The event log has them.
        sk.fit(model, data, epochs=epochs, steps_per_epoch=10, verbose=0, model_dir=directory, actions=added)
    is_on_a_gpu = "GPU" in tf.convert_to_tensor(model.trainable_weights[-1]).device
    assert is_on_a_gpu == bool(tf.config.list_logical_devices("GPU"))
    kernel = [weight.numpy() for weight in model.trainable_weights if len(weight.shape) == 2][-1]
    assert np.isfinite(kernel).all() and np.mean(kernel == 0) == 0.5


def run_out_of_memory(directory):
    """Trains for two epochs, and then asks a step for more memory than any device has."""
    keras, size = toy.KERAS["keras3"], tf.Variable(1, dtype=tf.int64, trainable=False)

    class Greedy(sk.Action):
        changes_training = False

        def before_loop(self, run):
            size.assign(1 if run.step < 20 else 2**42)

        def before_update(self, update):
            update.skip_if(tf.reduce_sum(tf.random.stateless_uniform([size], [0, 0])) < 0)

        def __call__(self, output): ...

    (model := steps.network(keras)).compile("adam", steps.loss(keras), jit_compile=False)
    try:
        sk.fit(
            model,
            steps.data(),
            epochs=3,
            steps_per_epoch=10,
            verbose=0,
            model_dir=directory,
            actions=[Greedy()],
        )
    except tf.errors.ResourceExhaustedError:
        assert sk.load_weights(model, directory) == 20
    else:
        raise AssertionError("The step has found its memory.")
