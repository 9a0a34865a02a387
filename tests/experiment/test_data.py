"""Other data is refused, whatever holds it. The same data is not, wherever it lies and however it is shuffled."""

import itertools
import shutil
import time

import keras as keras3
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import toy
from tests.experiment.scripts import X, Y, causes, mlp, refusal


def fit(keras, directory, x=X, y=None, epochs=1, **options):
    y = Y if x is X and y is None else y
    return sk.fit(mlp(keras), x, y, epochs=epochs, verbose=0, model_dir=directory, **options)


def changed(directory, *arguments, keras=keras3, **options):
    return causes(refusal(directory, lambda: fit(keras, directory, *arguments, **options)))


def test_each_argument_of_fit_goes_by_its_own_name(keras, tmp_path):
    fit(keras, tmp_path, validation_data=(X[:8], Y[:8]))
    one_value = X.copy()
    one_value[17, 2] += 1e-3
    cases = [
        ({"y": Y[::-1]}, "`y` has changed"),
        ({"x": one_value, "y": Y}, "`x` has changed (float32 (48, 6))"),
        (
            {"class_weight": {0: 1, 1: 2, 2: 1}},
            "`class_weight` was None, and is now {0: 1.0, 1: 2.0, 2: 1.0}",
        ),
        ({"sample_weight": np.arange(48.0)}, "`sample_weight` was None, and is now float32"),
        ({"batch_size": 5}, "`batch_size` was 32, and is now 5"),
        ({"shuffle": False}, "`shuffle` was True, and is now False"),
        ({"steps_per_epoch": 1, "batch_size": 32}, "`steps_per_epoch` was None, and is now 1"),
        ({"validation_data": (X[:8], Y[8:16])}, "validation_data/targets has changed"),
        ({"validation_data": None}, "`validation_data` was arrays, and is now None"),
    ]
    for options, words in cases:
        [cause] = changed(tmp_path, keras=keras, **{"validation_data": (X[:8], Y[:8]), **options})
        assert cause.startswith(words)


def test_folds_and_an_unseeded_split_are_refused_but_a_shuffle_of_all_rows_is_not(tmp_path):
    order = np.random.default_rng(0).permutation(48)
    fit(keras3, tmp_path / "all")
    assert fit(keras3, tmp_path / "all", pd.DataFrame(X[order]), Y[order], 2).epoch == [0, 1]
    assert len(changed(tmp_path / "all", X[order][:40], Y[order][:40])) == 2
    for name, options in (("split", {"validation_split": 0.25}), ("ordered", {"shuffle": False})):
        fit(keras3, tmp_path / name, **options)
        assert changed(tmp_path / name, X[order], Y[order], **options)


def test_arrays_that_another_processor_has_rounded_differently_are_the_same(tmp_path):
    fit(keras3, tmp_path, x := (X - X.mean(0)) / X.std(0), Y)
    in_double = (X.astype(float) - X.astype(float).mean(0)) / X.astype(float).std(0)
    assert not np.array_equal(x, in_double.astype("float32"))
    assert fit(keras3, tmp_path, in_double, Y, 2).epoch == [0, 1]
    assert changed(tmp_path, x * 1.0001, Y)


def test_one_value_in_a_large_array_is_noticed(tmp_path):
    x, y = np.tile(X, (20_000, 1)), np.tile(Y, 20_000)
    fit(keras3, tmp_path, x, y, steps_per_epoch=1, batch_size=8)
    x[654_321, 3] = np.nextafter(x[654_321, 3], 9)
    assert changed(tmp_path, x, y, steps_per_epoch=1, batch_size=8) == [
        "`x` has changed (float32 (960000, 6))"
    ]


