"""A position that is restored in a new pipeline leads to the batches that plain iteration gives."""

import json
import random
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from stationkeep._compat.variables import host_variable
from stationkeep.checkpoints.extras import Extras
from stationkeep.data import replay as replay_module
from stationkeep.data.position import Position
from stationkeep.data.pulse import Pulse
from stationkeep.data.replay import Replay
from stationkeep.data.stream import Stream
from stationkeep.distribute.replicas import Replicas
from tests import toy

Dataset = tf.data.Dataset


class Reading:
    """Draws from a stream as an engine does, in passes."""

    def __init__(self, data, kept="place"):
        self.stream = Stream("x", data, Replicas(tf.distribute.get_strategy()), Pulse())
        self.interrupted, self.warnings = host_variable(False), []
        self.position = Position(self.stream, self, Replay(self.interrupted), self.warnings.append, kept)
        self.position.warn_if_inexact()
        self.position.passes.leave_to_the_caller()

    def take(self, count):
        batches = []
        while len(batches) < count:
            assert self.position.arrive()
            if (batch := next(self.stream.iterator, None)) is None:
                assert self.position.passes.batch
                self.position.passes.next_pass()
            else:
                self.position.advance(1)
                batches.append(plain(batch))
        return batches

    def saved(self):
        self.position.save_to(extras := Extras())
        extras.encode_positions()
        return Extras(json.loads(json.dumps(extras.values)), positions=extras.positions)

    def restored(self, extras):
        self.position.restore_from(extras)
        return self


def plain(batch):
    return [part.numpy().tolist() for part in tf.nest.flatten(batch, expand_composites=True)]


def iterated(dataset, count):
    batches = []
    while len(batches) < count:
        batches += map(plain, dataset.take(count - len(batches)))
    return batches


def rows(count=150):
    return toy.untuned(Dataset.from_tensor_slices(np.arange(count)))


def double(x):
    return 2 * x


def noisy(x):
    return x + 1000 * tf.random.uniform([], 0, 1000, tf.int64, seed=4)


def by_layer(**arguments):
    generator = keras.random.SeedGenerator(3)
    add = lambda x: x + tf.cast(keras.random.randint([], 0, 10**6, seed=generator), tf.int64)  # noqa: E731
    return rows().map(add, **arguments).batch(8)


def of_unknown_length():
    return rows(15).shuffle(15, seed=2).interleave(lambda i: Dataset.range(10 * i, 10 * i + i), 3)


def in_a_function():
    inner = rows().shuffle(20, seed=1)
    return rows(1).flat_map(lambda _: inner).batch(8)


