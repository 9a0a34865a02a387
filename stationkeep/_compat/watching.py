"""Observes the layer calls, sums and gradients of a step that runs eagerly.

Nothing public reports each operation, lists a functional model's bare operations, or exposes the generator
from which TensorFlow draws its ops' seeds.
"""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from stationkeep._compat.layers import legacy_seeds, set_legacy_seeds
from stationkeep._compat.patches import Wrapper, wrapped_on


@contextlib.contextmanager
def layer_calls_wrapped(layers: list[Any], wrapper: Wrapper) -> Iterator[None]:
    """Wraps the calls of these layers, and of the bare operations in any Keras 3 functional model among them."""
    functional = (getattr(layer, "_functional", None) or layer for layer in layers)
    operations = (each for layer in functional for each in vars(layer).get("_operations", ()))
    with contextlib.ExitStack() as stack:
        for item in {id(each): each for each in (*layers, *operations)}.values():
            stack.enter_context(wrapped_on(item, "__call__", wrapper))
        yield


@contextlib.contextmanager
def noting_sums(note: Callable[[tf.Tensor], None]) -> Iterator[None]:
    """Calls `note` with each tensor that is reduced to a scalar, as per-row losses are, in replicas' threads too."""

    def callback(op_type: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if op_type in ("Sum", "Mean") and tf.is_tensor(inputs[0]) and outputs[0].shape.rank == 0:
            note(inputs[0])

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def own_copy(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a tensor with the same values and mask, whose gradient can be taken separately."""
    copy = tf.identity(tensor)
    mask = getattr(tensor, "_keras_mask", None)
    if mask is not None:
        copy._keras_mask = mask
    return copy


def op_seed_generators() -> list[random.Random]:
    """Returns the generator that seeds eager random ops, if `tf.random.set_seed` has created it."""
    generator = getattr(context.context(), "_rng", None)
    return [] if generator is None else [generator]


@contextlib.contextmanager
def host_seeds_kept(layers: list[Any]) -> Iterator[None]:
    """Restores, after the block, the random state that lives in Python, which a trace or an eager step advances."""
    generators: list[Any] = [random, *op_seed_generators()]
    states = [each.getstate() for each in generators]
    numpy_state = np.random.get_state()
    legacy = legacy_seeds(layers)
    try:
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.setstate(state)
        np.random.set_state(numpy_state)
        set_legacy_seeds(legacy)
