"""Overrides of `compute_loss` and `train_step` keep every protection."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import toy


def network(keras, outputs, seed):
    dense = keras.layers.Dense(outputs, kernel_initializer=keras.initializers.GlorotUniform(seed))
    return keras.Sequential([keras.Input((toy.FEATURES,)), dense])


def critic_loss(generator, critic, real, noise):
    return tf.reduce_mean(tf.nn.softplus(-critic(real)) + tf.nn.softplus(critic(generator(noise))))


def generator_loss(generator, critic, noise):
    return tf.reduce_mean(tf.nn.softplus(-critic(generator(noise))))


class Gan(sk.Trainer):
    """A batch whose `scale` is NaN spoils only the second of the step's two updates."""

    def __init__(self, keras, model_dir, data, seed=0):
        self.critic, self.noise = network(keras, 1, seed + 1), tf.random.Generator.from_seed(seed)
        self.gap = keras.metrics.Mean(name="gap")
        optimizers = {
            "generator": sk.optimization.ExponentialMovingAverage(keras.optimizers.SGD(0.1)),
            "critic": keras.optimizers.SGD(0.1, momentum=0.5),
        }
        generator = network(keras, toy.FEATURES, seed + 2)
        super().__init__(
            generator,
            optimizer=optimizers,
            metrics=[self.gap],
            train_data=data,
            model_dir=model_dir,
            progress=False,
        )

    def train_step(self, batch):
        real, scale = batch
        noise = self.noise.normal(tf.shape(real))
        with tf.GradientTape() as tape:
            loss = critic_loss(self.model, self.critic, real, noise)
        variables = self.critic.trainable_variables
        self.apply_gradients(
            self.optimizer["critic"], zip(tape.gradient(loss, variables), variables, strict=True), loss
        )
        self.gap.update_state(loss)
        with tf.GradientTape() as tape:
            loss = generator_loss(self.model, self.critic, noise) * scale[0]
        variables = self.model.trainable_variables
        pairs = zip(tape.gradient(loss, variables), variables, strict=True)
        self.apply_gradients(self.optimizer["generator"], pairs, loss)
        return {"noise": tf.reduce_mean(tf.ones_like(noise))}


def test_a_gan_matches_a_loop_by_hand_through_a_skip_and_a_resume(keras, tmp_path):
    real = toy.arrays(32)[0]
    scale = np.repeat(np.float32([1, np.nan, 1, 1]), 8)
    data = tf.data.Dataset.from_tensor_slices((real, scale)).batch(8)
    first = Gan(keras, tmp_path, data).fit(3).history[0]
    gan = Gan(keras, tmp_path, data, seed=9)
    gan.fit(4)

    generator, critic, random = network(keras, 6, 2), network(keras, 1, 1), tf.random.Generator.from_seed(0)
    optimizers, losses = (keras.optimizers.SGD(0.1, momentum=0.5), keras.optimizers.SGD(0.1)), []
    for batch in (real[:8], real[16:24], real[24:]):
        noise = random.normal(batch.shape)
        for net, optimizer in zip((critic, generator), optimizers, strict=True):
            with tf.GradientTape() as tape:
                is_critic = net is critic
                loss = (
                    critic_loss(generator, critic, batch, noise)
                    if is_critic
                    else generator_loss(generator, critic, noise)
                )
            optimizer.apply_gradients(
                zip(tape.gradient(loss, net.trainable_variables), net.trainable_variables, strict=True)
            )
            losses.append(float(loss))
    ours, theirs = (
        gan.model.get_weights() + gan.critic.get_weights(),
        generator.get_weights() + critic.get_weights(),
    )
    for mine, reference in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, reference, atol=1e-6)
    assert (first["skipped_steps"], first["noise"]) == (1, 1)
    assert first["training_loss/critic"] == pytest.approx(first["gap"]) == np.mean(losses[0:4:2])
    assert first["training_loss"] == pytest.approx(sum(losses[:4]) / 2)
    assert [int(optimizer.iterations.numpy()) for optimizer in gan.optimizer.values()] == [3, 3]


def test_an_own_loss_may_branch_on_tensors_and_still_gets_its_metrics(keras):
    class Capped(sk.Trainer):
        def compute_loss(self, batch, training):
            loss = self.loss(batch[1], self.model(batch[0], training=training))
            if loss > 0:
                loss = loss * 2
            return loss

    trainer = toy.trainer(keras, cls=Capped, optimizer=keras.optimizers.SGD(0.1))
    result = trainer.fit(5)
    x, y = toy.arrays(20, seed=1)
    logits = trainer.model(x)
    loss = np.mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    assert result.metrics == pytest.approx(
        {"validation_loss": 2 * loss, "accuracy": np.mean(np.argmax(logits, 1) == y)}
    )
    assert "accuracy" in result.history[0]


def stepping(update):
    class Own(sk.Trainer):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(batch, True)
            variables = self.model.trainable_variables
            update(self, list(zip(tape.gradient(loss, variables), variables, strict=True)), loss)

    return Own


def on_a_condition(trainer, pairs, loss):
    tf.cond(loss > 0, lambda: trainer.apply_gradients(trainer.optimizer, pairs, loss), lambda: None)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda trainer, pairs, loss: None, "never calls `self.apply_gradients`"),
        (lambda trainer, pairs, loss: trainer.apply_gradients(object(), pairs, loss), "not the trainer's"),
        (on_a_condition, "a condition or loop on a tensor"),
    ],
)
def test_an_update_that_cannot_be_guarded_is_refused(update, message):
    with pytest.raises(Exception, match=message):
        toy.trainer(toy.KERAS["keras3"], cls=stepping(update), stateful=False).fit(1)


def test_a_step_that_is_a_tf_function_trains_like_the_default(keras):
    class Decorated(sk.Trainer):
        @tf.function
        def train_step(self, batch):
            super().train_step(batch)

    trainers = [
        toy.trainer(keras, cls=cls, stateful=False, eval_data=None) for cls in (Decorated, sk.Trainer)
    ]
    assert trainers[0].fit(3).history == trainers[1].fit(3).history


@pytest.mark.parametrize("method", ["train_step", "apply_gradients"])
def test_the_average_sees_what_an_override_changes_after_the_update(keras, method):
    def then_clip(self, *arguments):
        getattr(sk.Trainer, method)(self, *arguments)
        for weight in self.model.trainable_variables:
            weight.assign(tf.clip_by_value(weight, -0.1, 0.1))

    optimizer = sk.optimization.ExponentialMovingAverage(
        keras.optimizers.SGD(1.0), average_decay=0.75, dynamic_decay=False
    )
    cls = type("Clipped", (sk.Trainer,), {method: then_clip})
    trainer = toy.trainer(keras, cls=cls, stateful=False, optimizer=optimizer, eval_data=None)
    kernel = trainer.model.trainable_variables[0]
    before = kernel.numpy()
    trainer.fit(1)
    after = kernel.numpy()
    assert np.abs(after).max() == np.float32(0.1)
    with optimizer.averaged_weights():
        np.testing.assert_allclose(kernel.numpy(), 0.75 * before + 0.25 * after, atol=1e-6)