PIPELINES = {
    "shuffle": lambda: rows().shuffle(40, seed=1).map(double).batch(8),
    "huge buffer": lambda: rows().shuffle(1_000_000, seed=1).batch(8).prefetch(2),
    "batch, repeat": lambda: rows().map(double).shuffle(40, seed=1).batch(8, True).repeat().prefetch(1),
    "repeat, batch": lambda: (
        rows().shuffle(150, seed=1).repeat().map(double, 2).batch(8, num_parallel_calls=2)
    ),
    "repeat, shuffle": lambda: rows().map(double).repeat().shuffle(40, seed=1).batch(8),
    "repeat twice": lambda: rows().shuffle(40, seed=1).batch(8).repeat(2),
    "fused twice": lambda: rows().shuffle(40, seed=1).repeat(2).batch(8),
    "tuples": lambda: rows().map(lambda x: ({"a": x}, x)).filter(lambda x, y: y > 0).batch(8),
    "repeat, take": lambda: rows().shuffle(40, seed=1).repeat().batch(8).take(25),
    "shuffle, cache": lambda: rows().shuffle(40, seed=1).cache().shuffle(9, seed=2).batch(8),
    "cache, repeat": lambda: rows().shuffle(40, seed=1).cache().shuffle(9, seed=2).repeat().batch(8),
    "one order": lambda: rows().map(double).shuffle(40, 1, reshuffle_each_iteration=False).repeat().batch(8),
    "unknown length": lambda: of_unknown_length().filter(lambda x: x % 7 > 0).map(double).batch(8).repeat(),
    "changing length": lambda: of_unknown_length().batch(2).filter(lambda x: x[0] % 2 > 0).repeat(),
    "zip": lambda: Dataset.zip(rows().shuffle(9, seed=1), Dataset.random(5, True)).batch(8),
    "sampled": lambda: Dataset.sample_from_datasets([rows(), rows().shuffle(9, seed=1)], seed=3).batch(8),
    "padded": lambda: rows().shuffle(9, seed=1).map(lambda x: tf.range(x % 4)).padded_batch(8).repeat(),
    "ragged": lambda: (
        rows().map(lambda x: {"a": tf.range(x % 4)}).ragged_batch(2).unbatch().batch(8).repeat()
    ),
    "counter": lambda: toy.untuned(Dataset.counter(3, 2)).map(double).batch(8),
    "seeded op": lambda: rows().shuffle(9, seed=1).map(noisy).map(double).batch(8),
    "seeded op, repeat": lambda: rows().map(noisy).batch(8).repeat(),
    "random layer": by_layer,
    "generator": lambda: Dataset.from_generator(lambda: range(150), tf.int64, []).shuffle(9, seed=1).batch(8),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_resume_and_a_rollback_give_the_batches_of_plain_iteration(name):
    expected, unbroken = iterated(PIPELINES[name](), 70), Reading(PIPELINES[name]())
    saves = {}
    for start, end in [(0, 0), (0, 19), (19, 49)]:
        assert unbroken.take(end - start) == expected[start:end]
        saves[end] = unbroken.saved()
    assert Reading(PIPELINES[name]()).restored(saves[49]).take(21) == expected[49:]
    for start in (19, 0):
        assert unbroken.restored(saves[start]).take(21) == expected[start : start + 21]
    assert (
        unbroken.warnings == []
        and sum(int(tf.strings.length(t)) for t in saves[49].positions.values()) < 40_000
    )


@pytest.mark.parametrize("name", ["repeat, batch", "batch, repeat", "cache, repeat", "sampled", "generator"])
def test_saved_buffers_give_them_too_and_so_does_a_copy_without(name):
    expected, unbroken = iterated(PIPELINES[name](), 80), Reading(PIPELINES[name](), "buffers")
    assert unbroken.take(36) == expected[:36]
    saved = unbroken.saved()
    assert ("0/iterator" in saved.positions) == (name != "generator")
    resumed = Reading(PIPELINES[name](), "buffers").restored(saved)
    assert resumed.take(5) == expected[36:41]
    assert Reading(PIPELINES[name]()).restored(resumed.saved()).take(39) == expected[41:]
    saved.positions.pop("0/iterator", None)
    assert Reading(PIPELINES[name]()).restored(saved).take(44) == expected[36:]


def test_a_dataset_inside_a_function_is_read_through_its_earlier_passes():
    (unbroken := Reading(in_a_function())).take(45)
    assert Reading(in_a_function()).restored(unbroken.saved()).take(20) == unbroken.take(20)


def test_passes_that_other_code_has_made_count():
    ours, theirs = (rows().shuffle(40, seed=1).batch(8) for _ in range(2))
    for dataset in (ours, theirs):
        next(iter(dataset))
    assert Reading(ours).take(30) == iterated(theirs, 30)


def test_a_second_call_goes_on_with_new_orders_of_a_huge_buffer():
    dataset = rows().shuffle(1_000_000, seed=1).batch(150)
    assert [Reading(dataset).take(1)[0] for _ in range(3)] == iterated(
        rows().shuffle(10**6, seed=1).batch(150), 3
    )


@pytest.mark.parametrize("reads_files", [False, True])
def test_an_unseeded_shuffle_gets_a_seed_that_is_saved(reads_files, tmp_path):
    def data():
        tf.random.set_seed(None)
        if not reads_files:
            return rows().shuffle(150).cache().shuffle(30).map(double).batch(10).prefetch(1)
        lines = tf.data.TextLineDataset(Dataset.list_files(str(tmp_path / "*.txt")))
        return lines.shuffle(30).map(lambda line: 2 * tf.strings.to_number(line, tf.int64)).batch(10)

    for index in range(15):
        np.savetxt(tmp_path / f"{index}.txt", np.arange(10) + 10 * index, "%d")
    first = (unbroken := Reading(data())).take(20)
    assert sorted(np.ravel(first[:15])) == list(range(0, 300, 2)) and first[:5] != first[15:]
    assert Reading(data()).take(20) != first
    assert Reading(data()).restored(unbroken.saved()).take(20) == unbroken.take(20)
    assert unbroken.warnings == []


class Counted:
    """A costly stage that says it has no state."""

    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        def count(value):
            self.calls += 1
            return value

        return tf.ensure_shape(tf.numpy_function(count, [x], tf.int64, stateful=False), [])


@pytest.mark.parametrize(
    ("build", "most"),
    [
        (lambda f: rows(5000).shuffle(50, seed=1).map(f).batch(8), 32),
        (lambda f: rows(5000).map(f).shuffle(50, seed=1).batch(8), 32),
        (lambda f: rows().map(f).repeat().shuffle(50, seed=1).batch(8), 32),
        (lambda f: rows().map(f).filter(lambda x: x > 0).shuffle(50, seed=1).batch(8).repeat(), 2 * 150 + 32),
    ],
)
def test_a_replay_skips_ahead_of_costly_stages_and_over_whole_passes(build, most):
    (unbroken := Reading(build(Counted()))).take(300)
    assert Reading(build(costly := Counted())).restored(unbroken.saved()).take(1) == unbroken.take(1)
    assert 8 <= costly.calls <= most


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (lambda: rows().map(noisy, 2).batch(8), "op RandomUniformInt. Use `tf.random.stateless_uniform`"),
        (lambda: by_layer(num_parallel_calls=2), "a seed generator"),
        (lambda: rows().map(double, 2, deterministic=False).batch(8), "deterministic=False"),
    ],
)
def test_what_a_replay_cannot_repeat_is_named(data, named):
    [message] = Reading(data()).warnings
    assert named in message


