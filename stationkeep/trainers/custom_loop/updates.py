"""Refuses the updates that would not go through the guard."""

import contextlib
from typing import Any

import tensorflow as tf

from stationkeep._compat.diversion import checking_updates
from stationkeep._compat.variables import copies
from stationkeep.optimization.adapters import Adapter
from stationkeep.trainers.custom_loop.functions.function import Form, UserFunction

RIGHT_FORM = """
  with sk.CustomLoop(model, optimizer, model_dir=...) as loop:
      train_step = loop.guard(train_step)
      for epoch in loop.epochs(n):
          for batch in loop.batches(dataset):
              train_step(batch)"""
_OUTSIDE = (
    f"An optimizer was applied outside a guarded step, where nothing protects its update. Write:{RIGHT_FORM}"
)


class UpdateCheck:
    """Watches the optimizers until `cleanup` is closed.

    Attributes:
        is_users_turn: Whether the code that runs is the loop's own, and neither the session's nor a guarded function.
        running: The guarded function that runs, if one does.
    """

    def __init__(self, adapters: dict[str, Adapter], cleanup: contextlib.ExitStack) -> None:
        self._adapters = adapters
        self.is_users_turn = True
        self.running: UserFunction | None = None
        for adapter in adapters.values():
            cleanup.enter_context(checking_updates(adapter.optimizer, self._check))
        self.start_counting()

    def _check(self) -> None:
        if self.is_users_turn:
            raise RuntimeError(_OUTSIDE)
        if self.running and not self.running.options and not tf.executing_eagerly():
            raise RuntimeError(
                f"`{self.running.name}` runs eagerly, and leaves its update to a `tf.function`, where its guard "
                f"cannot follow. Guard that `tf.function` instead, and call the result from `{self.running.name}`."
            )

    def _counts(self) -> dict[str, Any]:
        built = {name: adapter for name, adapter in self._adapters.items() if adapter.is_built}
        return {name: int(copies(adapter.iterations)[0].numpy()) for name, adapter in built.items()}

    def start_counting(self) -> None:
        self._most = dict.fromkeys(self._adapters, 0) | self._counts()

    def count(self, form: Form) -> None:
        for call in form.calls:
            self._most[call.name] += 1

    def require_no_others(self) -> None:
        """Raises if an optimizer has counted more updates, as it does in a `tf.function` that was traced earlier."""
        if any(count > self._most[name] for name, count in self._counts().items()):
            raise RuntimeError(_OUTSIDE)
