"""Runs every export in a folder on its inputs, in a process that cannot import stationkeep."""

import importlib
import pathlib
import pickle
import sys

sys.modules["stationkeep"] = None

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from ai_edge_litert.interpreter import Interpreter  # noqa: E402


def through_keras(folder, x):
    model = importlib.import_module(folder.name.partition("-")[0]).models.load_model(folder / "model.keras")
    assert getattr(model, "optimizer", None) is None
    return model(tf.nest.map_structure(tf.constant, x))


def through_saved_model(folder, x):
    loaded = tf.saved_model.load(str(folder / "served"))
    loaded.serve(tf.nest.map_structure(lambda array: tf.constant(array[:1]), x))
    return loaded.serve(tf.nest.map_structure(tf.constant, x))


def through_litert(folder, x):
    runner = Interpreter(model_path=str(folder / "model.tflite")).get_signature_runner()
    feed = x if isinstance(x, dict) else {"x": x}
    return runner(**{name: a.astype("S") if a.dtype.kind == "U" else a for name, a in feed.items()})


for folder in pathlib.Path(sys.argv[1]).iterdir():
    x = pickle.loads((folder / "x.pickle").read_bytes())
    for name, run in {
        "model.keras": through_keras,
        "served": through_saved_model,
        "model.tflite": through_litert,
    }.items():
        if (folder / name).exists():
            np.savez(folder / f"{name}.npz", *map(np.asarray, tf.nest.flatten(run(folder, x))))
