"""Encodes the state of actions and callbacks as JSON, with the values of variables and arrays stored separately."""

import collections
import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import keras_of
from stationkeep._compat.variables import HOST, is_variable, plain
from stationkeep.checkpoints.objects.graph import read

# A type that JSON lacks is encoded as a dict whose only key is one of these.
_VARIABLE, _ARRAY, _TENSOR, _MODULE = "__variable__", "__array__", "__tensor__", "__module__"
_ITEMS, _TUPLE, _SET, _DEQUE = "__items__", "__tuple__", "__set__", "__deque__"
_MARKS = {_VARIABLE, _ARRAY, _TENSOR, _MODULE, _ITEMS, _TUPLE, _SET, _DEQUE}
Tensors = dict[str, Any]


def is_module(value: Any) -> bool:
    return isinstance(value, tf.Module) or bool(keras_of(value, "Layer") or keras_of(value, "Metric"))


def _as_tensor(value: Any) -> tf.Tensor:
    if is_variable(value):
        return read(plain(value))
    with tf.device(HOST):  # A tensor may share an array's memory, which its owner goes on to change.
        return value if tf.is_tensor(value) else tf.constant(np.array(value))


def encode(value: Any, path: str, tensors: Tensors, keep: Callable[[Any], Any] = _as_tensor) -> Any:
    """Returns a JSON copy of `value`, and puts `keep(x)` into `tensors` for each variable, array and tensor x."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if mark := _mark_of_numbers(value):
        tensors[path] = keep(value)
        return {mark: path}

    def items(values: Any) -> list[Any]:
        return [encode(item, f"{path}[{index}]", tensors, keep) for index, item in enumerate(values)]

    if isinstance(value, list):
        return items(value)
    if isinstance(value, tuple):
        return {_TUPLE: items(value)}
    if isinstance(value, set):
        return {_SET: items(sorted(value, key=repr))}
    if isinstance(value, collections.deque):
        return {_DEQUE: [value.maxlen, items(value)]}
    if isinstance(value, Mapping):
        pairs = [(key, encode(item, f"{path}[{key!r}]", tensors, keep)) for key, item in value.items()]
        if all(isinstance(key, str) and key not in _MARKS for key in value):
            return dict(pairs)
        return {_ITEMS: [[encode(key, path, tensors, keep), item] for key, item in pairs]}
    if is_module(value):
        return {_MODULE: [path, items(_variables_of(value))]}
    raise TypeError(
        f"{path} cannot be saved: an action's `state` holds JSON values, variables, and arrays and tensors of "
        f"numbers. Convert it, for example with `float()` or `.tolist()`. Received a {type(value).__name__}."
    )


def _mark_of_numbers(value: Any) -> str | None:
    if is_variable(value):
        return _VARIABLE
    if isinstance(value, np.ndarray):
        return _ARRAY if value.dtype.kind in "biufc" or value.dtype.name == "bfloat16" else None
    is_eager = isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
    return _TENSOR if is_eager and value.dtype not in (tf.variant, tf.resource) else None


def _variables_of(module: Any) -> list[Any]:
    """Returns a module's variables, or none for an unbuilt model, since tf_keras refuses to list those."""
    return list(module.variables) if not keras_of(module, "Model") or module.built else []


def decode(saved: Any, live: Any, tensors: Tensors) -> Any:
    """Returns the value that `encode` was given. Variables in `live` are assigned in place, not replaced."""
    if isinstance(saved, list):
        items = live if isinstance(live, list | tuple | collections.deque) else ()
        return [decode(item, items[i] if i < len(items) else None, tensors) for i, item in enumerate(saved)]
    if not isinstance(saved, dict):
        return saved
    mark = next(iter(saved)) if len(saved) == 1 else None
    content: Any = saved.get(mark)
    if mark == _TUPLE:
        parts = decode(content, live, tensors)
        is_named = isinstance(live, tuple) and hasattr(live, "_make") and len(live) == len(parts)
        return live._make(parts) if is_named else tuple(parts)
    if mark == _SET:
        return set(decode(content, None, tensors))
    if mark == _DEQUE:
        return collections.deque(decode(content[1], live, tensors), content[0])
    if mark == _VARIABLE:
        return _assigned(live, content, tensors[content])
    if mark == _ARRAY:
        return np.array(tensors[content])
    if mark == _TENSOR:
        return tensors[content]
    if mark == _MODULE:
        return _filled(live, content[0], content[1], tensors)
    pairs = [(decode(key, None, tensors), item) for key, item in saved.get(_ITEMS, saved.items())]
    known = live if isinstance(live, Mapping) else {}
    # A variable that is new since the save keeps its value.
    new = {key: item for key, item in known.items() if is_variable(item)}
    decoded = copy.copy(live) if isinstance(live, dict) else {}  # A `defaultdict` or a `Counter` stays one.
    decoded.clear()
    restored = {key: decode(item, known.get(key), tensors) for key, item in pairs}
    for key, item in (new | restored).items():
        decoded[key] = item
    return decoded


def _filled(live: Any, path: str, saved: list[Any], tensors: Tensors) -> Any:
    if saved and not (is_module(live) and len(_variables_of(live)) == len(saved)):
        raise ValueError(
            f"{path} was saved with {len(saved)} variables. Make and build it as the run begins."
        )
    decode(saved, _variables_of(live) if saved else None, tensors)
    return live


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
