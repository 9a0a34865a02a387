"""The policy of a user's `tf.train.CheckpointManager`, whose own methods then go through the checkpointer."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.checkpoints import ManagerFields, override_methods
from stationkeep.checkpoints.checkpointer import DirectoryCheckpointer
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.protocols import Events, Policy
from stationkeep.checkpoints.store import CheckpointStore
from stationkeep.distribute.team import team_of
from stationkeep.storage import paths
from stationkeep.storage.storage import Storage
from stationkeep.trainers.controller.late_variables import LateVariables


class ManagerPolicy(Policy):
    """Names, times and retains checkpoints as the manager would. Construct it in the strategy's scope.

    Args:
        trains: False in a job that only evaluates.
        in_run: Whether a session is training now.
    """

    def __init__(
        self,
        manager: tf.train.CheckpointManager,
        global_step: tf.Variable,
        storage: Storage,
        log: Events,
        *,
        trains: bool,
        saves_start: bool,
        in_run: Callable[[], bool],
    ) -> None:
        self.manager, self._global_step, self._log, self._in_run = manager, global_step, log, in_run
        self.saves_start = saves_start
        self._fields = fields = ManagerFields(manager)
        self._team = team_of(strategy := tf.distribute.get_strategy())
        path = self._team.from_chief(paths.normalize(manager.directory))
        manager.checkpoint.save_counter  # noqa: B018  Made on first use, which has to precede the restore.
        store = CheckpointStore(
            manager.checkpoint,
            CheckpointDirectory(path, fields.name, storage),
            max_to_keep=fields.max_to_keep,
            keep_every_n_hours=fields.keep_every_n_hours,
        )
        store.trains = trains
        self.checkpointer = DirectoryCheckpointer(store, self, global_step, self._team, log, path)
        self.late_variables = LateVariables(store, strategy, global_step, log.warn)
        override_methods(manager, _Managed)
        self.claim()

    def claim(self) -> None:
        """Controllers may share a manager. It answers for the one that was used last."""
        self.manager.stationkeep_policy = self

    def prepare(self, *, training: bool) -> bool:
        directory = self.checkpointer.directory
        if was_overtaken := training and self._team.from_chief(directory.was_overtaken):
            self._log.warn(
                f"Another run has written to {directory.path} since this one restored; resuming from that."
            )
        if (was_overtaken or self.checkpointer.needs_restore) and (prefix := self.checkpointer.resume()):
            self.restart_interval()
            self.note_restore(prefix)
        if training:
            self.checkpointer.experiment.confirm()
        return True

    def note_restore(self, prefix: str) -> None:
        store = self.checkpointer.store
        self.late_variables.note_restore(prefix, graph := store.graph())
        if store.trains and not any(value.variable is self._global_step for value in graph.values.values()):
            self._log.warn(
                f"{prefix} was restored, but the manager's checkpoint does not hold `global_step`, so training "
                f"counts on from step {int(self._global_step.numpy())} and reuses checkpoints' names. Assign the "
                "step now, and add `global_step=` to the `tf.train.Checkpoint` of a new run."
            )

    def _counted_step(self) -> int | None:
        counter = self._fields.step_counter
        return None if self.manager.checkpoint_interval is None or counter is None else int(counter.numpy())

    def is_due(self, step: int | None = None) -> bool:
        """It goes by the manager's own `step_counter`."""
        step, last = self._counted_step(), self._fields.last_saved_step
        if step is None or last is None:
            return step is not None
        # A step that was set back must not go unsaved until it has caught up.
        return not last <= step < last + self.manager.checkpoint_interval

    def restart_interval(self) -> None:
        self._fields.last_saved_step = self._counted_step()

    def next_name(self, step: Any) -> str:
        count = self.manager.checkpoint.save_counter.assign_add(1)
        return f"{self._fields.name}-{int(count if step is None else step)}"

    def save(self, number: Any, check_interval: bool) -> str | None:
        step, checkpointer = self._counted_step(), self.checkpointer
        is_repeat = step == self._fields.last_saved_step and checkpointer.is_saved()
        if step is not None and (is_repeat or (check_interval and not self.is_due())):
            return None
        with self._team.together(), checkpointer.writing():
            result = checkpointer.save(name := self.next_name(number))
            if result.non_finite:
                raise RuntimeError(f"{name} was not saved, because {result.refusal}.")
            checkpointer.require_saved()
        return os.path.join(checkpointer.directory.path, checkpointer.saved_as or name)

    def restore_or_initialize(self) -> str | None:
        with self._team.together():
            prefix = self.checkpointer.resume(in_run=self._in_run())
        if prefix is not None:
            self.restart_interval()
            self.note_restore(prefix)
        elif self._fields.init_fn is not None:
            self._fields.init_fn()
        if not self._in_run():
            self.checkpointer.experiment.end_call()
        return prefix


class _Managed(tf.train.CheckpointManager):
    stationkeep_policy: ManagerPolicy

    @property
    def checkpoints(self) -> list[str]:
        self.sync()
        directory = self.stationkeep_policy.checkpointer.directory
        return [directory.prefix(entry) for entry in directory.listed]

    @property
    def latest_checkpoint(self) -> str | None:
        return next(reversed(self.checkpoints), None)

    def save(
        self, checkpoint_number: Any = None, check_interval: bool = True, options: Any = None
    ) -> str | None:
        return self.stationkeep_policy.save(checkpoint_number, check_interval)

    def restore_or_initialize(self) -> str | None:
        return self.stationkeep_policy.restore_or_initialize()

    def sync(self) -> None:
        self.stationkeep_policy.checkpointer.report_writes(wait=True)
