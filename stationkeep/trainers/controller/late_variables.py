"""Restores the Keras 3 layers and slots that a runner builds only in its first loop."""

from collections.abc import Callable

import tensorflow as tf

from stationkeep._compat.deferred import cancel_deferred_restore
from stationkeep.checkpoints.files.bundles import Bundle
from stationkeep.checkpoints.objects.graph import LiveGraph, read
from stationkeep.checkpoints.store import CheckpointStore


class LateVariables:
    """Restores the variables that Keras 3 creates after the checkpoint was read.

    TensorFlow restores a variable as it is created, but Keras 3 silently loses that value: a layer builds twice,
    and a mirrored slot starts from zero. So this takes one step to build the variables, undoes the step, and reads
    the checkpoint again.
    """

    def __init__(
        self,
        store: CheckpointStore,
        strategy: tf.distribute.Strategy,
        global_step: tf.Variable,
        warn: Callable[[str], None],
    ) -> None:
        self.store = store
        self._strategy = strategy
        self._global_step = global_step
        self._warn = warn
        self._prefix = ""
        self._untried: set[str] = set()
        self._restored: list[tf.Variable] = []

    def note_restore(self, prefix: str, graph: LiveGraph) -> None:
        self._prefix = prefix
        self._untried = set()
        self._restored = [value.variable for value in graph.values.values() if value.variable is not None]
        for base, phases in (("Layer", {"train", "eval"}), ("BaseOptimizer", {"train"})):
            for item in graph.objects:
                if cancel_deferred_restore(item, base):
                    self._untried |= phases

    def load(self, phase: str, loop: Callable[[int], object]) -> None:
        """Builds and restores the variables that `loop` needs. Variables restored earlier keep their current values."""
        if phase not in self._untried:
            return
        before = [(variable, read(variable)) for variable in (*self._restored, self._global_step)]
        loop(1)
        with self._strategy.scope():
            verified = self.store.verify(Bundle(self._prefix, self.store.directory.storage))
            self.store.restore(verified, self._warn)
            for variable, value in before:
                variable.assign(value)
        self.note_restore(self._prefix, self.store.graph())
        self._untried &= {"train"} - {phase}
