import re

import numpy as np
import pytest
import tensorflow as tf

from stationkeep import distribute
from stationkeep.distribute import pmap, pmean, psum

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


@pytest.mark.parametrize("count", [1, 4])
def test_nests_of_mixed_dtypes_match_numpy(count):
    def f(tree, scale):
        return {"sum": psum(tree, "i"), "mean": pmean(tree, "i"), "own": (tree["real"] * scale, 7, None)}

    tree = {"real": X[:count], "whole": np.arange(count), "half": X[:count].round().astype("float16")}
    result = pmap(f, "i", [f"/cpu:{i}" for i in range(count)])(tree, scale=X[:count, 0])
    for key, value in tree.items():
        assert np.asarray(result["sum"][key]).dtype == value.dtype
        np.testing.assert_allclose(result["sum"][key], [value.sum(0)] * count, atol=1e-6)
        np.testing.assert_allclose(result["mean"][key], [value.mean(0)] * count, atol=1e-6)
    np.testing.assert_allclose(result["own"][0], X[:count] * X[:count, :1])
    assert (result["own"][1].numpy().tolist(), result["own"][2]) == ([7] * count, None)


def test_results_stay_on_their_devices_and_return_without_a_copy_or_a_retrace():
    traces = []

    @pmap
    def double(x):
        traces.append(x)
        return 2 * x

    first = double(X)
    second = double(first)
    assert len(traces) == 4  # Once for each device.
    assert [part.backing_device[-5:] for part in second] == [f"CPU:{i}" for i in range(4)]
    assert (second.shape, second.dtype, len(second)) == ([4, 3], tf.float32, 4)
    np.testing.assert_array_equal(second[2], 4 * X[2])
    np.testing.assert_array_equal(tf.reduce_max(second), 4 * X.max())
    np.testing.assert_array_equal(second[1:, 0], 4 * X[1:, 0])
    assert tf.function(lambda x: double(x))(second).numpy().tolist() == (8 * X).tolist()

    def addresses(result):
        return [np.asarray(memoryview(part)).ctypes.data for part in result]

    assert addresses(pmap(lambda x: x)(first)) == addresses(first)


def test_gradients_flow_with_a_tape_inside_or_outside():
    def f(x):
        return x * psum(x**2)

    def inside(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x)

    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(pmap(f)(x))
    expected = (X**2).sum(0) + 2 * X * X.sum(0)
    np.testing.assert_allclose(tape.gradient(total, x), expected, atol=1e-5)
    np.testing.assert_allclose(pmap(inside)(X), expected, atol=1e-5)


def test_a_linear_model_is_fitted_data_parallel_in_50_steps():
    x = np.random.default_rng(1).normal(size=(4, 16, 3)).astype("float32")
    truth = np.array([1.0, -2.0, 0.5], "float32")

    @pmap
    def step(w, x, y):
        with tf.GradientTape() as tape:
            tape.watch(w)
            loss = tf.reduce_mean((tf.linalg.matvec(x, w) - y) ** 2)
        return w - 0.2 * pmean(tape.gradient(loss, w))

    w, rows, expected = np.zeros((4, 3), "float32"), x.reshape(-1, 3), np.zeros(3)
    for _ in range(50):
        w = step(w, x, x @ truth)
        expected -= 0.4 * rows.T @ rows @ (expected - truth) / len(rows)
        np.testing.assert_allclose(w, [expected] * 4, atol=1e-5)
    np.testing.assert_allclose(w[0], truth, atol=1e-3)


def test_python_control_flow_is_converted_as_by_tf_function():
    def magnitude(x):
        if x < 0:
            x = -x
        return psum(x)

    np.testing.assert_allclose(pmap(magnitude)(X[:, 0]), [np.abs(X[:, 0]).sum()] * 4, atol=1e-6)


@pytest.mark.parametrize(
    ("f", "argument", "message"),
    [
        (lambda x: psum(x, "b"), X, "axis_name (b) is not equal to that of the surrounding pmap (a)"),
        (lambda x: pmap(tf.abs)(x), X, "Nested pmap is not supported"),
        (tf.abs, X[:3], "must be 4, the number of devices. Received shape (3, 3)"),
        (tf.abs, 1.0, "Received shape ()"),
    ],
)
def test_misuse(f, argument, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        pmap(f, "a")(argument)
    with pytest.raises(ValueError, match="only inside a function that `pmap` is mapping"):
        pmean(1.0)


def test_accelerators_are_listed_by_name(monkeypatch):
    present = {"GPU": [tf.config.LogicalDevice("/device:GPU:0", "GPU")], "TPU": []}
    monkeypatch.setattr(tf.config, "list_logical_devices", present.get)
    assert (distribute.gpu_devices(), distribute.tpu_devices()) == (["/device:GPU:0"], [])
