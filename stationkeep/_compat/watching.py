"""Ways to see inside a step that runs eagerly: its layers' calls, its sums and its gradients."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

from stationkeep._compat.layers import keras_of, legacy_seeds, set_legacy_seeds


@contextlib.contextmanager
def wrapped(cls: type, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper(original, self, ...)` takes the place of a method, for every instance."""
    original = vars(cls)[method]
    call = lambda self, *args, **kwargs: wrapper(original, self, *args, **kwargs)  # noqa: E731
    setattr(cls, method, tf.autograph.experimental.do_not_convert(call))
    try:
        yield
    finally:
        setattr(cls, method, original)


@contextlib.contextmanager
def layer_calls_wrapped(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Those of both Keras versions, and the bare operations in a functional model of Keras 3."""

    def only_operations(original: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
        return (original if keras_of(item, "Layer") else lambda *a, **k: wrapper(original, *a, **k))(
            item, *args, **kwargs
        )

    with contextlib.ExitStack() as stack:
        for keras in filter(None, map(sys.modules.get, ("keras", "tf_keras"))):
            stack.enter_context(wrapped(keras.layers.Layer, "__call__", wrapper))
            if keras.__name__ == "keras":
                stack.enter_context(wrapped(keras.Operation, "__call__", only_operations))
        yield


@contextlib.contextmanager
def noting_sums(note: Callable[[tf.Tensor], None]) -> Iterator[None]:
    """Tells of each tensor that is reduced to a scalar, as the rows' losses are. Replicas' threads inherit this."""

    def callback(op_type: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if op_type in ("Sum", "Mean") and tf.is_tensor(inputs[0]) and outputs[0].shape.rank == 0:
            note(inputs[0])

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def own_copy(tensor: tf.Tensor) -> tf.Tensor:
    """The same values and mask, with a gradient of its own."""
    copy = tf.identity(tensor)
    if (mask := getattr(tensor, "_keras_mask", None)) is not None:
        copy._keras_mask = mask
    return copy


@contextlib.contextmanager
def host_seeds_kept(layers: list[Any]) -> Iterator[None]:
    """Puts back the random state that lives in Python, which a trace or an eager step moves on."""
    generators = [random, *filter(None, [getattr(context.context(), "_rng", None)])]
    states, numpys, legacy = (
        [each.getstate() for each in generators],
        np.random.get_state(),
        legacy_seeds(layers),
    )
    try:
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.setstate(state)
        np.random.set_state(numpys)
        set_legacy_seeds(legacy)
