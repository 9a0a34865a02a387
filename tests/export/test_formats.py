"""Each kind of model is trained, exported in each format, and run in a process that cannot import stationkeep."""

import importlib
import pathlib
import pickle
import subprocess
import sys
import warnings
import zipfile

import h5py
import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk

pytest.importorskip("ai_edge_litert")
RANDOM = np.random.default_rng(0)
ROWS = 24
TOKENS = RANDOM.choice([f"word{index}" for index in range(9)], (ROWS, 3))
TARGETS = RANDOM.normal(size=(ROWS, 3)).astype("float32")
PATHS = ("model.keras", "served", "model.tflite")


def floats(*shape):
    return RANDOM.normal(2, 3, (ROWS, *shape)).astype("float32")


def mlp(keras, x):
    norm = keras.layers.Normalization()
    norm.adapt(x)
    dense = keras.layers.Dense
    return keras.Sequential(
        [keras.Input([5], name="x"), norm, dense(8, "relu"), keras.layers.Dropout(0.1), dense(3)]
    )


def convolutional(keras, x):
    layers = keras.layers
    block = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.Flatten()]
    return keras.Sequential([keras.Input([6, 6, 1], name="x"), *block, layers.Dense(3)])


def reading(keras, lookup, x):
    lookup.adapt(x)
    layers = [keras.layers.Embedding(12, 4), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3)]
    return keras.Sequential([keras.Input(x.shape[1:], dtype="string", name="x"), lookup, *layers])


def tokens(keras, x):
    return reading(keras, keras.layers.StringLookup(), x)


def sentences(keras, x):
    return reading(keras, keras.layers.TextVectorization(output_sequence_length=3), x)


def several(keras, x):
    inputs = {"Price": keras.Input([2], name="Price"), "item": keras.Input([], dtype="int32", name="item")}
    joined = keras.layers.Concatenate()([inputs["Price"], keras.layers.Embedding(5, 2)(inputs["item"])])
    return keras.Model(inputs, {name: keras.layers.Dense(3, name=name)(joined) for name in ("sold", "kept")})


MODELS = {
    mlp: floats(5),
    convolutional: floats(6, 6, 1),
    tokens: TOKENS,
    sentences: np.array([[" ".join(row)] for row in TOKENS]),
    several: {"Price": floats(2), "item": RANDOM.integers(5, size=ROWS, dtype="int32")},
}
CASES = [
    (version, build, path)
    for version in ("keras", "tf_keras")
    for build in MODELS
    for path in PATHS
    if (build, path) != (sentences, "model.tflite")
]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Returns the folder of all exports, and each trained model's outputs."""
    root, expected = tmp_path_factory.mktemp("exports"), {}
    for version, build in dict.fromkeys(case[:2] for case in CASES):
        keras, x = importlib.import_module(version), MODELS[build]
        folder, run = root / f"{version}-{build.__name__}", tmp_path_factory.mktemp("run")
        tensors = tf.nest.map_structure(tf.constant, x)
        model = build(keras, tensors)
        model.compile(sk.optimization.ExponentialMovingAverage(keras.optimizers.Adam(0.05)), "mse")
        y = {"sold": TARGETS, "kept": -TARGETS} if build is several else TARGETS
        sk.fit(model, tensors, y, batch_size=8, epochs=2, verbose=0, model_dir=run, default_actions=False)
        expected[version, build] = tf.nest.flatten(model(tensors))  # `fit` leaves the averages in the model.
        # Its vocabulary and statistics are of other data, so the right ones can only come from the run.
        other = build(keras, tf.nest.map_structure(lambda tensor: tensor[:2], tensors))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The layer .* had another")
            for path in (case[2] for case in CASES if case[:2] == (version, build)):
                is_trained = path == "model.keras" and build in (convolutional, tokens)
                sk.export(
                    model if is_trained else other, run, folder / path, data=None if path == "served" else x
                )
        (folder / "x.pickle").write_bytes(pickle.dumps(x))
    subprocess.run([sys.executable, pathlib.Path(__file__).with_name("load_alone.py"), root], check=True)
    return root, expected


def test_every_export_computes_alone_what_the_trained_model_does(exported):
    root, expected = exported
    for version, build, path in CASES:
        found = np.load(root / f"{version}-{build.__name__}" / f"{path}.npz")
        for own, other in zip(expected[version, build], found.values(), strict=True):
            np.testing.assert_allclose(other, own, atol=1e-4, err_msg=f"{version} {build.__name__} {path}")


def test_no_export_holds_an_optimizer_or_a_training_row(exported):
    root, _ = exported
    for version in ("keras", "tf_keras"):
        folder = root / f"{version}-convolutional"
        with zipfile.ZipFile(folder / "model.keras") as archive:
            assert b"Adam" not in archive.read("config.json") and b"stationkeep" not in archive.read(
                "config.json"
            )
            names = []
            h5py.File(archive.open("model.weights.h5")).visit(names.append)
        assert names and not [name for name in names if "optimizer" in name]
        saved = tf.train.list_variables(str(folder / "served/variables/variables"))
        assert [shape for _, shape in saved].count([3, 3, 1, 4]) == 1  # A slot would have the kernel's shape.
        row = MODELS[convolutional][0].tobytes()[:24]
        files = [
            file for path in PATHS for file in (folder / path, *(folder / path).rglob("*")) if file.is_file()
        ]
        assert len(files) > 3 and not any(row in file.read_bytes() for file in files)
