"""The end of a `fit`, which leaves the averages in the model, and the next one's way back to the live weights."""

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

# By wrapper: what gives back the live weights and the averages, and the weights that were left in their place.
_BEFORE: weakref.WeakKeyDictionary[Any, tuple[Callable[[], None], list[tf.Tensor]]] = (
    weakref.WeakKeyDictionary()
)


def _values(weights: list[tf.Variable]) -> list[tf.Tensor]:
    return [to_host(copies(weight)[0].read_value()) for weight in weights]


def _are_same(first: list[tf.Tensor], second: list[tf.Tensor]) -> bool:
    return all(np.array_equal(one, other) for one, other in zip(first, second, strict=True))


def watching(weights: list[tf.Variable]) -> Callable[[], bool]:
    """Returns what tells whether they have changed since."""
    before = _values(weights)
    return lambda: not _are_same(before, _values(weights))


@contextlib.contextmanager
def finishing(ema: Any) -> Iterator[None]:
    """Copies the first average into the model. If other weights are put there inside, they become that average.

    `averaged_weights()` then gives what the model holds, as after `EarlyStopping` has restored its best weights.
    """
    averages = averages_in(ema)[0]
    put_back = Undo([*averages.weights, *averages.values]).snapshot()
    ema.assign_average_vars(averages.weights)
    have_changed = watching(averages.weights)
    yield
    if have_changed():
        averages.reset()
    _BEFORE[ema] = put_back, _values(averages.weights)


def go_on_from_live_weights(ema: Any) -> None:
    """Undoes `finishing`, unless the weights have been changed since."""
    put_back, left = _BEFORE.pop(ema, (None, []))
    if (
        put_back
        and len(weights := averages_in(ema)[0].weights) == len(left)
        and _are_same(left, _values(weights))
    ):
        put_back()
