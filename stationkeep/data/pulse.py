"""Lets another thread see a compiled loop advance, and whether it is waiting for its input."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import host_variable


class Pulse:
    """A count that goes up before each draw and after it, so it is odd while one is under way."""

    def __init__(self) -> None:
        self._variable = host_variable(tf.constant(0, tf.int64), "pulse")
        self._other_batches = 0

    def read(self) -> int:
        return int(self._variable.numpy()) + 2 * self._other_batches

    def note_batch(self) -> None:
        """Counts a batch that other code has drawn and used."""
        self._other_batches += 1

    def around(self, draw: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """Returns what was drawn, and the control inputs for what has to follow a draw that has worked."""
        with tf.control_dependencies([self._beat()]):
            drawn = draw()
        tensors = [x for x in tf.nest.flatten(drawn, expand_composites=True) if x is not None]
        with tf.control_dependencies(tensors):
            return drawn, [self._beat()]

    def _beat(self) -> Any:
        return self._variable.assign_add(1, read_value=False)

    def has_failed_draw(self) -> bool:
        """Returns whether the last error came from a draw, and makes the count even again."""
        if is_odd := bool(self.read() % 2):
            self._beat()
        return is_odd
