"""Gives Keras callbacks what they expect of a model that was compiled and is inside `fit`.

Keras has no public way to run a callback outside `fit`, and tf_keras's `TensorBoard` reads a private counter.
"""

from typing import Any

import numpy as np

from stationkeep._compat.layers import keras_of
from stationkeep._compat.variables import host_variable


def attributes_set_at_each_start(callback: Any) -> set[str]:
    """Returns the names of the attributes that Keras sets on a callback whenever training starts.

    Keras 3 negates `min_delta` once per process, when it settles whether higher or lower is better.
    `CSVLogger` derives its two attributes from its file.
    """
    if keras_of(callback, "CSVLogger"):
        return {"params", "append", "append_header"}
    return {"params", "min_delta"} if hasattr(callback, "monitor_op") else {"params"}


class CallbackModel:
    """Stands for a model in callbacks, and holds the optimizer on the model's behalf.

    The model itself stays uncompiled, because an optimizer set on it would be saved and exported with it.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        # tf_keras's `TensorBoard` takes the step of its batch summaries from the counter.
        counter = host_variable(np.int64(0))
        vars(self).update(_wrapped=model, _train_counter=counter, optimizer=optimizer, stop_training=False)

    def count_steps(self, step: int) -> None:
        self._train_counter.assign(step)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._wrapped, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped(*args, **kwargs)
