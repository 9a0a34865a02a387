"""A resume notices a changed input pipeline, and follows files that have only moved."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.data import outline
from tests import toy
from tests.faults.test_inexact_resume import KERAS3, quick, warned


def write_files(directory, seed=0):
    directory.mkdir()
    for index in range(3):
        lines = [",".join(map(str, [*x, y])) for x, y in zip(*toy.arrays(50, seed + index), strict=True)]
        (directory / f"{index}.txt").write_text("\n".join(lines))
        with tf.io.TFRecordWriter(str(directory / f"{index}.tfrecord")) as writer:
            for line in lines:
                writer.write(line)
    return directory


READERS = {
    "records": lambda at: tf.data.TFRecordDataset([f"{at}/{index}.tfrecord" for index in range(3)]),
    "lines": lambda at: tf.data.TextLineDataset([f"{at}/{index}.txt" for index in range(3)]),
    "shuffled names": lambda at: tf.data.Dataset.list_files(f"{at}/*.tfrecord", seed=1).interleave(
        tf.data.TFRecordDataset, cycle_length=2, num_parallel_calls=2
    ),
    "computed names": lambda at: (
        tf.data.Dataset.range(3)
        .map(lambda index: tf.strings.join([f"{at}/", tf.as_string(index), ".tfrecord"]))
        .flat_map(tf.data.TFRecordDataset)
    ),
}


def parse(line):
    values = tf.strings.to_number(tf.strings.split(line, ","))
    return tf.reshape(values[:-1], [toy.FEATURES]), tf.cast(values[-1], tf.int32)


def reading(reader, directory):
    return READERS[reader](directory).map(parse).shuffle(10, seed=2).repeat().batch(toy.BATCH)


@pytest.mark.parametrize("reader", [*READERS, "very many"])
def test_moved_files_keep_the_position_and_other_files_are_named(reader, tmp_path, monkeypatch):
    if reader == "very many":
        reader = "shuffled names"
        monkeypatch.setattr(outline, "_PATHS_RECORDED", 2)
    old, other = write_files(tmp_path / "old"), write_files(tmp_path / "other", seed=5)
    first = quick(tmp_path / "unbroken", train_data=reading(reader, old))
    first.fit(10)
    for name in ("moved", "changed"):
        shutil.copytree(tmp_path / "unbroken", tmp_path / name)
    first.fit(40)

    changed = quick(tmp_path / "changed", train_data=reading(reader, other), on_change="apply")
    [message] = warned(changed.fit, 12)
    assert "does not carry over, because it is other data" in message
    new = old.rename(tmp_path / "new")
    assert changed.fit(15).step == 15  # So it has no file of the old ones open.

    back = [actions.Recovery(), toy.Once(15, toy.poison)]
    assert warned(quick(tmp_path / "moved", train_data=reading(reader, new), actions=back).fit, 40) == []
    toy.assert_same_state(tmp_path / "moved", tmp_path / "unbroken", ignore=["Recovery", "Recovery/0"])


def in_memory(seed=0, batch=8, shuffle=1, scale=1.0, words=("a", "b")):
    lookup = KERAS3.layers.StringLookup(vocabulary=list(words))
    data = tf.data.Dataset.from_tensor_slices(toy.arrays(seed=seed)).shuffle(96, seed=shuffle).repeat()
    return data.batch(batch).map(lambda x, y: (x * scale, y * tf.cast(lookup("a"), tf.int32) % 3))


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    quick(directory := tmp_path_factory.mktemp("halfway"), train_data=in_memory()).fit(10)
    return directory


@pytest.mark.parametrize(
    ("change", "named", "starts_again"),
    [
        ({"seed": 1}, "from_tensor_slices/data", True),
        ({"batch": 4}, "batch_size was 8, and is now 4", False),
        ({"shuffle": 2}, "shuffle/seed", False),
        ({"scale": 2.0}, "map/function", False),
        ({"words": ("b", "a")}, "map/function", False),
    ],
)
def test_each_change_is_named(change, named, starts_again, halfway, tmp_path):
    run = shutil.copytree(halfway, tmp_path / "run")
    with pytest.raises(ValueError, match=named):
        quick(run, train_data=in_memory(**change)).fit(15)
    messages = warned(quick(run, train_data=in_memory(**change), on_change="apply").fit, 15)
    assert ["starts from its beginning" in message for message in messages] == [True] * starts_again


def shuffled_for_evaluation(seed=4):
    return tf.data.Dataset.from_tensor_slices(toy.arrays(64, seed=1)).cache().shuffle(64, seed=seed).batch(8)


def test_a_shuffled_evaluation_scores_the_same_batches_after_a_resume(keras, tmp_path):
    def fit(directory, steps):
        plateau = actions.KerasCallback(keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=0.2))
        trainer = toy.trainer(keras, directory, eval_data=shuffled_for_evaluation(), actions=[plateau])
        return trainer.fit(steps, eval_interval=5, eval_steps=2)

    fit(tmp_path / "broken", 20)
    result = fit(tmp_path / "broken", 40)
    assert result == fit(tmp_path / "unbroken", 40) and result.history[-1]["learning_rate"] < 0.009
    sk.load_weights(model := toy.model(keras), tmp_path / "broken", averaged=True)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, y = map(np.concatenate, zip(*shuffled_for_evaluation().take(2), strict=True))
    expected = model.evaluate(x, y, verbose=0)
    np.testing.assert_allclose(result.metrics["validation_loss"], expected, rtol=1e-5)


def test_an_unseeded_one_does_too_or_is_named():
    tf.random.set_seed(None)
    trainer = quick(None, eval_data=shuffled_for_evaluation(seed=None))
    assert warned(trainer.evaluate, 2) == [] and trainer.evaluate(2) == trainer.evaluate(2)
    tf.random.set_seed(None)
    trainer = quick(None, eval_data=shuffled_for_evaluation(seed=None).scan(0, lambda *both: both))
    assert warned(trainer.evaluate) == []
    [message] = warned(trainer.evaluate, 2)
    assert "`eval_data` has an unseeded shuffle" in message


def test_a_checkpoint_just_after_a_short_last_batch_keeps_the_order_of_later_passes(tmp_path):
    def data():
        return (
            toy.untuned(tf.data.Dataset.from_tensor_slices(toy.arrays(36)))
            .shuffle(36, seed=1)
            .batch(8)
            .repeat()
        )

    quick(tmp_path / "unbroken", train_data=data()).fit(20)
    for steps in (10, 20):
        quick(tmp_path / "broken", train_data=data()).fit(steps)
    toy.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")
