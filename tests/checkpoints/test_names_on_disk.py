"""Every file name and key that a run writes is in names_on_disk.txt, so that a rename in the code cannot change one.

A line there is part of the format. A line may go only if runs that have it still open: see tests/fixtures/.
"""

import json
import pathlib
import re

import tensorflow as tf
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.faults import ways
from tests.trainers.controller.jobs import Job

PINNED = pathlib.Path(__file__).with_name("names_on_disk.txt")


def keys_in(value, path=""):
    if isinstance(value, dict) and value:
        return {key for name, item in value.items() for key in keys_in(item, f"{path}.{name}")}
    if isinstance(value, list) and value:
        return {key for item in value for key in keys_in(item, f"{path}[]")}
    return {path}


def keys_of_bundle(prefix):
    """Returns a checkpoint's keys, without the paths below `model` and `optimizer`, which Keras chooses."""
    reader = tf.train.load_checkpoint(str(prefix))
    found = set()
    for key in reader.get_variable_to_shape_map():
        if key == "json":
            found |= keys_in(json.loads(reader.get_tensor(key)), key)
        elif key == "_CHECKPOINTABLE_OBJECT_GRAPH":
            nodes = TrackableObjectGraph.FromString(reader.get_tensor(key)).nodes
            edges = {child.local_name for node in nodes for child in node.children}
            found |= {f"edge {edge}" for edge in edges if re.match("_slot_owner|_optimizer_class|ema_", edge)}
            found |= {f"slot {slot.slot_name}" for node in nodes for slot in node.slot_variables}
        else:
            found.add(re.sub(r"\b(model|optimizer)/.*", r"\1/...", key))
    return found


def names_in(root):
    found = set()
    for file in filter(pathlib.Path.is_file, root.rglob("*")):
        keys = set()
        if file.suffix == ".index":
            keys = keys_of_bundle(file.with_suffix(""))
        elif file.suffix == ".json":
            keys = keys_in(json.loads(file.read_text()))
        elif file.suffix == ".jsonl":
            events = map(json.loads, file.read_text().splitlines())
            keys = {key for event in events for key in keys_in(event, event["kind"])}
            keys.discard("train.input_wait")  # Only a loop that takes long enough has it.
        name = file.relative_to(root)
        found |= {f"{name}", *(f"{name}: {key}" for key in keys)}
    return {re.sub(r"(?<![a-z\d])\d+\b", "N", line) for line in found}


class Noisy(sk.Trainer):
    def compute_loss(self, batch, training):
        return super().compute_loss((batch[0] + self.noise(), batch[1]), training)


def train(directory):
    keras = toy.KERAS["keras3"]
    strategy = toy.mirrored(["/cpu:0", "/cpu:1"])
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input((6,)), keras.layers.Normalization(mean=1, variance=2), toy.model(keras)]
        )
        generator = tf.random.Generator.from_seed(0)
        kept = tf.Variable(0.0, trainable=False)
    added = [
        actions.Recovery(),
        actions.SkipSpikes(),
        actions.ZClip(),
        actions.MagnitudePruning(0.5, begin_step=0, end_step=5),
        actions.ExportBest("validation_loss", "min"),
        actions.EMACheckpointing(),
        actions.PostHocSnapshots(10),
        actions.EarlyStopping("accuracy", "max", 100),
        actions.KerasCallback(keras.callbacks.EarlyStopping(patience=100, restore_best_weights=True)),
        toy.Once(15, lambda run: run.request_rollback("test", skip_batches=1)),
        toy.Once(15, lambda run: run.warn("test"), on="eval"),
    ]
    data = toy.train_data(lambda i: i == 2)
    trainer = toy.trainer(
        keras, directory, cls=Noisy, model=model, strategy=strategy, actions=added, train_data=data
    )
    trainer.noise = lambda: generator.normal([6]) / 100
    trainer.kept = kept
    trainer.fit(20, eval_interval=5)
    trainer.fit(30, eval_interval=5)
    sk.sweep_posthoc_average(
        model, directory, lambda _: trainer.evaluate(), metric="accuracy", mode="max", sigma_rels=[0.05]
    )


def train_large(directory):
    """Trains a model with a large embedding table and a large frozen layer, and saves its shuffle buffer."""
    keras = toy.KERAS["tf_keras"]
    layers = [keras.layers.Embedding(2**15, 2), keras.layers.Dense(2**20, trainable=False)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *layers, keras.layers.Dense(toy.CLASSES)])
    data = tf.data.Dataset.range(50, output_type=tf.int32).shuffle(50, seed=0).map(lambda i: (i % 9, i % 3))
    optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.legacy.Adagrad())
    toy.trainer(
        keras,
        directory,
        model=model,
        optimizer=optimizer,
        train_data=toy.untuned(data.batch(1)),
        eval_data=None,
        keep_data=True,
    ).fit(2)


def test_they_are_the_pinned_ones(tmp_path):
    train(tmp_path / "trainer")
    Job(tmp_path / "controller", actions=lambda job: [actions.Recovery()]).controller.train_and_evaluate(10)
    for way in ("fit", "runner", "loop"):
        script = ways.Script(way, "tf_keras", steps=10, actions=())
        assert ways.run(script, tmp_path / way).outcome == "completed"
    train_large(tmp_path / "large")
    assert sorted(names_in(tmp_path)) == PINNED.read_text().splitlines()
