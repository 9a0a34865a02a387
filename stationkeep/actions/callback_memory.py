"""The attributes that a Keras callback changes as it runs, kept in an action's `state`."""

import copy
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.callback_model import attributes_set_at_each_start
from stationkeep._compat.variables import HOST

_ABSENT = object()


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float | np.integer | np.floating | np.bool_)


def _is_weights(value: Any) -> bool:
    """As `model.get_weights()` returns them."""
    is_numeric = lambda item: isinstance(item, np.ndarray) and item.dtype.kind != "O"  # noqa: E731
    return isinstance(value, list) and bool(value) and all(map(is_numeric, value))


class CallbackMemory:
    """Only what a hook has changed is saved, so that a setting such as `patience` can be edited between runs."""

    def __init__(self, callback: Any) -> None:
        self._attributes = vars(callback)
        self._ignored = attributes_set_at_each_start(callback)
        self._seen: dict[str, Any] = {}
        # What each saved attribute was before, for a rollback to a time when it had not changed yet.
        self._original: dict[str, Any] = {}

    def _look(self) -> dict[str, Any]:
        return {
            name: list(value) if _is_weights(value) else copy.deepcopy(value)
            for name, value in self._attributes.items()
            if name not in self._ignored and (_is_json(value) or _is_weights(value))
        }

    def record(self, state: dict[str, Any]) -> None:
        """Puts into `state` whatever has changed since the last call, or since `recall`."""
        before, self._seen = self._seen, self._look()
        for name, value in self._seen.items():
            if _same(value, earlier := before.get(name, _ABSENT)):
                continue
            self._original.setdefault(name, earlier)
            state["weights"].pop(name, None)
            state["attributes"].pop(name, None)
            if _is_weights(value):
                with tf.device(HOST):
                    state["weights"][name] = [tf.Variable(array, trainable=False) for array in value]
            else:
                state["attributes"][name] = copy.deepcopy(value)

    def recall(self, state: dict[str, Any]) -> None:
        """Sets the attributes to what `state` holds."""
        saved = copy.deepcopy(state["attributes"])
        saved |= {
            name: [np.asarray(w.numpy()) for w in weights] for name, weights in state["weights"].items()
        }
        present = self._look()
        for name in saved:
            self._original.setdefault(name, present.get(name, _ABSENT))
        for name, value in (copy.deepcopy(self._original) | saved).items():
            if name in saved or self._original[name] is not _ABSENT:
                self._attributes[name] = value
            else:
                self._attributes.pop(name, None)
        self._seen = self._look()


def _same(value: Any, earlier: Any) -> bool:
    if _is_weights(value) or _is_weights(earlier):  # Comparing the numbers would cost a pass over the model.
        return (
            isinstance(value, list) and isinstance(earlier, list) and [*map(id, value)] == [*map(id, earlier)]
        )
    return repr(value) == repr(earlier)  # A NaN equals itself here.
