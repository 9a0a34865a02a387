"""What an inner loop has added up so far. It lives in a variable, so that a checkpoint can fall mid-loop."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

_IN_A_ROW, _SKIPPED, _ROWS, _SUMS = range(4)


@functools.lru_cache(maxsize=256)
def packed_integers(*numbers: int) -> tf.Tensor:
    """Returns a compiled loop's arguments as one tensor. Making it anew at each call would be slower."""
    return tf.constant(numbers, tf.int64)


class LoopSums:
    """Counts the skipped steps, and adds up the scalars of the others, weighted by rows.

    Args:
        names: The scalars that each step reports.
    """

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._size = _SUMS + len(names)
        self.variable = tf.Variable(tf.zeros([self._size], tf.float64), trainable=False, name="loop_sums")

    def _vector(self, *head: float, rest: float) -> tf.Tensor:
        return tf.constant([*head, *[rest] * (self._size - len(head))], tf.float64)

    def start_loop(self) -> None:
        self.variable.assign(self.variable * self._vector(1, rest=0))

    def is_at_start(self) -> tf.Tensor:
        counts = tf.convert_to_tensor(self.variable)
        return tf.equal(counts[_SKIPPED] + counts[_ROWS], 0)

    def add_applied(self, rows: tf.Tensor, scalars: tf.Tensor) -> None:
        added = tf.concat([self._vector(0, 0, rest=1)[:_SUMS], tf.cast(scalars, tf.float64)], 0)
        self.variable.assign(
            self.variable.read_value() * self._vector(0, rest=1) + added * tf.cast(rows, tf.float64)
        )

    def add_skipped(self) -> None:
        self.variable.assign_add(self._vector(1, 1, rest=0))

    def zeros(self) -> tf.Tensor:
        return self._vector(rest=0)

    def has_applied(self, counts: tf.Tensor) -> tf.Tensor:
        """Returns whether the single step that has these sums was applied."""
        return counts[_SKIPPED] == 0

    def merge(self, counts: tf.Tensor) -> None:
        """Adds the sums of a single step that was taken elsewhere."""
        self.variable.assign(self.variable * self._vector(counts[_SKIPPED].numpy(), rest=1) + counts)

    def skipped_in_a_row(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.variable)[_IN_A_ROW]

    def unpack(self, values: list[float]) -> tuple[dict[str, float], int, int]:
        """Returns, from the variable's value, the means, the skipped steps, and the skipped steps in a row."""
        rows, sums = values[_ROWS], values[_SUMS:]
        means = {name: total / rows for name, total in zip(self._names, sums, strict=True)} if rows else {}
        return means, int(values[_SKIPPED]), int(values[_IN_A_ROW])


class PackedResults:
    """Packs a compiled function's named results into one tensor, so that the host reads the device once."""

    def __init__(self) -> None:
        self._shapes: dict[Any, list[int]] = {}

    def pack(self, results: Mapping[Any, tf.Tensor]) -> tf.Tensor:
        if unknown := [name for name, result in results.items() if not result.shape.is_fully_defined()]:
            raise ValueError(f"The result of the metric {unknown[0]!r} must have a fixed shape.")
        self._shapes = {name: result.shape.as_list() for name, result in results.items()}
        flat = [tf.reshape(tf.cast(result, tf.float64), [-1]) for result in results.values()]
        return tf.concat(flat, 0) if flat else tf.zeros([1], tf.float64)

    def unpack(self, values: list[float]) -> dict[Any, Any]:
        """Returns the results by name, as Python numbers or lists of them."""
        start, results = 0, {}
        for name, shape in self._shapes.items():
            end = start + math.prod(shape)
            part = values[start:end]
            results[name] = np.reshape(part, shape).tolist() if len(shape) > 1 else part if shape else part[0]
            start = end
        return results
