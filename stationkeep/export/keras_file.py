"""Writes a `.keras` file, with the Keras that the model is from."""

import importlib
import inspect
import json
from typing import Any

from stationkeep._compat.layers import is_built_in, keras_of, layers_in
from stationkeep.export.written import Written, cannot_hold, cause_of, named

_BUILT_IN = ("keras.", "tf_keras.", "tensorflow.")


def write(model: Any, path: str) -> Written:
    """Saves a model whose optimizer has been taken off, and loads the file again."""
    keras = importlib.import_module(str(keras_of(model, "Model")))
    layers = layers_in([model])
    own = _own_code(layers)
    try:
        model.save(path)
        loaded = keras.models.load_model(path, custom_objects=own, safe_mode=False)
    except Exception as error:  # A layer's `get_config` and constructor may fail in any way.
        failing = [layer for layer in layers if not _survives_its_config(keras, layer, own)]
        innermost = [each for each in failing if not any(inner in failing for inner in layers_in([each])[1:])]
        raise cannot_hold(
            "A .keras file",
            named(innermost),
            "Each class of your own needs a `get_config` that returns its arguments. A SavedModel needs none. "
            + cause_of(error),
        ) from error
    notes = []
    if own:
        notes.append(
            f"Loading it needs your own code, registered or in `custom_objects`: {', '.join(sorted(own))}."
        )
    if any(getattr(getattr(layer, "function", None), "__name__", "") == "<lambda>" for layer in layers):
        notes.append("Loading it needs `safe_mode=False`, since a `Lambda` layer holds Python code.")
    return Written(lambda batch: loaded(batch, training=False), notes)


def _own_code(layers: list[Any]) -> dict[str, Any]:
    """Returns by name the user's classes and functions that the layers are, or have as settings."""
    found: dict[str, Any] = {}
    for layer in layers:
        settings = [value for name, value in vars(layer).items() if not name.startswith("_")]
        for item in [layer, *settings]:
            if inspect.isfunction(item):
                if item.__name__ != "<lambda>" and not item.__module__.startswith(_BUILT_IN):
                    found[item.__name__] = item
            elif hasattr(type(item), "get_config") and not is_built_in(item):
                found[type(item).__name__] = type(item)
    return found


def _survives_its_config(keras: Any, layer: Any, own: dict[str, Any]) -> bool:
    try:
        config = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
        keras.saving.deserialize_keras_object(config, custom_objects=own, safe_mode=False)
    except Exception:
        return False
    return True
