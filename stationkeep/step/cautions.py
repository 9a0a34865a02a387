"""Warnings of what a step's model and operations will do to a run."""

from collections.abc import Callable

import tensorflow as tf

from stationkeep._compat import layers
from stationkeep.step.setup import Setup


def warn_of_float16(setup: Setup, warn: Callable[[str], None]) -> None:
    dtypes = {layer.compute_dtype for layer in layers.layers_in(tf.nest.flatten(setup.model))}
    if "float16" in dtypes and not any(adapter.has_loss_scale for adapter in setup.adapters.values()):
        warn("The model computes in float16, where small gradients vanish. Use a `LossScaleOptimizer`.")


def warn_of_random_ops(setup: Setup, ops: set[str], warn: Callable[[str], None]) -> None:
    if not ops:
        return
    cure = "Draw from a `tf.random.Generator` that is an attribute of the model or the trainer"
    if setup.keras.__name__.startswith("tf_keras"):
        cure += (
            ". For dropout and other built-in layers, call "
            "`tf_keras.backend.experimental.enable_tf_random_generator()` before building the model"
        )
    warn(
        "A resumed run will not repeat an unbroken one bit for bit, because the step uses random ops "
        f"whose state cannot be saved ({', '.join(sorted(ops))}). {cure}."
    )
