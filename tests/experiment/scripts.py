"""One small script with many things to edit, through each way in."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import runners, toy
from tests.trainers.controller.jobs import contents

X, Y = toy.arrays(48)
POWER = 2.0


def loss_with_a_global(y, logits):
    return tf.abs(tf.one_hot(tf.reshape(tf.cast(y, tf.int32), [-1]), toy.CLASSES) - logits) ** POWER


@dataclasses.dataclass(frozen=True)
class Script:
    """Its defaults are the experiment that is stored. It seeds nothing but what it says."""

    way: str
    version: str
    epochs: int = 2
    on_change: str | None = None
    power: float = 2.0
    scale: float = 0.5
    activation: str = "tanh"
    subtracts: bool = False
    frozen_seed: int | None = 1
    is_frozen: bool = True
    rate: float = 0.01
    beta: float = 0.9
    decay_steps: int | None = None
    noise: float = 0.25
    rows: tuple = (0, 32)
    held_out: tuple = (32, 40)
    decay: float = 0.9
    watches: bool = False
    prefetch: int = 1
    parallel: int | None = None
    loop: int = 4
    talks: bool = False
    eagerly: bool = False

    def but(self, **edits):
        return dataclasses.replace(self, **edits)

    @property
    def keras(self):
        return toy.KERAS[self.version]

    def model(self):
        keras, talks, subtracts = self.keras, self.talks, self.subtracts

        class Scaled(keras.layers.Layer):
            def call(self, x):
                if talks:
                    tf.print("the mean is", tf.reduce_mean(x) * 3.0, output_stream="file:///dev/null")
                return self.scale * (1.0 - x if subtracts else x - 1.0)

        scaled, base = Scaled(), keras.layers.Dense(5, self.activation, trainable=not self.is_frozen)
        scaled.scale = self.scale
        head = keras.layers.Dense(toy.CLASSES, kernel_initializer=keras.initializers.GlorotUniform(2))
        model = keras.Sequential([keras.Input((toy.FEATURES,)), base, scaled, head])
        if self.frozen_seed is not None:
            random = np.random.default_rng(self.frozen_seed)
            base.set_weights([random.normal(size=weight.shape) for weight in base.get_weights()])
        return model

    def optimizer(self):
        schedules = self.keras.optimizers.schedules
        rate = schedules.CosineDecay(self.rate, self.decay_steps) if self.decay_steps else self.rate
        return self.keras.optimizers.Adam(rate, beta_1=self.beta)

    def data(self, rows):
        noise = self.noise
        data = tf.data.Dataset.from_tensor_slices((X[slice(*rows)], Y[slice(*rows)])).shuffle(32, seed=1)
        data = data.map(lambda x, y: (x + noise, y), num_parallel_calls=self.parallel).batch(8)
        return toy.untuned(data.prefetch(self.prefetch) if self.prefetch else data)

    def actions(self, directory):
        watchers = [
            sk.actions.ExportBest("validation_loss", "min"),
            sk.actions.LayerStats(),
            Notes(directory),
        ]
        return [Decay(self.decay), *watchers * self.watches]

    def run(self, directory, model=None, optimizer=None):
        """Returns the model."""
        global POWER
        POWER, model, optimizer = self.power, model or self.model(), optimizer or self.optimizer()
        options = {"actions": self.actions(directory)} | (
            {"on_change": self.on_change} if self.on_change else {}
        )
        train, held_out = self.data(self.rows), self.data(self.held_out)
        if self.way == "fit":
            model.compile(optimizer, loss_with_a_global, run_eagerly=self.eagerly)
            sk.fit(
                model,
                train,
                epochs=self.epochs,
                validation_data=held_out,
                verbose=0,
                model_dir=directory,
                **options,
            )
        elif self.way == "trainer":
            options |= {"steps_per_loop": self.loop, "run_eagerly": self.eagerly, "progress": False}
            sk.Trainer(
                model, optimizer=optimizer, loss=loss_with_a_global, train_data=train.repeat(), eval_data=held_out,
                model_dir=directory, **options,
            ).fit(4 * self.epochs)  # fmt: skip
        else:
            runner = Runner(self.keras, model, optimizer, train.repeat())
            runner.eval_dataset = held_out
            controller = runners.controller(runner, directory, interval=self.loop, **options)
            controller.train_and_evaluate(4 * self.epochs)
        return model


class Runner(runners.Classifier):
    def loss_of(self, batch, training):
        return tf.reduce_mean(loss_with_a_global(batch[1], self.model(batch[0], training=training)))


class Decay(sk.Action):
    when = sk.actions.Every(steps=4)

    def __init__(self, factor):
        self._shrinking = factor

    def __call__(self, output):
        bias = self.run.model.trainable_weights[-1]
        bias.assign(bias * self._shrinking)


class Notes(sk.Action):
    def __init__(self, directory):
        self.path, self.seen = f"{directory}-notes.txt", []

    def __call__(self, output):
        self.seen.append(self.run.step)


SCRIPTS = [Script(way, version) for way in ("fit", "trainer", "runner") for version in toy.KERAS]
each_way = pytest.mark.parametrize("script", SCRIPTS, ids=lambda each: f"{each.way}-{each.version}")


def refusal(directory, run):
    """Returns the message of a call that is refused, and checks that the directory is as it was."""
    before = contents(directory)
    with pytest.raises(ValueError) as caught:
        run()
    assert contents(directory) == before
    *_, another, restart, apply = (message := str(caught.value)).splitlines()
    assert "another directory" in another and '"restart"' in restart and '"apply"' in apply
    return message


def causes(message):
    return [line.removeprefix("  - ") for line in message.splitlines() if line.startswith("  - ")]


def assert_same_weights(first, second):
    np.testing.assert_equal(first.get_weights(), second.get_weights())


def mlp(keras, optimizer=None, **options):
    model = toy.model(keras, stateful=False)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.SGD(0.05), loss, **options)
    return model
