"""Leaves the averages in the model at the end of `fit`, and restores the live weights when training goes on."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.mesh.values import to_host
from stationkeep._compat.variables import copies
from stationkeep.optimization.ema import averages_in
from stationkeep.optimization.variables import Undo

# A function that restores the live weights and the averages, and the values that `finishing` left in the model.
_Before = tuple[Callable[[], None], list[tf.Tensor]]
# The keys are `ExponentialMovingAverage` optimizers.
_BEFORE: weakref.WeakKeyDictionary[Any, _Before] = weakref.WeakKeyDictionary()


def _values(weights: list[tf.Variable]) -> list[tf.Tensor]:
    # These stay tensors, since an array would copy a weight off its GPU.
    return [to_host(copies(weight)[0].read_value()) for weight in weights]


def _are_same(first: list[tf.Tensor], second: list[tf.Tensor]) -> bool:
    return all(np.array_equal(one, other) for one, other in zip(first, second, strict=True))


def watching(weights: list[tf.Variable]) -> Callable[[], bool]:
    """Returns a function that tells whether `weights` have changed since this call."""
    before = _values(weights)
    return lambda: not _are_same(before, _values(weights))


@contextlib.contextmanager
def finishing(ema: Any) -> Iterator[None]:
    """Copies the first average into the model. Weights that are assigned inside the context replace that average.

    `averaged_weights()` then gives what the model holds, as after `EarlyStopping` has restored its best weights.
    """
    averages = averages_in(ema)[0]
    put_back = Undo([*averages.replaced, *averages.values, *averages.statistics.slots]).snapshot()
    ema.assign_average_vars(averages.replaced)
    have_changed = watching(averages.replaced)
    yield
    if have_changed():
        averages.reset()
    _BEFORE[ema] = put_back, _values(averages.replaced)


def go_on_from_live_weights(ema: Any) -> None:
    """Undoes `finishing`, unless the weights have been changed since."""
    before = _BEFORE.pop(ema, None)
    if before is None:
        return
    put_back, left = before
    weights = averages_in(ema)[0].replaced
    if len(weights) == len(left) and _are_same(left, _values(weights)):
        put_back()
