"""Tells whether a tensor has changed since the last save."""

import collections
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import HOST

# A restore gives a variable new memory once. A variable on a GPU, or an embedding, is copied at every read.
_COPIES_IN_A_ROW = 2


def digest(tensor: tf.Tensor) -> Hashable:
    with tf.device(HOST):
        content = tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy().tobytes()
    return tensor.dtype, tuple(tensor.shape), content


class Digests:
    """Computes the digests of variables' values, and reuses those that cannot have changed.

    A variable copies on write, so it is unchanged while it shares its memory with a tensor that is held here.
    """

    def __init__(self) -> None:
        self._held: dict[str, tuple[tf.Tensor, Hashable]] = {}
        self._copies: collections.Counter[str] = collections.Counter()

    def of(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, Hashable]:
        held = self._held
        self._held = {}
        known = {key: held[key][1] for key in tensors.keys() & held if _is_same(tensors[key], held[key][0])}
        for key in held:
            self._copies[key] = 0 if key in known else self._copies[key] + 1
        return {key: known.get(key) or digest(tensor) for key, tensor in tensors.items()}

    def hold(self, unchanged: Iterable[tuple[str, tf.Tensor, Hashable]]) -> None:
        """Holds on to the tensors that share their variable's memory, since keeping them costs nothing."""
        self._held = {
            key: (tensor, known) for key, tensor, known in unchanged if self._copies[key] < _COPIES_IN_A_ROW
        }


def _is_same(first: tf.Tensor, second: tf.Tensor) -> bool:
    # Both arrays must be alive at once, since a copy that was freed first could leave its address to the other.
    one, other = np.asarray(first), np.asarray(second)
    return (one.dtype, one.shape, one.ctypes.data) == (other.dtype, other.shape, other.ctypes.data)