def sequence(keras, x=X, y=Y, jitter=0.1, shuffles=False):
    class Rows(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.x, self.y, self.jitter, self.made_at = x, y, jitter, time.time()
            self.batches, self.seed, self.cache = 2, np.random.randint(10**5, 10**9), {}
            self.order = np.random.default_rng().permutation(len(x)) if shuffles else np.arange(len(x))

        def __len__(self):
            return self.batches

        def __getitem__(self, index):
            rows = self.order[8 * index : 8 * index + 8]
            self.cache[index] = np.random.default_rng(self.seed).normal(size=self.x[rows].shape)
            return self.x[rows] + self.jitter * self.cache[index] + 0 * self.made_at, self.y[rows]

        def on_epoch_end(self):
            self.batches = min(self.batches + 1, 6)

    return Rows()


def test_a_sequence_is_what_it_holds_and_not_what_the_run_does_to_it(keras, tmp_path):
    fit(keras, tmp_path, rows := sequence(keras, shuffles=True))
    for epochs, data in ((2, rows), (3, rows), (4, sequence(keras, shuffles=True))):
        assert len(fit(keras, tmp_path, data, epochs=epochs).epoch) == epochs
    cases = [
        ({"x": X + 1}, "x/x"),
        ({"y": Y[::-1]}, "x/y"),
        ({"jitter": 0.2}, "x/jitter was 0.1, and is now 0.2"),
    ]
    for edit, words in cases:
        [cause] = changed(tmp_path, sequence(keras, shuffles=True, **edit), keras=keras)
        assert cause.startswith(words)
    rows.jitter = 0.3
    assert "0.3" in changed(tmp_path, rows, keras=keras)[0]


def test_a_sequence_that_draws_another_sample_for_each_epoch(tmp_path):
    class Resampled(keras3.utils.Sequence):
        def __init__(self, pool):
            super().__init__()
            self.pairs = [(X[row], Y[row]) for row in np.random.default_rng().permutation(pool)]
            self.on_epoch_end()

        def __len__(self):
            return len(self.rows) // 4

        def __getitem__(self, index):
            x, y = zip(*(self.pairs[row] for row in self.rows[4 * index :][:4]), strict=True)
            return np.stack(x), np.stack(y)

        def on_epoch_end(self):
            self._draw(np.random.default_rng())

        def _draw(self, random):
            self.rows = random.choice(len(self.pairs), random.integers(8, 24))

    for epochs in (1, 2, 3):
        assert len(fit(keras3, tmp_path, Resampled(range(24)), epochs=epochs).epoch) == epochs
    assert changed(tmp_path, Resampled(range(24, 48)))[0].startswith("x/pairs")


def batches(x, size=8, epochs=10**6):
    for _ in range(epochs):
        for start in range(0, len(x), size):
            yield x[start : start + size], Y[start : start + size]


SPEC = tf.TensorSpec([None, toy.FEATURES]), tf.TensorSpec([None], tf.int32)
GENERATORS = {
    "a function": lambda x, **options: batches(x, **options),
    "an expression": lambda x, **_: ((x[i % 40 :][:8], Y[i % 40 :][:8]) for i in range(10**6)),
    "a cycle": lambda x, **_: itertools.cycle([(x[i : i + 8], Y[i : i + 8]) for i in (0, 8)]),
    "from_generator": lambda x, **options: tf.data.Dataset.from_generator(
        lambda: batches(x, **options), output_signature=SPEC
    ),
    "py_function": lambda x, **_: (
        tf.data.Dataset.range(40)
        .map(lambda i: (tf.ensure_shape(tf.py_function(lambda j: x[int(j)], [i], tf.float32), [6]), 0))
        .batch(8)
    ),
}


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_python_code_that_makes_batches(kind, tmp_path):
    make = GENERATORS[kind]
    fit(keras3, tmp_path, data := make(X), steps_per_epoch=2)
    for epochs, again in ((2, data), (3, make(X.copy(), epochs=77))):
        assert len(fit(keras3, tmp_path, again, epochs=epochs, steps_per_epoch=2).epoch) == epochs
    assert changed(tmp_path, make(X * 2), steps_per_epoch=2)


def write_files(directory, x=X):
    directory.mkdir(exist_ok=True)
    for index in range(6):
        np.save(directory / f"{index}.npy", x[8 * index :][:8])
    return directory


def from_files(directory, by):
    class Files(keras3.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.folder, self.paths = directory, [str(path) for path in directory.glob("*.npy")]
            self.table = pd.DataFrame({"path": sorted(self.paths), "label": range(6)})

        def __len__(self):
            return 6

    class ByFolder(Files):
        def __getitem__(self, index):
            return np.load(self.folder / f"{index}.npy"), Y[:8]

    class ByList(Files):
        def __getitem__(self, index):
            return np.load(self.paths[index]), Y[:8]

    class ByTable(Files):
        def __getitem__(self, index):
            return np.load(self.table["path"][index]), Y[:8]

    def read(path):
        return tf.reshape(tf.io.decode_raw(tf.io.read_file(path), tf.float32)[-48:], [8, 6]), Y[:8]

    if by == "dataset":
        return tf.data.Dataset.list_files(f"{directory}/*.npy", seed=1).map(read)
    return {"folder": ByFolder, "list": ByList, "table": ByTable}[by]()


@pytest.mark.parametrize("by", ["folder", "list", "table", "dataset"])
def test_files_are_known_by_their_content(by, tmp_path):
    fit(keras3, run := tmp_path / "run", from_files(write_files(tmp_path / "data"), by))
    moved = shutil.move(tmp_path / "data", tmp_path / "else where")
    (moved / "slurm-1.out").write_text("a log")
    assert fit(keras3, run, from_files(moved, by), epochs=2).epoch == [0, 1]
    assert changed(run, from_files(write_files(tmp_path / "other", X + 1), by))
    np.save(moved / "3.npy", X[:8])
    assert changed(run, from_files(moved, by))


def test_records_whose_features_are_written_in_another_order_are_the_same(tmp_path):
    def records(names, offset=0.0):
        with tf.io.TFRecordWriter(path := str(tmp_path / "data.tfrecord")) as writer:
            for row in X:
                features = {name: {"float_list": {"value": row + offset}} for name in names}
                parts = (
                    tf.train.Features(feature={name: each}).SerializeToString()
                    for name, each in features.items()
                )
                body = b"".join(parts)
                writer.write(b"\n" + bytes([len(body)]) + body)
        spec = {"a": tf.io.FixedLenFeature([6], tf.float32)}
        return (
            tf.data.TFRecordDataset(path)
            .map(lambda r: (tf.io.parse_single_example(r, spec)["a"], 0))
            .batch(8)
        )

    fit(keras3, tmp_path / "run", records("ab"))
    assert fit(keras3, tmp_path / "run", records("ba"), epochs=2).epoch == [0, 1]
    assert changed(tmp_path / "run", records("ab", 1.0))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unseeded_shuffles_and_augmentation_are_no_edit_but_an_unseeded_split_is(keras, tmp_path):
    def data():
        noise, order = keras.layers.GaussianNoise(0.1), np.random.default_rng().permutation(48)
        rows = tf.data.Dataset.from_tensor_slices((X[order], Y[order])).shuffle(48).batch(8)
        return rows.map(lambda x, y: (noise(x, training=True) + tf.random.normal([]), y))

    def split():
        return (
            tf.data.Dataset.from_tensor_slices((X, Y))
            .shuffle(48, reshuffle_each_iteration=False)
            .skip(8)
            .batch(8)
        )

    for epochs, seed in enumerate((None, 3, None), 1):
        tf.random.set_seed(seed)
        assert len(fit(keras, tmp_path / "a", data(), epochs=epochs).epoch) == epochs
    fit(keras, tmp_path / "b", split())
    assert changed(tmp_path / "b", split(), keras=keras) == [
        "x/skip/split has changed (by an unseeded shuffle)"
    ]


def test_a_dataset_that_is_as_long_as_the_run_may_grow(tmp_path):
    for epochs in (1, 2):
        data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).repeat(epochs)
        assert len(fit(keras3, tmp_path, data, epochs=epochs, steps_per_epoch=3).epoch) == epochs


def test_no_string_that_the_data_holds_is_recorded(tmp_path):
    class Texts(keras3.utils.Sequence):
        texts, prompt = ["a private sentence", "another"], "a private prompt"

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return X * len(self.texts[0] + self.prompt), Y

    fit(keras3, tmp_path, Texts())
    assert b"private" not in (tmp_path / "_stationkeep/settings.json").read_bytes()
    Texts.texts = ["a private sentence", "a third"]
    assert changed(tmp_path, Texts()) == ["x/texts has changed (strings (2,))"]


@pytest.mark.parametrize("sparse", [False, True], ids=["ragged", "sparse"])
def test_a_dataset_of_rows_that_differ_in_length(sparse, tmp_path):
    def rows(first):
        words = tf.ragged.constant([[first, 2], [3], [4, 5, 6]] * 16)
        data = tf.data.Dataset.from_tensor_slices((X, Y, words.to_sparse() if sparse else words))
        return data.batch(8).map(lambda x, y, _: (x, y))

    fit(keras3, tmp_path, rows(1))
    assert fit(keras3, tmp_path, rows(1), epochs=2).epoch == [0, 1]
    assert len(changed(tmp_path, rows(7))) == 1
