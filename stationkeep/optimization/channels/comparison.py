"""Runs a model and its copy on one random input, as a last guard against a copy that computes something else."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import layers_in
from stationkeep.optimization.inputs import UNKNOWN_SIZES, random_input

# Tolerances are relative to an output's largest value. They allow for sums in another order, through many layers.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1


def differing_outputs(model: Any, copy: Any) -> list[int] | None:
    """Returns the positions of the outputs that differ, or None if `model` does not accept a random input."""
    for size in UNKNOWN_SIZES:
        try:
            inputs = random_input(model, size)
            expected = _outputs(model, inputs)
        except Exception:  # A layer may ask anything of its input, and refuse in any way.
            continue
        tolerance = tolerance_for(model)
        pairs = enumerate(zip(expected, _outputs(copy, inputs), strict=True))
        differing = [index for index, pair in pairs if not are_close(*pair, tolerance)]
        # An output that is random at inference differs from itself too.
        again = _outputs(model, inputs, calls=2) if differing else []
        return [index for index in differing if are_close(expected[index], again[index], tolerance)]
    return None


def tolerance_for(model: Any) -> float:
    is_half = any("float16" in str(layer.compute_dtype) for layer in layers_in([model]))
    return _HALF_TOLERANCE if is_half else _TOLERANCE


def arrays_in(outputs: Any) -> list[np.ndarray]:
    return [np.asarray(part) for part in tf.nest.flatten(outputs, expand_composites=True)]


def _outputs(model: Any, inputs: Any, calls: int = 1) -> list[np.ndarray]:
    with _state_kept(model):
        for _ in range(calls):
            outputs = model(inputs, training=False)
    return arrays_in(outputs)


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


def are_close(expected: np.ndarray, found: np.ndarray, tolerance: float) -> bool:
    if expected.shape != found.shape or not tf.as_dtype(expected.dtype).is_floating:
        return np.array_equal(expected, found)
    expected = expected.astype(np.float64)
    found = found.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)
