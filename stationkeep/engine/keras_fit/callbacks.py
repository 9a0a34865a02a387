"""The callbacks of a `fit`, and their state across resumes and rollbacks."""

import collections
import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import keras_fit as compat
from stationkeep._compat.layers import keras_of
from stationkeep._compat.variables import is_variable
from stationkeep.actions import state
from stationkeep.actions.callback_memory import CallbackMemory
from stationkeep.checkpoints.extras import Extras, Saveable
from stationkeep.data import randomness
from stationkeep.optimization.variables import Undo
from stationkeep.reporting import values
from stationkeep.reporting.events import with_floats
from stationkeep.storage.storage import Storage


class Callbacks(Saveable):
    """After a restore, the hooks that open files and start timers are called again, to no other effect.

    Args:
        hooks: Keras's `CallbackList`.
        variables: The run's, which such a second call must not change.
        storage: None on a worker that leaves files alone.
    """

    def __init__(
        self, hooks: Any, history: Any, variables: list[tf.Variable], storage: Storage | None
    ) -> None:
        self.hooks, self.history, self._storage = hooks, history, storage
        self.by_batch = {
            phase: any(compat.needs_batch_hooks(callback, phase) for callback in hooks.callbacks)
            for phase in ("train", "test")
        }
        counts: collections.Counter[str] = collections.Counter()
        self._named = {}
        for callback in hooks.callbacks:
            if not (keras_of(callback, "History") or keras_of(callback, "ProgbarLogger")):
                counts[kind := type(callback).__name__] += 1
                self._named[f"{kind}/{counts[kind]}"] = callback
        self._memories = {name: CallbackMemory(callback) for name, callback in self._named.items()}
        self._states = {name: _fresh_state(callback) for name, callback in self._named.items()}
        own = [variable for each in self._states.values() for variable in each["variables"].values()]
        self._undo = Undo([*variables, *own])
        # What `_restored` has yet to apply. None in a run that has not been restored.
        self._saved: dict[str, Any] | None = None
        self._has_begun = False

    def begin(self, *, has_epochs_left: bool) -> None:
        self._has_begun = True
        if self._saved is None:
            self.hooks.on_train_begin()
            self._recall()
            return
        with contextlib.ExitStack() as stack, self.repeating():
            for name, logger in self._csv_loggers().items():
                stack.callback(setattr, logger, "append", logger.append)
                logger.append = True  # It would erase the earlier epochs.
                if has_epochs_left:  # Later rows may otherwise be another run's.
                    self._drop_later_rows(name, logger)
            self.hooks.on_train_begin()

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Frames a hook whose effects the restored checkpoint holds already."""
        before = self._undo.read()
        with randomness.undisturbed():
            yield
        self._undo.restore(before)
        self._recall()

    def _recall(self) -> None:
        for name, memory in self._memories.items():
            memory.recall(self._states[name])
        if self._saved is not None and self.history is not None:
            self.history.epoch = list(self._saved["epochs"])
            self.history.history = {
                name: list(map(_as_logged, column)) for name, column in self._saved["history"].items()
            }

    def last_logs(self) -> dict[str, Any] | None:
        columns = self.history.history if self.history else {}
        return {name: column[-1] for name, column in columns.items()} or None

    def _csv_loggers(self) -> dict[str, Any]:
        return {name: callback for name, callback in self._named.items() if keras_of(callback, "CSVLogger")}

    def _rows_of(self, logger: Any) -> bytes:
        return (self._storage and self._storage.read_if_present(logger.filename)) or b""

    def _drop_later_rows(self, name: str, logger: Any) -> None:
        """Only from a file that starts as it did at the save."""
        assert self._saved is not None
        size, digest = self._saved["files"].get(name, (0, None))
        rows = self._rows_of(logger)
        if self._storage and len(rows) > size and _digest(rows[:size]) == digest:
            self._storage.write(logger.filename, rows[:size])

    def save_to(self, extras: Extras) -> None:
        for name, memory in self._memories.items():
            memory.record(self._states[name])
        files = {name: self._rows_of(logger) for name, logger in self._csv_loggers().items()}
        columns = self.history.history if self.history else {}
        extras.values["callbacks"] = {
            "states": state.encode(self._states, "callbacks", extras.tensors),
            "epochs": list(getattr(self.history, "epoch", ())),
            "history": {name: values.plain(column) for name, column in columns.items()},
            "files": {name: [len(rows), _digest(rows)] for name, rows in files.items()},
        }

    def restore_from(self, extras: Extras) -> None:
        self._saved = extras.values.get("callbacks")
        if self._saved is None:
            return
        fresh = {name: _fresh_state(callback) for name, callback in self._named.items()}
        self._states = fresh | state.decode(self._saved["states"], fresh, extras.tensors)
        if self._has_begun:  # A rollback.
            for name, logger in self._csv_loggers().items():
                logger.on_train_end()
                self._drop_later_rows(name, logger)
                appends, logger.append = logger.append, True
                logger.on_train_begin()
                logger.append = appends
            self._recall()


def _fresh_state(callback: Any) -> dict[str, Any]:
    variables = {name: value for name, value in vars(callback).items() if is_variable(value)}
    return {"attributes": {}, "weights": {}, "variables": variables}


def _as_logged(saved: Any) -> Any:
    value = with_floats(saved)
    return np.asarray(value) if isinstance(value, list) else value


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
