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

# In place of a digest, which makes any two such draws the same.
RANDOM_DRAW = "a random draw"
_ELEMENTS_SAMPLED = 1 << 14
# Two draws from one distribution have means and spreads within this many standard errors.
_STANDARD_ERRORS = 8


class Weights:
    """Knows the layer that each weight of some models belongs to."""

    def __init__(self, models: Any) -> None:
        layers = layers_in(tf.nest.flatten(models))
        self._owners = {id(plain(weight)): layer for layer in layers for weight in own_weights(layer)}

    def setting_of(self, variable: tf.Variable, value: tf.Tensor, is_copy: bool) -> Setting:
        """Returns a setting that is the same for another random draw, where that is what `value` is.

        Args:
            is_copy: It is a copy of a weight that trains, whose first value is not compared either.
        """
        if value.shape.num_elements() == 1:
            return Setting(number_text(tf.reshape(value, []).numpy().astype(float)))
        text, content = f"{value.dtype.name} {value.shape}", arrays.digest_of(value)
        sample = np.ravel(value)[:: max(1, value.shape.num_elements() // _ELEMENTS_SAMPLED)].astype(
            np.float64
        )
        if np.array_equal(np.round(sample, 3).astype(np.float32), sample.astype(np.float32)):
            return Setting(text, (content,))
        layer = self._owners.get(id(variable))
        if is_copy or (layer is not None and _is_first_draw(layer, value)):
            return Setting(text, (content, RANDOM_DRAW))
        if layer is not None and is_built_in(layer):
            return Setting(text, (content,), *arrays.summary_of(value))
        # Nothing tells where it came from, so only what no other draw would change counts.
        mean, spread = float(np.mean(sample)), float(np.std(sample))
        tolerance = _STANDARD_ERRORS * math.hypot(mean * (sample.size < 16), spread) / math.sqrt(sample.size)
        is_finite = math.isfinite(tolerance)
        return Setting(text, (content,), *(((mean, spread), tolerance) if is_finite else ((), 0.0)))


def seed_of_draws() -> Setting | None:
    """Returns the global seed if the script states one, since another seed draws other weights."""
    return Setting(str(seed)) if noise.is_typed_seed(seed := global_seed()) else None


def _is_first_draw(layer: Any, value: tf.Tensor) -> bool:
    """An initializer that was given no seed draws one when it is made, and from then on repeats itself."""
    for name, initializer in vars(layer).items():
        config = (
            initializer.get_config() if "initializer" in name and hasattr(initializer, "get_config") else {}
        )
        if "seed" in config and not noise.is_typed_seed(config["seed"]):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # tf_keras warns of just this.
                    drawn = copy.copy(initializer)(tuple(value.shape), value.dtype.name)
            except (
                ValueError,
                TypeError,
                IndexError,
                tf.errors.OpError,
            ):  # It is for weights of another rank.
                continue
            if np.allclose(
                np.ravel(drawn)[:64].astype(float), np.ravel(value)[:64].astype(float), 1e-4, 1e-7
            ):
                return bool(np.allclose(tf.cast(drawn, tf.float32), tf.cast(value, tf.float32), 1e-4, 1e-7))
    return False
