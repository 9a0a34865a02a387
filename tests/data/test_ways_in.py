"""Through each way in, a run's directory holds no training row unless asked to, and a resume is exact either way."""

import random
import stat
import threading

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep._compat import data as compat
from stationkeep._compat.iterator_state import _edited
from stationkeep.data.release import release
from stationkeep.trainers.keras_fit import data as fit_data
from tests import runners, toy
from tests.trainers.keras_fit.scripts import assert_same_weights

KERAS3 = toy.KERAS["keras3"]
X, Y = toy.arrays()


def buffered():
    return (
        toy.untuned(tf.data.Dataset.from_tensor_slices((X, Y)))
        .cache()
        .shuffle(96, seed=1)
        .batch(7)
        .prefetch(2)
    )


def generated():
    while True:
        rows = np.random.permutation(96)[:8]
        yield X[rows] + np.float32(random.random()), Y[rows]


def through_trainer(keras, directory, data, seed, **options):
    toy.trainer(keras, directory, seed=seed, train_data=data, eval_data=None, **options).fit(40)


def through_fit(keras, directory, data, seed, **options):
    (model := toy.model(keras, seed=seed)).compile("adam", keras.losses.SparseCategoricalCrossentropy(True))
    sk.fit(model, data, epochs=4, steps_per_epoch=10, model_dir=directory, verbose=0, **options)


def through_runner(keras, directory, data, seed, **options):
    runner = runners.Classifier(keras, toy.model(keras, seed=seed), keras.optimizers.Adam(), data)
    runners.controller(runner, directory, **options).train(40)


WAYS = [through_trainer, through_fit, through_runner]


def pause(step):
    return toy.Once(step, lambda run: run.request_pause("for the test"))


def weights_in(directory):
    return {key: value for key, value in toy.saved_state(directory).items() if key.startswith("model")}


def rows_in(directory):
    """Counts those that can be read from its files. A saved iterator is compressed, so it is unpacked too."""
    found = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]

    def note(_, tensors):
        found.extend(each.numpy().tobytes() for each in tensors if each.dtype.is_floating)
        return tensors

    for index in directory.rglob("*.index"):
        reader = tf.train.load_checkpoint(str(index.with_suffix("")))
        for key in (key for key in reader.get_variable_to_shape_map() if key.endswith("iterator")):
            _edited(tf.constant(reader.get_tensor(key)), tf.float32, note)
    return sum(any(row.tobytes() in content for content in found) for row in X)


@pytest.mark.parametrize("way", WAYS)
def test_rows_reach_the_disk_only_on_request_and_then_for_the_owner_alone(way, keras, tmp_path):
    def run(name, seed=0, **options):
        way(keras, tmp_path / name, buffered().repeat(), seed, **options)

    run("unbroken")
    run("kept", keep_data=True, actions=[pause(30)])
    files = list((tmp_path / "kept").glob("_stationkeep/extras/buffers.*"))
    assert files and {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    for name, keep_data in (("fork", False), ("fork with rows", True)):
        sk.fork(tmp_path / "kept", tmp_path / name, keep_data=keep_data)
    files = list((tmp_path / "fork with rows").glob("_stationkeep/extras/buffers.*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert rows_in(tmp_path / "unbroken") == rows_in(tmp_path / "fork") == 0
    assert rows_in(tmp_path / "kept") == rows_in(tmp_path / "fork with rows") > 48
    run("fork", seed=6)
    run("kept", seed=6, keep_data=True)
    for name in ("fork", "kept"):
        np.testing.assert_equal(weights_in(tmp_path / name), weights_in(tmp_path / "unbroken"))


@pytest.mark.parametrize("way", WAYS)
def test_a_generator_that_draws_from_the_global_state_goes_on_where_it_was(way, keras, tmp_path):
    for name, seed, added in (("unbroken", 0, []), ("broken", 0, [pause(20)]), ("broken", 0, [])):
        np.random.seed(seed)
        random.seed(seed)
        way(keras, tmp_path / name, generated(), seed, actions=added)
    np.testing.assert_equal(weights_in(tmp_path / "broken"), weights_in(tmp_path / "unbroken"))


def test_an_action_draws_the_same_numbers_after_a_resume_and_a_script_others_between_stages(tmp_path):
    def drawn(name, *stages, seed):
        numbers = []
        draw = lambda _: numbers.append((np.random.rand(), random.random()))  # noqa: E731
        trainer = toy.trainer(KERAS3, tmp_path / name, eval_data=None, actions=[draw])
        KERAS3.utils.set_random_seed(seed)
        for steps in stages:
            trainer.fit(steps)
            between.append(np.random.rand())
        return numbers

    between = []
    assert drawn("broken", 10, seed=1) + drawn("broken", 20, seed=2) == drawn("unbroken", 20, seed=1)
    between.clear()
    drawn("unbroken", 20, 20, 20, seed=1)
    assert len(set(between)) == 3


def test_large_arrays_are_read_in_place_with_the_result_of_a_copy(keras, tmp_path, monkeypatch):
    def fit(x, **options):
        (model := toy.model(keras)).compile("adam", keras.losses.SparseCategoricalCrossentropy(True))
        sk.fit(
            model,
            x,
            Y,
            epochs=2,
            validation_split=0.25,
            seed=1,
            class_weight={0: 2, 1: 1, 2: 1},
            verbose=0,
            **options,
        )
        return model

    copied = fit(wide := X.astype("float64"), model_dir=tmp_path)
    monkeypatch.setattr(fit_data, "_LARGEST_COPIED_BYTES", 0)
    assert np.shares_memory(fit_data.source_of(keras, (wide, Y, None), 8, None, None).arrays[0].array, wide)
    assert_same_weights(fit(wide), copied)
    assert_same_weights(fit(wide, model_dir=tmp_path), copied)  # It is the same experiment, too.


def tuned(dataset):
    options = tf.data.Options()
    options.autotune.enabled = True
    return dataset.with_options(options)


@pytest.mark.parametrize("keep_data", [False, True])
def test_a_rollback_of_an_autotuned_pipeline_is_exact(keep_data, tmp_path):
    through_trainer(KERAS3, tmp_path / "unbroken", buffered().repeat(), 0)
    options = {"actions": [sk.actions.Recovery(), toy.Once(25, toy.poison)], "keep_data": keep_data}
    through_trainer(KERAS3, tmp_path / "rolled back", tuned(buffered().repeat()), 0, **options)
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
