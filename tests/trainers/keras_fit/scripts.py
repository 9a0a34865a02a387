"""Keras scripts in miniature, and their comparison with `model.fit`."""

import keras as keras3
import numpy as np
import tensorflow as tf
import tf_keras

import stationkeep as sk
from tests import toy

X, Y = toy.arrays(44)


def compiled(keras, *, seed=0, stateful=True, optimizer=None, **options):
    model = toy.model(keras, seed=seed, stateful=stateful)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.Adam(0.01), loss, **{"metrics": ["accuracy"], **options})
    return model


def indexed(keras, x=X, y=Y, *, shuffles=False, **options):
    """A `PyDataset` or `Sequence` whose rows move at the end of each epoch."""

    class Rows(keras.utils.Sequence):
        def __init__(self):
            super().__init__(**options)
            self.order = np.arange(len(x))

        def __len__(self):
            return -(-len(x) // 8)

        def __getitem__(self, index):
            rows = self.order[8 * index : 8 * index + 8]
            return x[rows], y[rows]

        def on_epoch_end(self):
            self.order = np.random.permutation(self.order) if shuffles else np.roll(self.order, 3)

    return Rows()


def generator(x=X, y=Y):
    while True:
        for start in range(0, len(x), 8):
            yield x[start : start + 8], y[start : start + 8]


def dataset(x=X, y=Y):
    return toy.untuned(tf.data.Dataset.from_tensor_slices((x, y))).batch(8)


def recorder(keras, calls, *, batches=True):
    """A callback that notes every call, with its logs."""

    def hook(name):
        def record(self, *arguments, **named):
            given = [*arguments, *named.values()]
            logs = next((dict(each) for each in given if isinstance(each, dict)), {})
            calls.append((name, [each for each in given if isinstance(each, int)], logs))

        return record

    names = [
        f"on_{what}_{edge}"
        for what in ("train", "test", "epoch", *["train_batch", "test_batch"] * batches)
        for edge in ("begin", "end")
    ]
    return type("Recorder", (keras.callbacks.Callback,), {name: hook(name) for name in names})()


def assert_same_history(ours, theirs, tolerance=0.0):
    assert ours.epoch == theirs.epoch and ours.history.keys() == theirs.history.keys()
    for name, column in theirs.history.items():
        np.testing.assert_allclose(ours.history[name], column, tolerance, tolerance, err_msg=name)


def assert_same_weights(ours, theirs, tolerance=0.0):
    assert ours.get_weights()
    for own, other in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(own, other, tolerance, tolerance, equal_nan=False)


def assert_as_model_fit(make_model, make_arguments, tolerance=0.0, **own):
    """Bit for bit by default. Returns our model."""
    theirs, ours, settings = make_model(), make_model(), {"epochs": 3, "shuffle": False, "verbose": 0}
    expected = theirs.fit(**settings | make_arguments())
    found = sk.fit(ours, **settings | make_arguments(), **own)
    assert type(found) is type(expected) and found is ours.history and found.params == expected.params
    assert_same_weights(ours, theirs, tolerance)
    assert_same_history(found, expected, tolerance)
    return ours


def dense(keras, units, seed, **options):
    return keras.layers.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(seed), **options)


def noise_for(keras):
    if keras is tf_keras:
        seeds = tf.random.Generator.from_seed(1)
        return seeds, seeds.normal
    seeds = keras3.random.SeedGenerator(1)
    return seeds, lambda shape: keras3.random.normal(shape, seed=seeds)


def gan(keras):
    """Two optimizers that `compile` keeps itself, and trackers that are updated after them."""

    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.generator = keras.Sequential([keras.Input((2,)), dense(keras, toy.FEATURES, 1)])
            self.critic = keras.Sequential(
                [keras.Input((toy.FEATURES,)), dense(keras, 4, 2), dense(keras, 1, 3)]
            )
            self.seeds, self.draw = noise_for(keras)
            self.trackers = [keras.metrics.Mean(name=name) for name in ("d_loss", "g_loss")]

        @property
        def metrics(self):
            return self.trackers

        def compile(self, d_optimizer, g_optimizer):
            super().compile()
            self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

        def train_step(self, real):
            fake = self.generator(self.draw((tf.shape(real)[0], 2)))
            with tf.GradientTape() as tape:
                d_loss = tf.reduce_mean(
                    tf.nn.softplus(self.critic(fake)) + tf.nn.softplus(-self.critic(real))
                )
            weights = self.critic.trainable_weights
            self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))
            with tf.GradientTape() as tape:
                g_loss = tf.reduce_mean(tf.nn.softplus(-self.critic(self.generator(self.draw((8, 2))))))
            weights = self.generator.trainable_weights
            self.g_optimizer.apply_gradients(zip(tape.gradient(g_loss, weights), weights, strict=True))
            for tracker, loss in zip(self.trackers, (d_loss, g_loss), strict=True):
                tracker.update_state(loss)
            return {tracker.name: tracker.result() for tracker in self.trackers}

        def get_weights(self):
            return self.generator.get_weights() + self.critic.get_weights()

    model = Gan()
    model.compile(keras.optimizers.Adam(0.02), keras.optimizers.RMSprop(0.01))
    return model


def vae(keras):
    """It samples in validation too, and returns its last batch's losses, not their means."""

    class Vae(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = keras.Sequential([keras.Input((toy.FEATURES,)), dense(keras, 4, 1)])
            self.decoder = keras.Sequential([keras.Input((2,)), dense(keras, toy.FEATURES, 2)])
            self.seeds, self.draw = noise_for(keras)

        def test_step(self, x):
            mean, log_variance = tf.split(self.encoder(x), 2, axis=1)
            rebuilt = self.decoder(mean + tf.exp(log_variance / 2) * self.draw(tf.shape(mean)))
            kl = tf.reduce_mean(mean**2 + tf.exp(log_variance) - log_variance - 1) / 2
            return {"loss": tf.reduce_mean((x - rebuilt) ** 2) + kl, "kl": kl}

        def train_step(self, x):
            with tf.GradientTape() as tape:
                logs = self.test_step(x)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(logs["loss"], weights), weights, strict=True))
            return logs

    model = Vae()
    model.compile(keras.optimizers.Adam(0.02))
    return model
