"""Describes variables that do not train, and tells weights that were drawn at random from ones that were loaded."""

import copy
import math
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.keras_fit import global_seed
from stationkeep._compat.layers import is_built_in, layers_in, own_weights
from stationkeep._compat.variables import plain
from stationkeep.checkpoints.description import Setting
from stationkeep.session.experiment.digests import arrays, noise
from stationkeep.session.experiment.digests.values import number_text

# This stands in for a digest, so that any two random draws compare equal.
RANDOM_DRAW = "a random draw"
_ELEMENTS_SAMPLED = 1 << 14
# Two draws from one distribution have means and spreads within this many standard errors.
_STANDARD_ERRORS = 8


class Weights:
    """Describes the weights of some models, with the help of the layer that each weight belongs to."""

    def __init__(self, models: Any) -> None:
        layers = layers_in(tf.nest.flatten(models))
        self._owners = {id(plain(weight)): layer for layer in layers for weight in own_weights(layer)}

    def setting_of(self, variable: tf.Variable, value: tf.Tensor, is_copy: bool) -> Setting:
        """Returns the setting of a variable. If `value` was drawn at random, another draw compares equal.

        Args:
            is_copy: Whether `value` is a copy of a trainable weight, whose initial value is not compared either.
        """
        if value.shape.num_elements() == 1:
            return Setting(number_text(tf.reshape(value, []).numpy().astype(float)))
        text = f"{value.dtype.name} {value.shape}"
        content = arrays.digest_of(value)
        stride = max(1, value.shape.num_elements() // _ELEMENTS_SAMPLED)
        sample = np.ravel(value)[::stride].astype(np.float64)
        if np.array_equal(np.round(sample, 3).astype(np.float32), sample.astype(np.float32)):
            return Setting(text, (content,))
        layer = self._owners.get(id(variable))
        if is_copy or (layer is not None and _is_first_draw(layer, value)):
            return Setting(text, (content, RANDOM_DRAW))
        if layer is not None and is_built_in(layer):
            return Setting(text, (content,), *arrays.summary_of(value))
        # The value's origin is unknown, so only its mean and spread count, which another draw would share.
        mean, spread = float(np.mean(sample)), float(np.std(sample))
        tolerance = _STANDARD_ERRORS * math.hypot(mean * (sample.size < 16), spread) / math.sqrt(sample.size)
        if not math.isfinite(tolerance):
            return Setting(text, (content,), (), 0.0)
        return Setting(text, (content,), (mean, spread), tolerance)


def seed_of_draws() -> Setting | None:
    """Returns the global seed if the script states one, since another seed draws other weights."""
    seed = global_seed()
    return Setting(str(seed)) if noise.is_typed_seed(seed) else None


def _is_first_draw(layer: Any, value: tf.Tensor) -> bool:
    """Returns whether `value` is what one of the layer's unseeded initializers draws.

    An initializer that was given no seed picks one when it is constructed, and from then on repeats its draw.
    """
    for name, initializer in vars(layer).items():
        if not ("initializer" in name and hasattr(initializer, "get_config")):
            continue
        config = initializer.get_config()
        if "seed" not in config or noise.is_typed_seed(config["seed"]):
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # tf_keras warns when an unseeded initializer is reused.
                drawn = copy.copy(initializer)(tuple(value.shape), value.dtype.name)
        except (ValueError, TypeError, IndexError, tf.errors.OpError):
            continue  # The initializer is for weights of another rank.
        if np.allclose(np.ravel(drawn)[:64].astype(float), np.ravel(value)[:64].astype(float), 1e-4, 1e-7):
            return bool(np.allclose(tf.cast(drawn, tf.float32), tf.cast(value, tf.float32), 1e-4, 1e-7))
    return False
