"""An action's `state`, as JSON with the values of its variables set apart."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import is_variable, plain
from stationkeep.checkpoints.graph import read

# Each marks what JSON cannot say by itself, as the only key of a dict.
_VARIABLE, _ITEMS, _TUPLE = "__variable__", "__items__", "__tuple__"
Tensors = dict[str, tf.Tensor]


def encode(value: Any, path: str, tensors: Tensors) -> Any:
    """Returns a JSON copy of `value`, and adds its variables' values to `tensors`."""
    if is_variable(value):
        tensors[path] = read(plain(value))
        return {_VARIABLE: path}
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, f"{path}[{index}]", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {_TUPLE: items}
    if isinstance(value, Mapping):
        pairs = [(key, encode(item, f"{path}[{key!r}]", tensors)) for key, item in value.items()]
        if all(isinstance(key, str) and key not in (_VARIABLE, _ITEMS, _TUPLE) for key in value):
            return dict(pairs)
        return {_ITEMS: [[encode(key, path, tensors), item] for key, item in pairs]}
    raise TypeError(
        f"{path} cannot be saved: an action's `state` holds JSON values and `tf.Variable`s. Convert it, for "
        f"example with `float()` or `.tolist()`. Received a {type(value).__name__}: {value!r}"
    )


def decode(saved: Any, live: Any, tensors: Tensors) -> Any:
    """The value that `encode` was given. The variables in `live` are assigned and stay in their places."""
    if isinstance(saved, list):
        items = live if isinstance(live, list | tuple) else ()
        return [decode(item, items[i] if i < len(items) else None, tensors) for i, item in enumerate(saved)]
    if not isinstance(saved, dict):
        return saved
    if _TUPLE in saved:
        return tuple(decode(saved[_TUPLE], live, tensors))
    if _VARIABLE in saved:
        return _assigned(live, saved[_VARIABLE], tensors[saved[_VARIABLE]])
    pairs = [(decode(key, None, tensors), item) for key, item in saved.get(_ITEMS, saved.items())]
    known = live if isinstance(live, Mapping) else {}
    # A variable that is new since the save keeps its value.
    new = {key: item for key, item in known.items() if is_variable(item)}
    decoded = copy.copy(live) if isinstance(live, dict) else {}  # A `defaultdict` or a `Counter` stays one.
    decoded.clear()
    for key, item in (new | {key: decode(item, known.get(key), tensors) for key, item in pairs}).items():
        decoded[key] = item
    return decoded


def _assigned(live: Any, path: str, value: tf.Tensor) -> Any:
    if not is_variable(live):
        return tf.Variable(value, trainable=False)
    variable = plain(live)
    if variable.dtype != value.dtype or not variable.shape.is_compatible_with(value.shape):
        raise ValueError(
            f"{path} is {variable.dtype.name} {variable.shape}, and was saved as {value.dtype.name} "
            f"{value.shape}. To start this action afresh, add it under another `name`."
        )
    variable.assign(value)
    return live
