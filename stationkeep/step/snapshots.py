"""Snapshots of a run's variables, which take no memory on an accelerator while steps run."""

import weakref
from collections.abc import Iterable

import tensorflow as tf

from stationkeep._compat.variables import HOST
from stationkeep.optimization.variables import Undo


class Snapshot:
    """Puts the variables back when it is called. It shares their memory until they change."""

    def __init__(self, undo: Undo) -> None:
        self._undo, self.values = undo, undo.read_on_host()

    def __call__(self) -> None:
        self._undo.restore(self.values)


class Snapshots:
    """Takes snapshots. Most are dropped before the next step, and so are never copied."""

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        self._undo = Undo(variables)
        self._on_devices: weakref.WeakSet[Snapshot] = weakref.WeakSet()

    def take(self) -> Snapshot:
        self._on_devices.add(snapshot := Snapshot(self._undo))
        return snapshot

    def move_to_host(self) -> None:
        """Moves those that are still held. Otherwise the next step would need room for a second copy of the state."""
        while self._on_devices:
            snapshot = self._on_devices.pop()
            with tf.device(HOST):
                snapshot.values = [x if x.device.endswith(HOST) else tf.identity(x) for x in snapshot.values]
