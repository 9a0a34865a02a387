"""AutoGraph's switch for one function."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts a user's function, and what it calls, inside a graph that is traced without AutoGraph."""
    return tf.__internal__.autograph.tf_convert(function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
