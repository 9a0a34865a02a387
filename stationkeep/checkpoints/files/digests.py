"""Tells whether a tensor is what it was at the last save."""

import collections
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import HOST

# A restore gives a variable new memory once. A GPU's, or one that is looked up, is copied at every read.
_COPIES_IN_A_ROW = 2


def digest(tensor: tf.Tensor) -> Hashable:
    with tf.device(HOST):
        content = tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy().tobytes()
    return tensor.dtype, tuple(tensor.shape), content


class Digests:
    """A variable copies on write, so one that still has the memory of a tensor held here need not be read."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[tf.Tensor, Hashable]] = {}
        self._copies: collections.Counter[str] = collections.Counter()

    def of(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, Hashable]:
        held, self._held = self._held, {}
        known = {key: held[key][1] for key in tensors.keys() & held if _is_same(tensors[key], held[key][0])}
        for key in held:
            self._copies[key] = 0 if key in known else self._copies[key] + 1
        return {key: known.get(key) or digest(tensor) for key, tensor in tensors.items()}

    def hold(self, unchanged: Iterable[tuple[str, tf.Tensor, Hashable]]) -> None:
        """Of these, it keeps those whose memory is the variable's own, and so costs nothing."""
        self._held = {
            key: (tensor, known) for key, tensor, known in unchanged if self._copies[key] < _COPIES_IN_A_ROW
        }


def _is_same(first: tf.Tensor, second: tf.Tensor) -> bool:
    # Both are alive at once. A copy that was freed first could leave its address to the other.
    one, other = np.asarray(first), np.asarray(second)
    return (one.dtype, one.shape, one.ctypes.data) == (other.dtype, other.shape, other.ctypes.data)
