"""A tiny model with Dropout and BatchNorm, seeded data, and ways to compare whole runs."""

import importlib
import json
import pathlib

import keras as keras3
import numpy as np
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep._compat.group_keys import give_own_keys

KERAS = {"tf_keras": tf_keras, "keras3": keras3}
FEATURES, CLASSES, BATCH = 6, 3, 8


def keras_hub():
    """keras-hub 0.32 imports two private names from a module that Keras 3.16 has moved them out of."""
    from keras.src import backend
    from keras.src.backend.common import masking

    for name in ("get_keras_mask", "set_keras_mask"):
        vars(backend).setdefault(name, getattr(masking, name))
    return importlib.import_module("keras_hub")


def arrays(rows=96, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, FEATURES)).astype("float32")
    return x, np.argmax(x[:, :CLASSES], axis=1).astype("int32")


def mirrored(*arguments):
    """A MirroredStrategy that plain TensorFlow code can use in a process where others have had other devices."""
    strategy = tf.distribute.MirroredStrategy(*arguments)
    give_own_keys(strategy)
    return strategy


def untuned(dataset):
    """On a busy machine, ending an iterator can wait many seconds for its autotuning thread to wake."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def train_data(spoil=None, by=np.nan):
    """Endless shuffled batches. Those whose index `spoil(index)` picks are multiplied by `by`."""
    data = untuned(tf.data.Dataset.from_tensor_slices(arrays())).shuffle(96, seed=1).repeat().batch(BATCH)
    if spoil is None:
        return data
    return data.enumerate().map(lambda i, batch: (batch[0] * tf.where(spoil(i), by, 1.0), batch[1]))


def eval_data():
    return untuned(tf.data.Dataset.from_tensor_slices(arrays(20, seed=1))).batch(BATCH)


def model(keras, *, seed=0, units=8, stateful=True):
    """With `stateful=False` it has no Dropout or BatchNorm, so that replicas can match one device."""
    tf_keras.backend.experimental.enable_tf_random_generator()
    layers, initial = keras.layers, keras.initializers.GlorotUniform
    middle = [layers.BatchNormalization(name="norm"), layers.Dropout(0.2, seed=3)] if stateful else []
    hidden = layers.Dense(units, "relu", kernel_initializer=initial(seed + 1), name="hidden")
    logits = layers.Dense(CLASSES, kernel_initializer=initial(seed + 2), name="logits")
    return keras.Sequential([keras.Input((FEATURES,)), hidden, *middle, logits])


def trainer(keras, model_dir=None, *, cls=None, seed=0, stateful=True, **arguments):
    """Adam inside an average, with loops of 5 steps and a checkpoint every 10. `arguments` replace these."""
    defaults = {
        "model": lambda: model(keras, seed=seed, stateful=stateful),
        "optimizer": lambda: sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.01)),
        "loss": lambda: keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "metrics": lambda: [keras.metrics.SparseCategoricalAccuracy("accuracy")],
        "train_data": train_data,
        "eval_data": eval_data,
    }
    with (arguments.get("strategy") or tf.distribute.get_strategy()).scope():
        made = {name: make() for name, make in defaults.items() if name not in arguments}
    settings = {"steps_per_loop": 5, "checkpoint_interval": 10, "progress": False}
    return (cls or sk.Trainer)(model_dir=model_dir, **{**settings, **made, **arguments})


def saved_state(model_dir, step=None):
    """Every tensor of a checkpoint (the newest), and the actions' state beside it, as TensorFlow alone reads them."""
    prefix = pathlib.Path(tf.train.latest_checkpoint(str(model_dir)))
    prefix = prefix if step is None else prefix.with_name(f"ckpt-{step}")
    state = {}
    for path in (prefix, prefix.parent / "_stationkeep" / "extras" / f"state.{prefix.name}"):
        reader = tf.train.load_checkpoint(str(path))
        state |= {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    del state["_CHECKPOINTABLE_OBJECT_GRAPH"]
    state["actions"] = json.loads(state.pop("json"))["values"].get("actions")
    return state


def assert_same_state(first, second, *, ignore=()):
    """Bit for bit. Each is a run's directory or its `saved_state`. `ignore` leaves out actions by name."""
    first, second = (dict(run) if isinstance(run, dict) else saved_state(run) for run in (first, second))
    states = [
        {k: v for k, v in (run.pop("actions") or {}).items() if v and k not in ignore}
        for run in (first, second)
    ]
    assert states[0] == states[1]
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], err_msg=key)


def events(model_dir, kind):
    [log] = (
        path
        for inner in ("", "_stationkeep")
        if (path := pathlib.Path(model_dir, inner, "events.jsonl")).exists()
    )
    lines = log.read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


class Once(sk.actions.Action):
    """Calls `do(run)` the first time that the run is at `step`, rollbacks or not. It keeps no saved state."""

    changes_training = False  # It stands for a fault.

    def __init__(self, step, do, on="train"):
        self.when, self.on, self._do = sk.actions.At(step), on, [do]

    def __call__(self, output):
        if self._do:
            self._do.pop()(self.run)


def poison(run):
    """Whether steps are skipped afterwards depends on the CPU: oneDNN's fused ReLU turns NaN into 0."""
    kernel = run.model.trainable_weights[0]
    kernel.assign(kernel * np.nan)


def poison_output(run):
    """Every step afterwards is skipped, on any CPU."""
    bias = run.model.trainable_weights[-1]
    bias.assign(bias * np.nan)


class Crash(BaseException):
    """Ends a run with nothing saved, as a kill does. After an ordinary error, a run saves what is sound."""


def crash(run):
    raise Crash
