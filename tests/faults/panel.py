"""Runs that look alarming and are healthy, and runs that are ruined without a NaN. Each is a call of `sk.fit`."""

import numpy as np
import tensorflow as tf

import stationkeep as sk

ROWS, BATCH = 640, 32


def rows(seed, count=ROWS):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 6)).astype("f")
    return x, (x[:, :1] - 2 * x[:, 1:2] + np.sin(3 * x[:, 2:3])).astype("f"), random


def labels(x):
    return np.argmax(x[:, :3], 1)


def mlp(keras, optimizer, loss="mse", outputs=1, **options):
    layers = [keras.layers.Dense(24, "relu", **options), keras.layers.Dense(outputs)]
    (model := keras.Sequential([keras.Input([6]), *layers])).compile(optimizer, loss)
    return model


def classifier(keras, optimizer):
    return mlp(keras, optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), 3)


def in_order(x, y):
    return {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH).repeat(), "steps_per_epoch": 20}


def at_epochs(keras, call):
    return {"callbacks": [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: call(epoch))]}


def warm_restarts(keras, seed):
    x, y, _ = rows(seed)
    rate = keras.optimizers.schedules.CosineDecayRestarts(0.15, 100, t_mul=1.0)
    return mlp(keras, keras.optimizers.Adam(rate)), {"x": x, "y": y}


def crosses_zero(keras, seed):
    def gaussian(y, out):
        return out[:, 1:] + 0.5 * tf.square((y - out[:, :1]) * tf.exp(-out[:, 1:]))

    x, _, _ = rows(seed)
    return mlp(keras, keras.optimizers.Adam(0.01), gaussian, 2), {"x": x, "y": x[:, :1]}


def tiny_jitter(keras, seed):
    (model := keras.Sequential([keras.Input([6]), keras.layers.Dense(1)])).compile(
        keras.optimizers.Adam(0.2, 0.5, 0.9), "mse"
    )
    x, _, _ = rows(seed)
    return model, {
        "x": x,
        "y": x[:, :1],
        "callbacks": [
            keras.callbacks.LearningRateScheduler(lambda e: 0.2 if e < 2 else 10.0 ** -(2 + e % 3))
        ],
    }


def heavy_tails(keras, seed, optimizer=None):
    x, y, random = rows(seed, 20 * ROWS)
    y += random.standard_t(1.5, y.shape).astype("f")
    return mlp(keras, optimizer or keras.optimizers.Adam(0.01)), in_order(x, y)


def heavy_tails_with_sgd(keras, seed):
    return heavy_tails(keras, seed, keras.optimizers.SGD(0.002))


def pruned_in_one_go(keras, seed):
    x, _, _ = rows(seed)
    (model := classifier(keras, keras.optimizers.Adam(0.03))).fit(x, labels(x), epochs=8, verbose=0)
    pruning = sk.actions.MagnitudePruning(0.9, begin_step=100, end_step=100)
    return model, {"x": x, "y": labels(x), "actions": [pruning]}


def ramping_penalty(keras, seed):
    x, y, _ = rows(seed)
    weight = tf.Variable(0.0, trainable=False)
    model = mlp(
        keras, keras.optimizers.Adam(0.01), lambda y, out: tf.square(y - out) + weight * (1 + tf.abs(out))
    )
    return model, {"x": x, "y": y, **at_epochs(keras, lambda epoch: weight.assign(4.0 ** (epoch - 6)))}


def unfreezing(keras, seed):
    """The trunk's gradient is let through from one epoch on, at a rate that suits only the head."""
    x, _, _ = rows(seed)
    (trunk := classifier(keras, keras.optimizers.Adam(0.03))).fit(x, labels(x), epochs=8, verbose=0)
    gate = tf.Variable(0.0, trainable=False)

    class Gate(keras.layers.Layer):
        def call(self, x):
            return gate * x + (1 - gate) * tf.stop_gradient(x)

    model = keras.Sequential([keras.Input([6]), trunk.layers[0], Gate(), trunk.layers[1]])
    model.compile(keras.optimizers.Adam(0.05), trunk.loss)
    return model, {"x": x, "y": labels(x), **at_epochs(keras, lambda epoch: gate.assign(float(epoch > 6)))}


