"""The callbacks of a `fit`, and their state across resumes and rollbacks."""

import collections
import contextlib
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from stationkeep._compat import keras_fit as compat
from stationkeep._compat.layers import keras_of
from stationkeep.actions import state
from stationkeep.actions.callback_memory import CallbackMemory
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.registry import Saveable
from stationkeep.data import randomness
from stationkeep.reporting import values
from stationkeep.reporting.events import with_floats
from stationkeep.step.variables import RunVariables
from stationkeep.storage import paths
from stationkeep.storage.storage import Storage
from stationkeep.trainers.keras_fit.epochs.compiles import Compiles


class Callbacks(Saveable):
    """Saves the callbacks' state. After a restore, it repeats the hooks that open files and start timers.

    Args:
        hooks: Keras's `CallbackList`.
        storage: It is None on a worker that leaves files alone.

    Attributes:
        has_begun_epoch, has_begun_batch: Whether that hook has been called for the epoch or batch under way.
    """

    def __init__(self, hooks: Any, model: Any, storage: Storage | None) -> None:
        self.hooks, self.history, self._storage = hooks, model.history, storage
        self.by_batch = {
            phase: any(compat.needs_batch_hooks(callback, phase) for callback in hooks.callbacks)
            for phase in ("train", "test")
        }
        counts: collections.Counter[str] = collections.Counter()
        self._named = {}
        for callback in hooks.callbacks:
            if not (keras_of(callback, "History") or keras_of(callback, "ProgbarLogger")):
                kind = type(callback).__name__
                counts[kind] += 1
                self._named[f"{kind}/{counts[kind]}"] = callback
        self._memories = {name: CallbackMemory(callback) for name, callback in self._named.items()}
        self._states: dict[str, dict[str, Any]] = {name: {} for name in self._named}
        self.compiles = Compiles(model, self._named, self._memories)
        # What `_recall` applies. None in a run that has not been restored.
        self._saved: dict[str, Any] | None = None
        self.has_begun = self.has_begun_epoch = self.has_begun_batch = False

    def use(self, variables: RunVariables) -> None:
        """Takes the run's variables, which a hook's second call must not change."""
        self._variables = variables
        for memory in self._memories.values():
            memory.run_variables = variables.all

    def begin(self, *, has_epochs_left: bool) -> None:
        self.has_begun = True
        with contextlib.ExitStack() as stack:
            if self._saved is not None:
                stack.enter_context(self.repeating())
                for name, logger in self._csv_loggers().items():
                    stack.callback(setattr, logger, "append", logger.append)
                    logger.append = True  # It would erase the earlier epochs.
                    if has_epochs_left:  # Later rows may otherwise be another run's.
                        self._drop_later_rows(name, logger)
            for memory in self._memories.values():
                stack.enter_context(memory.beginning())
            self.hooks.on_train_begin()

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Undoes what a hook does inside, since the restored checkpoint holds its effects already."""
        put_back = self._variables.snapshot()
        with randomness.undisturbed(), self.compiles.ignored():
            yield
        put_back()
        self._recall()

    def _recall(self) -> None:
        for name, memory in self._memories.items():
            memory.recall(self._states[name])
        if self._saved is not None and self.history is not None:
            self.history.epoch = list(self._saved["epochs"])
            self.history.history = {
                name: list(map(_as_logged, column)) for name, column in self._saved["history"].items()
            }

    def tell_of_skips(self, batch: int, *, are_all_of_the_epoch: bool) -> None:
        """Tells `TerminateOnNaN` of skipped steps, which did no harm, if it is to raise or no other step is left."""
        for callback in self._named.values():
            if keras_of(callback, "TerminateOnNaN") and (
                are_all_of_the_epoch or getattr(callback, "raise_error", False)
            ):
                callback.on_batch_end(batch, {"loss": math.nan})

    def _csv_loggers(self) -> dict[str, Any]:
        return {name: callback for name, callback in self._named.items() if keras_of(callback, "CSVLogger")}

    def _rows_of(self, logger: Any) -> bytes:
        return (self._storage and self._storage.read_if_present(paths.normalize(logger.filename))) or b""

    def _drop_later_rows(self, name: str, logger: Any) -> None:
        """Cuts a `CSVLogger`'s file back to the checkpoint, if it starts as it did at the save."""
        assert self._saved is not None
        size, digest = self._saved["files"].get(name, (0, None))
        rows = self._rows_of(logger)
        if self._storage and len(rows) > size and _digest(rows[:size]) == digest:
            self._storage.write(paths.normalize(logger.filename), rows[:size])

    def save_to(self, extras: Extras) -> None:
        for name, memory in self._memories.items():
            memory.record(self._states[name])
        files = {name: self._rows_of(logger) for name, logger in self._csv_loggers().items()}
        columns = self.history.history if self.history else {}
        extras.values["callbacks"] = {
            "states": state.encode(self._states, "callbacks", extras.tensors),
            "compiles": self.compiles.made[:],
            "epochs": list(getattr(self.history, "epoch", ())),
            "history": {name: values.plain(column) for name, column in columns.items()},
            "files": {name: [len(rows), _digest(rows)] for name, rows in files.items()},
        }

    def restore_from(self, extras: Extras) -> None:
        self._saved = extras.values.get("callbacks")
        if self._saved is None:
            return
        fresh: dict[str, dict[str, Any]] = {name: {} for name in self._named}
        self._states = fresh | state.decode(self._saved["states"], None, extras.tensors)
        if self.has_begun:  # A rollback.
            for name, logger in self._csv_loggers().items():
                logger.on_train_end()
                self._drop_later_rows(name, logger)
                appends, logger.append = logger.append, True
                logger.on_train_begin()
                logger.append = appends
            self._recall()


def compiles_in(saved: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns from a checkpoint's state the calls that `Compiles.repeat` takes."""
    return saved.get("callbacks", {}).get("compiles", [])


def _as_logged(saved: Any) -> Any:
    value = with_floats(saved)
    return np.asarray(value) if isinstance(value, list) else value


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
