"""The policy of a user's `tf.train.CheckpointManager`, whose own methods then go through the checkpointer."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.checkpoints import ManagerFields, override_methods
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.protocols import Checkpointer, Experiment, Policy
from stationkeep.checkpoints.restorer import DirectoryRestorer
from stationkeep.checkpoints.saver import DirectorySaver, StoredRun
from stationkeep.checkpoints.store import CheckpointStore
from stationkeep.checkpoints.writer import BackgroundWriter
from stationkeep.session.parts import Parts
from stationkeep.storage import paths
from stationkeep.trainers.controller.late_variables import LateVariables


class ManagerPolicy(Policy):
    """Names, times and retains checkpoints as the manager would. Construct it in the strategy's scope.

    Args:
        trains: It is False in a job that only evaluates.
        describe: Completes the stored run with its experiment, and with whatever else the engine knows.
    """

    saves_start = False

    def __init__(
        self,
        manager: tf.train.CheckpointManager,
        parts: Parts,
        *,
        trains: bool,
        describe: Callable[[StoredRun], None],
    ) -> None:
        self.manager, self._state, self._log, self._team = manager, parts.state, parts.log, parts.team
        self._global_step = parts.engine.global_step
        self._fields = fields = ManagerFields(manager)
        path = self._team.from_chief(paths.normalize(manager.directory))
        manager.checkpoint.save_counter  # noqa: B018  Made on first use, which has to precede the restore.
        self.directory = CheckpointDirectory(path, fields.name)
        writer = BackgroundWriter(self.directory, fields.max_to_keep, fields.keep_every_n_hours)
        self._store = CheckpointStore(manager.checkpoint, writer)
        self._store.trains = trains
        run = StoredRun(
            self._store, parts.registry, self, Experiment(), self._global_step, self._team, self._log
        )
        self.saver = DirectorySaver(run)
        self.restorer = DirectoryRestorer(run, self.saver)
        describe(run)
        self.checkpointer = Checkpointer(self.saver, self.restorer, run.experiment, path)
        self.late_variables = LateVariables(
            self._store, parts.engine.strategy, self._global_step, self._log.warn
        )
        override_methods(manager, _Managed)
        self.claim()

    def claim(self) -> None:
        """Has the manager answer for this controller. Several may share one."""
        self.manager.stationkeep_policy = self

    def prepare(self, *, training: bool) -> bool:
        directory = self.directory
        if was_overtaken := training and self._team.from_chief(directory.was_overtaken):
            self._log.warn(
                f"Another run has written to {directory.path} since this one restored; resuming from that."
            )
        if (was_overtaken or self.restorer.needs_restore) and (prefix := self.restorer.resume()):
            self.restart_interval()
            self.note_restore(prefix)
        if training:
            self.checkpointer.experiment.confirm()
        return True

    def note_restore(self, prefix: str) -> None:
        store = self._store
        graph = store.graph()
        self.late_variables.note_restore(prefix, graph)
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
        """Returns whether a save is due by the manager's own `step_counter`."""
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
        step, saver = self._counted_step(), self.saver
        is_repeat = step == self._fields.last_saved_step and saver.is_saved()
        if step is not None and (is_repeat or (check_interval and not self.is_due())):
            return None
        with self._team.together(), saver.writing():
            name = self.next_name(number)
            result = saver.save(name)
            if result.non_finite:
                raise RuntimeError(f"{name} was not saved, because {result.refusal}.")
            saver.require_saved()
        return os.path.join(self.directory.path, saver.saved_as or name)

    def restore_or_initialize(self) -> str | None:
        with self._team.together():
            prefix = self.restorer.resume(in_run=self._state.is_training)
        if prefix is not None:
            self.restart_interval()
            self.note_restore(prefix)
        elif self._fields.init_fn is not None:
            self._fields.init_fn()
        if not self._state.is_training:
            self.checkpointer.experiment.end_call()
        return prefix


class _Managed(tf.train.CheckpointManager):
    stationkeep_policy: ManagerPolicy

    @property
    def checkpoints(self) -> list[str]:
        self.sync()
        directory = self.stationkeep_policy.directory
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
        self.stationkeep_policy.saver.report_writes(wait=True)
