"""Runs a model and its copy on one random input, as a last guard against a copy that computes something else."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import layers_in
from stationkeep._compat.model_graphs import graph_of

# The sizes to try for axes of unknown size. A small input is quick, but some models need a large input.
_SIZES = (32, 224)
# Tolerances are relative to an output's largest value. They allow for sums in another order, through many layers.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1


def differing_outputs(model: Any, copy: Any) -> list[int] | None:
    """Returns the positions of the outputs that differ, or None if `model` does not accept a random input."""
    for size in _SIZES:
        try:
            inputs = _random_inputs(model, size)
            expected = _outputs(model, inputs)
        except Exception:  # A layer may ask anything of its input, and refuse in any way.
            continue
        is_half = any("float16" in str(layer.compute_dtype) for layer in layers_in([model]))
        tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
        pairs = enumerate(zip(expected, _outputs(copy, inputs), strict=True))
        differing = [index for index, pair in pairs if not _are_close(*pair, tolerance)]
        # An output that is random at inference differs from itself too.
        again = _outputs(model, inputs, calls=2) if differing else []
        return [index for index in differing if _are_close(expected[index], again[index], tolerance)]
    return None


def _random_inputs(model: Any, size: int) -> Any:
    random = np.random.default_rng(0)

    def like(tensor: Any) -> tf.Tensor:
        batch, *others = tensor.shape
        shape = [batch or 2, *(each or size for each in others)]
        dtype = tf.as_dtype(tensor.dtype)
        if dtype == tf.string:
            return tf.fill(shape, "a")
        return tf.cast(random.uniform(0, 1 if dtype.is_floating else 2, shape), dtype)

    graph = graph_of(model)
    assert graph is not None
    inputs = tf.nest.map_structure(like, graph.inputs)
    return inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs


def _outputs(model: Any, inputs: Any, calls: int = 1) -> list[np.ndarray]:
    with _state_kept(model):
        for _ in range(calls):
            outputs = model(inputs, training=False)
    return [np.asarray(part) for part in tf.nest.flatten(outputs, expand_composites=True)]


@contextlib.contextmanager
def _state_kept(model: Any) -> Iterator[None]:
    """Restores the model's non-trainable variables on exit.

    Even inference changes seeds, the states of recurrent layers, and statistics under `training=True`.
    """
    variables = [variable for variable in model.non_trainable_variables if hasattr(variable, "assign")]
    before = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            if not np.array_equal(variable.numpy(), value):
                variable.assign(value)


def _are_close(expected: np.ndarray, found: np.ndarray, tolerance: float) -> bool:
    if expected.shape != found.shape or not tf.as_dtype(expected.dtype).is_floating:
        return np.array_equal(expected, found)
    expected = expected.astype(np.float64)
    found = found.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)