class Augmented(keras.utils.PyDataset):
    def __init__(self, draw, **arguments):
        super().__init__(**arguments)
        self.rng, self.draw, self.calls = np.random.default_rng(), draw, 0

    def __len__(self):
        return 9

    def __getitem__(self, index):
        self.calls += 1
        return np.array([[index, self.draw(self)]])


def generated():
    return (np.array([[index, np.random.randint(10**6)]]) for index in range(10**6))


PYTHON = {
    "NumPy's": lambda: Augmented(lambda _: np.random.randint(10**6)),
    "Python's": lambda: Augmented(lambda _: random.randrange(10**6)),
    "its own": lambda: Augmented(lambda own: own.rng.integers(10**6)),
    "processes": lambda: Augmented(lambda _: np.random.randint(10**6), workers=2, use_multiprocessing=True),
    "generator": generated,
    "map": lambda: rows(72).map(lambda x: tf.numpy_function(np.random.randint, [x + 99], tf.int64)).batch(8),
}


@pytest.mark.parametrize("name", PYTHON)
@pytest.mark.parametrize("at", [9, 14])
def test_python_code_draws_the_same_numbers_after_a_resume(name, at):
    keras.utils.set_random_seed(1)
    (unbroken := Reading(PYTHON[name]())).take(at)
    saved, expected = unbroken.saved(), unbroken.take(12)
    unbroken.stream.readers[0].close()
    keras.utils.set_random_seed(2)
    assert (resumed := Reading(PYTHON[name]()).restored(saved)).take(12) == expected
    resumed.stream.readers[0].close()


def test_a_sequence_that_draws_nothing_is_not_read_again():
    (unbroken := Reading(Augmented(lambda _: 0))).take(17)
    assert Reading(data := Augmented(lambda _: 0)).restored(unbroken.saved()).take(1) == [[[[8, 0]]]]
    assert data.calls == 3  # Two tell the shapes.


def test_a_second_call_with_the_same_generator_loses_no_batch():
    (first := Reading(generator := generated())).take(7)
    assert [batch[0][0][0] for batch in Reading(generator).restored(first.saved()).take(3)] == [7, 8, 9]


def test_a_long_replay_shows_its_progress_and_a_signal_ends_it(monkeypatch, capfd):
    def data():
        return rows().repeat().shuffle(9, seed=1).map(double).batch(8)

    monkeypatch.setattr(replay_module, "_QUIET_SECONDS", 0)
    (first := Reading(data())).take(1)
    saved = first.saved()
    saved.positions["0/place"] = tf.constant(
        json.dumps(json.loads(saved.positions["0/place"].numpy()) | {"elements": 10**12})
    )
    resumed = Reading(data()).restored(saved)
    (timer := threading.Timer(1, resumed.interrupted.assign, [True])).start()
    assert not resumed.position.arrive()
    timer.join()
    assert "`keep_data=True`" in (shown := capfd.readouterr().err) and "Replaying" in shown
    assert resumed.saved().positions["0/place"] == saved.positions["0/place"]
