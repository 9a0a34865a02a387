"""A large shuffle buffer holds up no save, and an autotuned pipeline no rollback."""

import json
import threading

import numpy as np
import pytest
import tensorflow as tf
from stationkeep.engine.input import anchor
from stationkeep.engine.input.release import release

import stationkeep as sk
from stationkeep._compat import data as compat
from tests import runners, toy

KERAS3 = toy.KERAS["keras3"]


def buffered(rows=8_000, batch=600):
    """A run of 40 steps reads it three times."""
    return (
        toy.untuned(tf.data.Dataset.from_tensor_slices(toy.arrays(rows))).shuffle(rows, seed=1).batch(batch)
    )


def tuned(dataset):
    options = tf.data.Options()
    options.autotune.enabled = True
    return dataset.with_options(options)


def through_trainer(directory, steps, seed=0, actions=(), data=lambda: buffered().repeat()):
    toy.trainer(KERAS3, directory, seed=seed, train_data=data(), eval_data=None, actions=actions).fit(steps)


def through_fit(directory, steps, seed=0, actions=()):
    (model := toy.model(KERAS3, seed=seed)).compile("adam", KERAS3.losses.SparseCategoricalCrossentropy(True))
    sk.fit(
        model, buffered(batch=400), epochs=2, model_dir=directory, verbose=0, checkpoint_interval=10,
        actions=[*actions, toy.Once(steps, lambda run: steps < 40 and run.request_pause("for the test"))],
    )  # fmt: skip


def through_runner(directory, steps, seed=0, actions=()):
    runner = runners.Classifier(
        KERAS3, toy.model(KERAS3, seed=seed), KERAS3.optimizers.Adam(), buffered().repeat()
    )
    runners.controller(runner, directory, actions=list(actions)).train(steps)


def batches_behind(directory, step):
    """How many a restore of that checkpoint draws again."""
    text = tf.train.load_variable(str(directory / f"_stationkeep/extras/state.ckpt-{step}"), "json")
    return json.loads(text)["values"]["input"].get("behind", 0)


def weights_in(directory):
    return {key: value for key, value in toy.saved_state(directory).items() if key.startswith("model")}


@pytest.mark.parametrize("way", [through_trainer, through_fit, through_runner])
def test_saves_count_batches_and_a_resume_draws_them_again(way, tmp_path, monkeypatch):
    monkeypatch.setattr(anchor, "_LIFETIME", 0)
    way(tmp_path / "read at each save", 40)
    assert batches_behind(tmp_path / "read at each save", 30) == 0

    monkeypatch.setattr(anchor, "_LIFETIME", 1e9)
    way(tmp_path / "counted", 30)
    assert batches_behind(tmp_path / "counted", 30) == (10 if way is through_fit else 30)
    way(tmp_path / "counted", 40, seed=6)
    np.testing.assert_equal(weights_in(tmp_path / "counted"), weights_in(tmp_path / "read at each save"))


def test_an_unseeded_buffer_is_read_at_each_save(tmp_path):
    tf.random.set_seed(None)
    data = tf.data.Dataset.from_tensor_slices(toy.arrays(8_000)).shuffle(8_000).repeat().batch(8)
    with pytest.warns(UserWarning, match="unseeded"):
        through_trainer(tmp_path, 20, data=lambda: data)
    assert batches_behind(tmp_path, 20) == 0


@pytest.mark.parametrize(
    "data",
    [lambda: buffered().repeat(), lambda: buffered(96, 8).repeat().prefetch(3)],
    ids=["counted", "read"],
)
def test_a_rollback_of_an_autotuned_pipeline_is_exact(data, tmp_path):
    through_trainer(tmp_path / "unbroken", 40, data=data)
    actions = [sk.actions.Recovery(), toy.Once(25, toy.poison)]
    through_trainer(tmp_path / "rolled back", 40, actions=actions, data=lambda: tuned(data()))
    assert len(toy.events(tmp_path / "rolled back", "rollback")) == 1
    np.testing.assert_equal(weights_in(tmp_path / "rolled back"), weights_in(tmp_path / "unbroken"))


def test_a_pipeline_that_is_slow_to_end_does_not_hold_up_its_iterator():
    """TensorFlow's own delay is a race. A thread that is stuck in an element blocks at the same place."""
    is_stuck, may_end = threading.Event(), threading.Event()

    def element(index):
        if index == 1 and not is_stuck.is_set():
            is_stuck.set()
            may_end.wait(60)
        return index

    dataset = tf.data.Dataset.range(5).map(lambda i: tf.numpy_function(element, [i], tf.int64, False))
    iterator = iter(dataset := tuned(dataset.prefetch(1)))
    try:
        next(iterator)
        assert is_stuck.wait(60)
        release(iterator, dataset)
        compat.restart(iterator, dataset)
        assert [int(index) for index in iterator] == [0, 1, 2, 3, 4]
        assert any(thread.name == "stationkeep-release" for thread in threading.enumerate())
    finally:
        may_end.set()
