"""State that a step changes and that no checkpoint of the model would hold."""

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from tests import toy


def on_top(keras, *layers):
    head = keras.layers.Dense(toy.CLASSES, kernel_initializer=keras.initializers.GlorotUniform(1))
    return keras.Sequential([keras.Input((toy.FEATURES,), batch_size=toy.BATCH), *layers, head])


class GlobalNoise(keras3.layers.Layer):
    def call(self, x):
        return x + keras3.random.normal(keras3.ops.shape(x))

    def compute_output_shape(self, shape):
        return shape


def global_seed(directory, **arguments):
    keras3.backend.clear_session(free_memory=False)
    keras3.utils.set_random_seed(5)
    tf.random.set_seed(None)
    return toy.trainer(keras3, directory, model=on_top(keras3, GlobalNoise()), **arguments)


class Seeded(sk.Trainer):
    def __init__(self, *args, **kwargs):
        self.seeds = keras3.random.SeedGenerator(3)
        super().__init__(*args, **kwargs)

    def compute_loss(self, batch, training):
        noise = keras3.random.normal([toy.FEATURES], seed=self.seeds)
        return super().compute_loss((batch[0] + noise, batch[1]), training)


def seed_on_the_trainer(directory, **arguments):
    return toy.trainer(keras3, directory, cls=Seeded, **arguments)


def generator_in_the_loss(directory, is_traced_already=False, **arguments):
    with (arguments.get("strategy") or tf.distribute.get_strategy()).scope():
        generator = tf.random.Generator.from_seed(3)

    def draw():
        return generator.normal([toy.CLASSES])

    noise = tf.function(draw).get_concrete_function() if is_traced_already else draw

    def loss(y, logits):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits + noise())

    loss.generator = generator  # A traced function does not keep it alive.

    return toy.trainer(tf_keras, directory, loss=loss, **arguments)


def stateful_rnn(directory, keras=tf_keras, **arguments):
    initial = keras.initializers.GlorotUniform(2)
    rnn = keras.layers.SimpleRNN(4, stateful=True, kernel_initializer=initial, recurrent_initializer=initial)
    return toy.trainer(keras, directory, model=on_top(keras, keras.layers.Reshape((3, 2)), rnn), **arguments)


class Renormalized(keras3.layers.Dense):
    """Like `SpectralNormalization`, it changes a trained weight in the forward pass."""

    def call(self, x):
        self.kernel.assign(self.kernel * 0.99)
        return super().call(x)


def weight_changed_in_the_forward_pass(directory, **arguments):
    layer = Renormalized(4, kernel_initializer=keras3.initializers.GlorotUniform(2))
    return toy.trainer(keras3, directory, model=on_top(keras3, layer), **arguments)


CASES = {
    "Keras 3's global seed": (global_seed, {}),
    "a seed on the trainer": (seed_on_the_trainer, {}),
    "a generator in the loss": (generator_in_the_loss, {}),
    "one in a function that is traced already": (generator_in_the_loss, {"is_traced_already": True}),
    "one in an eager step": (generator_in_the_loss, {"run_eagerly": True}),
    "one on two replicas": (generator_in_the_loss, {"strategy": ["/cpu:0", "/cpu:1"]}),
    "a stateful RNN": (stateful_rnn, {}),
    "a weight": (weight_changed_in_the_forward_pass, {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_skip_an_evaluation_a_rollback_and_a_resume_leave_no_trace_in_it(case, tmp_path):
    make, arguments = CASES[case]
    if "strategy" in arguments:
        arguments = {"strategy": toy.mirrored(arguments["strategy"])}
    without_third = toy.train_data().enumerate().filter(lambda i, _: i != 2).map(lambda _, batch: batch)
    unbroken = make(tmp_path / "unbroken", train_data=without_third, eval_data=None, **arguments)
    unbroken.fit(19)
    for steps in (10, 20):
        broken = make(
            tmp_path / "broken",
            train_data=toy.train_data(lambda i: i == 2),
            eval_data=toy.eval_data().take(2),
            actions=[actions.Recovery(), toy.Once(15, toy.poison)],
            **arguments,
        )
        broken.fit(steps, eval_interval=5)
    assert [event["to_step"] for event in toy.events(tmp_path / "broken", "rollback")] == [10]
    assert toy.events(tmp_path / "broken", "skip")[0]["step"] == 5
    np.testing.assert_equal(broken.model.get_weights(), unbroken.model.get_weights())


def test_a_generator_that_only_evaluation_draws_from_gives_each_the_same_numbers():
    generator = tf.random.Generator.from_seed(0)

    class Sampling(keras3.layers.Identity):
        def call(self, x, training=False):
            return x if training else x + generator.normal([toy.FEATURES])

    trainer = toy.trainer(keras3, model=on_top(keras3, Sampling()), eval_data=toy.eval_data().take(2))
    assert trainer.evaluate() == trainer.evaluate() == trainer.evaluate()


def test_a_metric_outside_the_trainer_can_be_read_after_an_evaluation(keras):
    rows = keras.metrics.Sum()

    class Counting(sk.Trainer):
        def compute_loss(self, batch, training):
            rows.update_state(tf.shape(batch[1])[0])
            return super().compute_loss(batch, training)

    toy.trainer(keras, cls=Counting).fit(5)
    assert float(rows.result()) == 5 * toy.BATCH + 20
