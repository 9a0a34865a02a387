"""`sk.fit` against `model.fit` on seeded random scripts, unbroken and resumed: weights, history and calls."""

import os
import random

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import toy
from tests.trainers.keras_fit import scripts
from tests.trainers.keras_fit.scripts import dense

CHOICES = {
    "keras": ["keras3", "tf_keras"],
    "model": ["dense", "normalized", "table", "two outputs", "spare head"],
    "optimizer": ["SGD", "Adam", "clipped AdamW", "RMSprop", "averaging Adam", "scheduled Adam"],
    "data": ["arrays", "weighted arrays", "dataset", "endless dataset", "indexed", "generator"],
    "callback": [None, "schedule", "plateau", "early stop", "mean of epochs", "second phase"],
    "validation": [None, "arrays", "every second epoch", "some steps"],
    "compile": [{}, {}, {}, {"steps_per_execution": 2}, {"jit_compile": True}],
    "rows": [32, 29],
    "initial_epoch": [0, 0, 1],
    "batch_hooks": [False, True],
    "paused_at": [0, 1, 2],
}
EPOCHS, BATCH = 4, 8


def draw(count):
    """Every value of every choice comes up equally often, in random company."""
    generator = random.Random(count)
    columns = [generator.sample((values * count)[:count], count) for values in CHOICES.values()]
    return [dict(zip(CHOICES, row, strict=True)) for row in zip(*columns, strict=True)]


def network(keras, kind, seed):
    class SpareHead(keras.Model):
        def __init__(self):
            super().__init__()
            self.spare, self.head = dense(keras, 1, 3), dense(keras, 1, seed + 1)

        def call(self, x):
            self.spare(x)
            return self.head(x)

    if kind == "spare head":
        return SpareHead()
    inputs = keras.Input((toy.FEATURES,), dtype="int32" if kind == "table" else "float32")
    if kind == "table":
        table = keras.layers.Embedding(9, 3, keras.initializers.GlorotUniform(seed + 1))
        hidden = keras.layers.Flatten()(table(inputs))
    else:
        hidden = dense(keras, 4, seed + 1, activation="tanh")(inputs)
    hidden = keras.layers.BatchNormalization()(hidden) if kind == "normalized" else hidden
    heads = {name: dense(keras, 1, seed + 2 + i, name=name)(hidden) for i, name in enumerate("ab")}
    return keras.Model(inputs, heads if kind == "two outputs" else heads["a"])


def optimizer_of(keras, kind):
    name, options = {
        "SGD": ("SGD", {"momentum": 0.9}),
        "clipped AdamW": ("AdamW", {"global_clipnorm": 0.1, "weight_decay": 0.1}),
        "averaging Adam": ("Adam", {"use_ema": True, "ema_momentum": 0.5}),
        "scheduled Adam": ("Adam", {"learning_rate": keras.optimizers.schedules.CosineDecay(0.02, 20)}),
    }.get(kind, (kind, {}))
    return getattr(keras.optimizers, name)(**{"learning_rate": 0.02, **options})


def arrays(choice, rows):
    x = toy.arrays(rows)[0]
    y = np.tanh(x[:, :1] - x[:, 1:2])
    x = np.minimum(8, abs(3 * x)).astype("int32") if choice["model"] == "table" else x
    return x, {"a": y, "b": -y} if choice["model"] == "two outputs" else y


def data_of(keras, choice):
    # Keras 3 counts a short batch as one row in each output's loss.
    kind, rows = choice["data"], 32 if choice["model"] == "two outputs" else choice["rows"]
    x, y = arrays(choice, rows)
    batches = [tf.nest.map_structure(lambda a, i=i: a[i : i + BATCH], (x, y)) for i in range(0, rows, BATCH)]

    class Indexed(keras.utils.Sequence):
        def __len__(self):
            return len(batches)

        def __getitem__(self, index):
            return batches[index]

    dataset = toy.untuned(tf.data.Dataset.from_tensor_slices((x, y))).batch(BATCH)
    weights = tf.nest.map_structure(lambda _: np.linspace(0.5, 2, rows, dtype="float32"), y)
    found = {
        "arrays": {"x": x, "y": y, "batch_size": BATCH},
        "weighted arrays": {"x": x, "y": y, "batch_size": BATCH, "sample_weight": weights},
        "dataset": {"x": dataset},
        "endless dataset": {"x": dataset.repeat(), "steps_per_epoch": 6},
        "indexed": {"x": Indexed()},
        "generator": {"x": (batch for _ in range(99) for batch in batches), "steps_per_epoch": 6},
    }[kind]
    held_out = {"validation_data": arrays(choice, 16), "validation_batch_size": 4}
    some = toy.untuned(tf.data.Dataset.from_tensor_slices(arrays(choice, 8))).batch(4).repeat()
    return (
        found
        | {
            None: {},
            "arrays": held_out,
            "every second epoch": {**held_out, "validation_freq": 2},
            "some steps": {"validation_data": some, "validation_steps": 2},
        }[choice["validation"]]
    )


