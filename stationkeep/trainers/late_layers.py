"""Restores Keras 3 layers that a runner builds only in its first loop."""

from collections.abc import Callable

import tensorflow as tf

from stationkeep._compat.deferred import cancel_deferred_restore
from stationkeep.checkpoints.graph import LiveGraph, read
from stationkeep.checkpoints.store import CheckpointStore


class LateLayers:
    """TensorFlow restores a variable as it is created, which makes a Keras 3 layer build twice and lose it.

    So one step is taken to build such layers, and undone, and the checkpoint is then read again.
    """

    def __init__(
        self,
        store: CheckpointStore,
        strategy: tf.distribute.Strategy,
        global_step: tf.Variable,
        warn: Callable[[str], None],
    ) -> None:
        self._store, self._strategy, self._global_step, self._warn = store, strategy, global_step, warn
        self._prefix = ""
        self._untried: set[str] = set()

    def note_restore(self, prefix: str, graph: LiveGraph) -> None:
        waiting = [item for item in graph.objects if cancel_deferred_restore(item)]
        self._prefix, self._untried = prefix, {"train", "eval"} if waiting else set()

    def load(self, phase: str, loop: Callable[[int], object]) -> None:
        """Builds and restores whatever `loop` needs. Variables that exist already keep their values."""
        if phase not in self._untried:
            return
        existing = [value.variable for value in self._store.graph().values.values()] + [self._global_step]
        before = [(variable, read(variable)) for variable in existing if variable is not None]
        loop(1)
        with self._strategy.scope():
            self._store.restore(self._store.verify(self._prefix), self._warn)
            for variable, value in before:
                variable.assign(value)
        self.note_restore(self._prefix, self._store.graph())
        self._untried &= {"train"} - {phase}
