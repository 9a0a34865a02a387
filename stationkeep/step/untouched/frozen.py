"""The averages of weights that no step changes. An average that equals its frozen weight needs no update."""

import tensorflow as tf

from stationkeep._compat.variables import copies
from stationkeep.optimization.variables import compiled


class FrozenAverages:
    """Tracks which averages equal their frozen weights, given (weight, average) `pairs`."""

    def __init__(self, pairs: list[tuple[tf.Variable, tf.Variable]]) -> None:
        self._pairs = pairs
        self.variables = [part for pair in pairs for variable in pair for part in copies(variable)]
        self._compare = compiled(lambda: [_is_settled(*pair) for pair in pairs]) if pairs else list
        self._settled: set[int] | None = None

    def note_use(self) -> None:
        """Forgets the last comparison, because code on the host may be changing a weight or an average."""
        self._settled = None

    def settled(self) -> set[int]:
        """Returns the ids of the averages that equal their weights, and makes them share the weights' memory."""
        if self._settled is None:
            equal = [pair for pair, is_so in zip(self._pairs, self._compare(), strict=True) if is_so]
            for weight, average in equal:
                for own, part in zip(copies(weight), copies(average), strict=True):
                    if own.dtype == part.dtype:
                        part.assign(own.value(), read_value=False)
            self._settled = {id(average) for _, average in equal}
        return self._settled


def _is_settled(weight: tf.Variable, average: tf.Variable) -> tf.Tensor:
    parts = zip(copies(weight), copies(average), strict=True)
    return tf.reduce_all([tf.reduce_all(tf.cast(own, part.dtype) == part) for own, part in parts])