def callbacks_of(keras, choice):
    class MeanOfEpochs(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.sums = {}

        def on_epoch_end(self, epoch, logs=None):
            for index, weight in enumerate(self.model.get_weights()):
                self.sums.setdefault(index, np.zeros_like(weight))[...] += weight / EPOCHS

        def on_train_end(self, logs=None):
            self.model.set_weights(list(self.sums.values()))

    class SecondPhase(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                compile_(self.model, choice, keras.optimizers.SGD(0.05, momentum=0.5), "mae")
                made = self.model.make_train_function(force=True)
                self.model.train_function = made or self.model.train_function

    kind = choice["callback"]
    if choice["optimizer"] == "scheduled Adam" and kind in ("schedule", "plateau"):
        return []  # Neither can set the rate of a schedule.
    return {
        None: [],
        "schedule": [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.7)],
        "plateau": [keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9.0)],
        "early stop": [keras.callbacks.EarlyStopping("loss", 9.0, patience=2, restore_best_weights=True)],
        "mean of epochs": [MeanOfEpochs()],
        "second phase": [SecondPhase()],
    }[kind]


def compile_(model, choice, optimizer, loss):
    losses = dict.fromkeys("ab", loss) if choice["model"] == "two outputs" else loss
    model.compile(optimizer, losses, **{"jit_compile": False, **choice["compile"]})


class Pause(sk.Action):
    """Pauses in the middle of an epoch, or at its end where that would cut an execution in two."""

    changes_training = False

    def __init__(self, choice):
        length = 6 if choice["data"] in ("endless dataset", "generator") else 4
        into = length if "steps_per_execution" in choice["compile"] or choice["paused_at"] == 1 else 2
        self.when = sk.actions.At(length * choice["paused_at"] + into)

    def __call__(self, output):
        self.run.request_pause("a test")


def run(keras, choice, fit, calls, seed=0):
    model = network(keras, choice["model"], seed)
    compile_(model, choice, optimizer_of(keras, choice["optimizer"]), "mse")
    callbacks = [*callbacks_of(keras, choice), scripts.recorder(keras, calls, batches=choice["batch_hooks"])]
    options = {"epochs": EPOCHS, "initial_epoch": choice["initial_epoch"], "shuffle": False, "verbose": 0}
    fit(model, **data_of(keras, choice), **options, callbacks=callbacks)
    return model


def assert_same_calls(ours, theirs, tolerance):
    assert [call[:2] for call in ours] == [call[:2] for call in theirs]
    for (name, _, own), (_, _, other) in zip(ours, theirs, strict=True):
        assert own == pytest.approx(other, rel=tolerance, abs=tolerance), name


@pytest.mark.parametrize(
    "choice", draw(int(os.environ.get("DRAWS", 18))), ids=lambda choice: ", ".join(map(str, choice.values()))
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_drawn_script(choice, tmp_path):
    keras = toy.KERAS[choice["keras"]]
    expected, unbroken, first, second = [], [], [], []

    def protected(name, *actions):
        return lambda model, **given: sk.fit(model, **given, model_dir=tmp_path / name, actions=actions)

    theirs = run(keras, choice, lambda model, **given: model.fit(**given), expected)
    ours = run(keras, choice, protected("unbroken"), unbroken)
    # Adam divides by a gradient's size, so that a difference in its last bit can grow.
    tolerance = 2e-3 if choice["compile"].get("jit_compile") else 1e-4
    scripts.assert_same_weights(ours, theirs, tolerance)
    scripts.assert_same_history(ours.history, theirs.history, tolerance)
    assert_same_calls(unbroken, expected, tolerance)

    outcome = run(keras, choice, protected("broken", Pause(choice)), first).history.result.outcome
    resumed = run(keras, choice, protected("broken"), second, seed=5)
    scripts.assert_same_weights(resumed, ours)
    scripts.assert_same_history(resumed.history, ours.history)
    if outcome == "paused":
        begun = [call[1] for call in first if call[0] == "on_epoch_begin"]
        repeated = 1 + (second[1][:2] == ("on_epoch_begin", begun[-1]))
        assert_same_calls(first + second[repeated:], unbroken, 0)
