"""Lets both Keras versions load a model that was compiled with our optimizer wrapper. It imports neither."""

import importlib
from typing import Any

import wrapt

PACKAGE = "stationkeep"


class ExponentialMovingAverage:
    """Stands in for the wrapper, which cannot be imported while TensorFlow and Keras are being imported."""

    @staticmethod
    def from_config(config: dict[str, Any], custom_objects: Any = None) -> Any:
        module = importlib.import_module("stationkeep.optimization.ema")
        return module.ExponentialMovingAverage.from_config(config, custom_objects)


def register_when_imported() -> None:
    """Adds the wrapper to the custom objects of each Keras, now if that is imported and otherwise once it is."""
    for name in ("keras", "tf_keras"):
        wrapt.register_post_import_hook(_register, name)


def _register(keras: Any) -> None:
    name = f"{PACKAGE}>{ExponentialMovingAverage.__name__}"
    keras.utils.get_custom_objects().setdefault(name, ExponentialMovingAverage)
