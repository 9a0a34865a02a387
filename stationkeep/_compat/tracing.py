"""AutoGraph's switch for one function."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts a user's callable, and what it calls, inside a graph that is traced without AutoGraph."""
    if tf.executing_eagerly():
        return function
    converted = tf.__internal__.autograph.tf_convert(_call, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
    return functools.partial(converted, function)