def gan(keras, seed):
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.maker, self.judge = (mlp(keras, "sgd", None, size) for size in (6, 1))
            self.making, self.judging = (keras.optimizers.Adam(0.01, 0.5) for _ in range(2))

        def call(self, x):
            return self.maker(x)

        def train_step(self, batch):
            noise, real = batch
            for part, optimizer, sign in ((self.judge, self.judging, 1.0), (self.maker, self.making, -1.0)):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.nn.softplus(sign * self.judge(self.maker(noise))))
                    loss += tf.reduce_mean(tf.nn.softplus(-self.judge(real))) * (sign > 0)
                weights = part.trainable_variables
                optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"maker": loss}

    (model := Gan()).compile()
    return model, {"x": rows(seed)[0], "y": 4 + rows(seed + 1)[0] / 4}


def curriculum(keras, seed):
    x, y, _ = rows(seed, 16 * ROWS)
    y *= np.repeat([1, 30, 1000, 1000], 4 * ROWS)[:, None]
    return mlp(keras, keras.optimizers.Adam(0.1)), in_order(x, y)


def corrupt_batch(keras, seed, at=slice(3200, 3232), by=1000):
    x, y, _ = rows(seed, 16 * ROWS)
    x[at] *= by
    (model := keras.Sequential([keras.Input([6]), keras.layers.Dense(1)])).compile(
        keras.optimizers.SGD(0.01), "mse"
    )
    return model, in_order(x, y)


def corrupt_first_epoch(keras, seed):
    return corrupt_batch(keras, seed, slice(320, 352))


def corrupt_last_batch_of_an_epoch(keras, seed):
    return corrupt_batch(keras, seed, slice(3168, 3200))


def corrupt_classes(keras, seed):
    x, _, random = rows(seed, 16 * ROWS)
    y = labels(x)
    x[4000:4160], y[4000:4160] = 1e4 * x[4000:4160], random.integers(3, size=160)
    return classifier(keras, keras.optimizers.SGD(0.1)), in_order(x, y)


def corrupt_row_in_each_epoch(keras, seed):
    model, _ = corrupt_batch(keras, seed)
    x, y, _ = rows(seed)
    x[77] *= 1e4
    return model, {"x": x, "y": y, "epochs": 6}


def ruinous_rate(keras, seed, rate=300.0):
    x, _, _ = rows(seed)
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch: rate if epoch == 7 else 0.1)
    return classifier(keras, keras.optimizers.SGD(0.1)), {"x": x, "y": labels(x), "callbacks": [schedule]}


def ruinous_schedule(keras, seed):
    x, y, _ = rows(seed)
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([150], [0.01, 20.0])
    return mlp(keras, keras.optimizers.Adam(rate)), {"x": x, "y": y}


def slow_explosion(keras, seed):
    """The loss doubles in about an epoch."""
    x = np.tile(np.eye(6, dtype="f"), (120, 1))
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([40], [0.05, 6.05])
    (model := keras.Sequential([keras.Input([6]), keras.layers.Dense(1, use_bias=False)])).compile(
        keras.optimizers.SGD(rate), "mse"
    )
    return model, {"x": x, "y": x[:, :1], "batch_size": 36, "shuffle": False}


HEALTHY = [warm_restarts, crosses_zero, tiny_jitter, heavy_tails, heavy_tails_with_sgd, pruned_in_one_go]
HEALTHY += [ramping_penalty, unfreezing, gan, curriculum]
CURABLE = [
    corrupt_batch,
    corrupt_first_epoch,
    corrupt_last_batch_of_an_epoch,
    corrupt_classes,
    corrupt_row_in_each_epoch,
]
HOPELESS = [ruinous_rate, ruinous_schedule, slow_explosion]


def run(case, keras, seed, directory, **options):
    """Returns the model, and its history or the error that ended it."""
    keras.utils.set_random_seed(seed)
    model, arguments = case(keras, seed)
    try:
        return model, sk.fit(model, **{"epochs": 16, **arguments, **options}, verbose=0, model_dir=directory)
    except RuntimeError as error:
        return model, error
