"""Makes a user's `tf.train.CheckpointManager` save and restore through a `Keeper`."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.checkpoints import ManagerFields
from stationkeep.trainers.keeper import Keeper


class Adoption:
    """The manager's rules for naming and timing checkpoints. Its methods now answer from the keeper.

    Args:
        in_run: Whether an outer loop is training now.
        note_restore: Is told the prefix of each checkpoint that was restored.
    """

    def __init__(
        self,
        manager: tf.train.CheckpointManager,
        keeper: Keeper,
        in_run: Callable[[], bool],
        note_restore: Callable[[str], None],
    ) -> None:
        self.keeper, self.manager, self._in_run, self.note_restore = keeper, manager, in_run, note_restore
        self._fields = ManagerFields(manager)
        if not isinstance(manager, _Adopted):
            base = type(manager)
            # A subclass's own methods stay in front, and reach these through `super()`.
            bases = (_Adopted,) if base is tf.train.CheckpointManager else (base, _Adopted)
            manager.__class__ = type(base.__name__, bases, {})
        self.claim()

    def claim(self) -> None:
        """Controllers may share a manager. It answers for the one that was used last."""
        self.manager.stationkeep_adoption = self

    def _counted_step(self) -> int | None:
        counter = self._fields.step_counter
        return None if self.manager.checkpoint_interval is None or counter is None else int(counter.numpy())

    def interval_has_passed(self) -> bool:
        step, last = self._counted_step(), self._fields.last_saved_step
        if step is None or last is None:
            return step is not None
        # A step that was set back must not go unsaved until it has caught up.
        return not last <= step < last + self.manager.checkpoint_interval

    def restart_interval(self) -> None:
        self._fields.last_saved_step = self._counted_step()

    def start_save(self, number: Any) -> tuple[str, list[str]]:
        """Returns the checkpoint's name, and whatever is not finite and so prevents it."""
        count = self.manager.checkpoint.save_counter.assign_add(1)
        name = f"{self._fields.name}-{int(count if number is None else number)}"
        spoiled = self.keeper.save(name)
        if not spoiled:
            self.restart_interval()
        return name, spoiled

    def save(self, number: Any, check_interval: bool) -> str | None:
        step = self._counted_step()
        is_repeat = step == self._fields.last_saved_step and self.keeper.is_saved()
        if step is not None and (is_repeat or (check_interval and not self.interval_has_passed())):
            return None
        with self.keeper.together(), self.keeper.writing():
            name, spoiled = self.start_save(number)
            if spoiled:
                raise RuntimeError(
                    f"{name} was not saved, because these are not finite: {'; '.join(spoiled[:8])}."
                )
            self.keeper.require_saved()
        return os.path.join(self.keeper.directory.path, self.keeper.saved_as or name)

    def restore_or_initialize(self) -> str | None:
        with self.keeper.together():
            prefix = self.keeper.resume(in_run=self._in_run())
        if prefix is not None:
            self.restart_interval()
            self.note_restore(prefix)
        elif self._fields.init_fn is not None:
            self._fields.init_fn()
        return prefix

    def checkpoints(self) -> list[str]:
        self.keeper.collect(wait=True)
        directory = self.keeper.directory
        return [directory.prefix(entry) for entry in directory.listed]


class _Adopted(tf.train.CheckpointManager):
    stationkeep_adoption: Adoption

    @property
    def checkpoints(self) -> list[str]:
        return self.stationkeep_adoption.checkpoints()

    @property
    def latest_checkpoint(self) -> str | None:
        return next(reversed(self.checkpoints), None)

    def save(
        self, checkpoint_number: Any = None, check_interval: bool = True, options: Any = None
    ) -> str | None:
        return self.stationkeep_adoption.save(checkpoint_number, check_interval)

    def restore_or_initialize(self) -> str | None:
        return self.stationkeep_adoption.restore_or_initialize()

    def sync(self) -> None:
        self.stationkeep_adoption.keeper.collect(wait=True)
