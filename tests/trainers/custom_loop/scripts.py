"""Loops that run the same with `sk.CustomLoop` and with `Plain`, which has its methods and does nothing."""

import contextlib
import itertools

import numpy as np
import tensorflow as tf

import stationkeep as sk
from tests import loops, toy


class Plain:
    """What the loop is without stationkeep."""

    def __init__(self, *args, **kwargs):
        self.step = 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False

    def guard(self, step):
        return step

    def epochs(self, n):
        return range(n)

    def batches(self, data):
        for batch in data:
            self.step += 1
            yield batch

    def steps(self, n, data):
        return self.batches(itertools.islice(data, n))

    def track(self, **state):
        return None

    def report(self, **metrics):
        return None


def Protected(model, optimizer, **options):
    return sk.CustomLoop(model, optimizer, **{"verbose": 0, **options})


def dataset(rows=44, bad=(), by=np.nan, seed=0):
    """Six shuffled batches, of which the last is short. The rows in `bad` are multiplied."""
    x, y = toy.arrays(rows, seed)
    x[list(bad)] *= by
    return toy.untuned(tf.data.Dataset.from_tensor_slices((x, y))).shuffle(rows, seed=1).batch(toy.BATCH)


def weights(*models):
    return [variable.numpy() for model in models for variable in model.variables]


def pause_at(step):
    return toy.Once(step, lambda run: run.request_pause("asked for"))


class PauseWithin(sk.Action):
    """Pauses after a step without making a boundary of it, as a signal does."""

    changes_training = False

    def __init__(self, step):
        self._step = step

    def __call__(self, output): ...

    def after_update(self, step):
        def look(step):
            if step == self._step:
                self.run.request_pause("asked for")

        tf.numpy_function(look, [step], [])


@contextlib.contextmanager
def classifier(keras, make=Protected, *, optimizer=None, compile=tf.function, seed=0, **options):
    """Yields a loop, with its `model`, `optimizer` and guarded `train_step` as attributes."""
    model = toy.model(keras, seed=seed)
    optimizer = optimizer or keras.optimizers.Adam(0.01)
    with make(model, optimizer, **options) as loop:
        loop.model, loop.optimizer = model, optimizer
        loop.train_step = loop.guard(loops.train_step_of(model, optimizer, compile))
        yield loop


def train(keras, make=Protected, epochs=3, data=dataset, **options):
    """Returns the loop, with each step's epoch and loss as `seen`."""
    batches, seen = data(), []
    with classifier(keras, make, **options) as loop:
        for epoch in loop.epochs(epochs):
            for x, y in loop.batches(batches):
                seen.append((epoch, float(loop.train_step(x, y))))
            loop.report(val_loss=loops.validation_loss(loop.model))
    loop.seen = seen
    return loop


def gan(keras, make=Protected, *, steps=8, critic_steps=1, warm_up=0, seed=0, weight=1.0, **options):
    """Two functions, each with an optimizer of its own. Returns the loop, with the two models as `models`."""

    def network(inputs, outputs, seed):
        initial = keras.initializers.GlorotUniform
        return keras.Sequential(
            [
                keras.Input((inputs,)),
                keras.layers.Dense(5, "tanh", kernel_initializer=initial(seed)),
                keras.layers.BatchNormalization(),
                keras.layers.Dense(outputs, kernel_initializer=initial(seed + 1)),
            ]
        )

    generator, critic = network(2, toy.FEATURES, seed + 1), network(toy.FEATURES, 1, seed + 3)
    optimizers = [
        sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.01)),
        keras.optimizers.Adam(0.02),
    ]
    optimizers[0].shadow_copy(generator)
    noise, data = tf.random.Generator.from_seed(5), options.pop("data", None) or toy.train_data()

    def descend(optimizer, model, loss_of):
        with tf.GradientTape() as tape:
            loss = loss_of(generator(noise.normal([toy.BATCH, 2]), training=True))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    @tf.function
    def critic_step(real):
        def loss_of(fake):
            return tf.reduce_mean(tf.nn.softplus(critic(fake, training=True)) + tf.nn.softplus(-critic(real)))

        return descend(optimizers[1], critic, loss_of)

    @tf.function
    def generator_step():
        return descend(
            optimizers[0], generator, lambda fake: weight * tf.reduce_mean(tf.nn.softplus(-critic(fake)))
        )

    with make([generator, critic], optimizers, **options) as loop:
        critic_step, generator_step = loop.guard(critic_step), loop.guard(generator_step)
        for real, _ in loop.steps(steps, data):
            for _ in range(critic_steps):
                critic_step(real)
            if loop.step > warm_up:
                generator_step()
    loop.models = generator, critic
    return loop
