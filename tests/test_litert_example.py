"""examples/export_litert.py, on a few random images and for a few steps."""

import numpy as np
import pytest

import stationkeep as sk
from examples import fashion_mnist
from tests.faults.children import exit_code, start


def run_example(directory):
    """In a process of its own, since the example seeds TensorFlow."""
    from examples import export_litert

    random = np.random.default_rng(0)
    split = fashion_mnist.Split(
        random.integers(256, size=(256, 784), dtype="uint8"), random.integers(10, size=256, dtype="int32")
    )
    fashion_mnist.load_data = lambda folder: fashion_mnist.Data(split, split, split)
    vars(export_litert).update(STEPS=20, PRUNED_BY=10, ROUNDS=1)
    export_litert.main(["--data", "unused", "--runs", str(directory)])
    dense, small = (directory / f"seed-0/{name}.tflite" for name in ("dense", "int8"))
    assert small.stat().st_size < 0.1 * dense.stat().st_size
    sk.load_weights(model := export_litert.build_model(1), directory / "seed-0/pruned", which="best")
    as_the_model = fashion_mnist.Split(split.images, np.argmax(model(split.images / 255), 1))
    assert export_litert.accuracy(str(small), as_the_model) > 0.9


def test_the_int8_file_is_small_and_classifies_as_the_best_export_does(tmp_path):
    pytest.importorskip("ai_edge_litert")
    assert exit_code(start(run_example, tmp_path)) == 0
