"""examples/sparse_litert.py, on a few random images and for a few steps."""

import numpy as np
import pytest

import stationkeep as sk
from examples import fashion_mnist
from tests.faults.children import exit_code, start


def run_example(directory):
    """In a process of its own, since the example seeds TensorFlow."""
    from examples import sparse_litert

    random = np.random.default_rng(0)
    split = fashion_mnist.Split(
        random.integers(256, size=(256, 784), dtype="uint8"), random.integers(10, size=256, dtype="int32")
    )
    fashion_mnist.load_data = lambda folder: fashion_mnist.Data(split, split, split)
    vars(sparse_litert).update(STEPS=20, PRUNED_BY=10, ROUNDS=1)
    sparse_litert.main(["--data", "unused", "--runs", str(directory)])
    dense, sparse = ((directory / f"{name}.tflite").read_bytes() for name in ("dense", "1x4-0.95"))
    assert len(sparse) < 0.1 * len(dense)
    sk.load_weights(model := fashion_mnist.build_model(), directory / "1x4-0.95", which="best")
    np.testing.assert_allclose(
        sparse_litert.logits(sparse, split.images), model(split.images / 255), atol=1e-4
    )


def test_the_sparse_file_is_small_and_computes_what_the_export_does(tmp_path):
    pytest.importorskip("ai_edge_litert")
    assert exit_code(start(run_example, tmp_path)) == 0
