"""Models with random weights, pruned at once, and their comparison with what `shrink` makes of them."""

import types
import warnings

import numpy as np
import tensorflow as tf

from stationkeep import actions, optimization
from stationkeep._compat.layers import layers_in


def randomised(model):
    """Fresh biases and BatchNorm are zeros and ones, which would hide a channel that is not silent."""
    random = np.random.default_rng(0)
    for layer in layers_in([model]):
        positive = [getattr(layer, name, None) for name in ("gamma", "moving_variance")]
        for weight in layer.weights if len(layers_in([layer])) == 1 else ():
            shape = tuple(weight.shape)
            values = random.normal(0, np.prod(shape[:-1]) ** -0.5 if shape[1:] else 0.5, shape)
            if any(weight is each for each in positive):
                values = random.uniform(0.5, 1.5, shape)
            weight.assign(values.astype(weight.numpy().dtype))
    return model


def prune(model, sparsity=0.5, **arguments):
    """Returns the `sparsity` that the action reports."""
    action = actions.MagnitudePruning(
        sparsity, begin_step=0, end_step=0, **{"pattern": "structured", **arguments}
    )
    run = action.run = types.SimpleNamespace(
        last_step=None, model=model, optimizer={}, step=0, phase="train", is_training=True, warn=warnings.warn
    )
    action.build(run)
    action.begin(run)
    action(output := {})
    return output["sparsity"]


def inputs_for(model):
    random = np.random.default_rng(1)
    arrays = [random.normal(size=[3, *(size or 7 for size in each.shape[1:])]) for each in model.inputs]
    tensors = [tf.cast(array, each.dtype) for array, each in zip(arrays, model.inputs, strict=True)]
    return tensors[0] if len(tensors) == 1 else tf.nest.pack_sequence_as(model.input, tensors)


def shrunk(model, inputs=None, tolerance=1e-5, jit_compile=False):
    """Checks that the outputs are the same, that they depend on the input, and that `model` is untouched."""
    inputs, weights = inputs_for(model) if inputs is None else inputs, model.get_weights()
    callable_of = tf.function(jit_compile=True, autograph=False) if jit_compile else lambda each: each
    expected = callable_of(model)(inputs)
    small = optimization.shrink(model)
    found = callable_of(small)(inputs)
    tf.nest.assert_same_structure(expected, found)
    for first, second in zip(tf.nest.flatten(expected), tf.nest.flatten(found), strict=True):
        first, second = np.asarray(first, float), np.asarray(second, float)
        assert first.shape == second.shape
        np.testing.assert_allclose(second, first, rtol=0, atol=tolerance, equal_nan=False)
        assert first.std(axis=0).max() > 10 * tolerance
    for before, after in zip(weights, model.get_weights(), strict=True):
        np.testing.assert_array_equal(before, after)
    assert not set(map(id, model.weights)) & set(map(id, small.weights))
    return small


def widths(model):
    """The output channels of each layer that has a one-letter name."""
    layers = [layer for layer in layers_in([model]) if len(layer.name) == 1]
    return {layer.name: getattr(layer, "units", None) or layer.filters for layer in layers}
