"""Saves the whole of a run: its checkpoint, and the registered state beside it."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import tensorflow as tf

from stationkeep.checkpoints import description
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.files.ledger import START
from stationkeep.checkpoints.optimizer_state import OptimizerState
from stationkeep.checkpoints.protocols import Events, Experiment, Policy, Saver, SaveResult
from stationkeep.checkpoints.registry import StateRegistry
from stationkeep.checkpoints.store import CheckpointStore
from stationkeep.distribute.team import Team


@dataclasses.dataclass
class StoredRun:
    """A run that is kept in a directory, as its saver and its restorer see it.

    Attributes:
        optimizer_state: Lets a changed optimizer be restored. Only a guarded run has it.
        rollbacks: The step that each rollback returned to.
    """

    store: CheckpointStore
    registry: StateRegistry
    policy: Policy
    experiment: Experiment
    global_step: tf.Variable
    team: Team
    log: Events
    optimizer_state: OptimizerState | None = None
    rollbacks: list[int] = dataclasses.field(default_factory=list)

    @property
    def step(self) -> int:
        return int(self.global_step.numpy())


class DirectorySaver(Saver):
    """Every worker takes part in a save, and only the chief writes.

    Attributes:
        saved_as: The name of the last checkpoint that this worker wrote.
        saved_at: The step of the checkpoint that holds the present state, or will once it is written.
        failure: The error of the last write, if that failed.
    """

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._writer = run.store.writer
        self._directory = run.store.directory
        self.saved_as: str | None = None
        self.saved_at: int | None = None
        self.failure: Exception | None = None
        self._snapshot_seconds = 0.0
        self._is_locked = False
        run.store.note_what_is_finite()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        if self._is_locked:
            yield
            return
        with self._directory.lock() if self._run.team.is_chief else contextlib.nullcontext():
            self._is_locked = True
            try:
                yield
            finally:
                self._is_locked = False
                self._writer.wait()

    def begin_training(self) -> None:
        run, directory = self._run, self._directory
        if run.team.is_chief and (described := run.experiment.recorded()):
            with contextlib.suppress(OSError):  # Each checkpoint holds them too, and its failure is reported.
                description.write(directory.path, described, directory.storage.without_retries())
        if not run.policy.saves_start:
            return
        # A second try goes on from memory, which may have diverged. The start that the first one saved stays.
        is_at_start = not directory.entries or (run.step == 0 and all(e.hidden for e in directory.entries))
        if run.team.from_chief(is_at_start) and (result := self.save(START)).non_finite:
            raise ValueError(f"Training cannot start, because {result.refusal}.")

    def is_due(self, step: int) -> bool:
        return self.saved_at != step and self._run.policy.is_due(step)

    def save(self, name: str | None = None) -> SaveResult:
        run, step = self._run, self._run.step
        name = name or run.policy.next_name(step)
        self._writer.make_way()
        self.report_writes()
        run.team.meet()
        began = time.perf_counter()
        snapshot, non_finite = run.store.snapshot()
        if names := run.team.union([str(value) for value in non_finite]):
            return SaveResult(non_finite=names)
        extras = self._gather_extras()
        run.log.flush()
        if run.team.is_chief:
            self._writer.write(name, step, snapshot, extras, run.store.last_graph.frozen_keys)
        self._snapshot_seconds = time.perf_counter() - began
        self.failure = None
        self.saved_at = None if name == START else step
        if name != START:
            run.policy.restart_interval()
        return SaveResult(name)

    def _gather_extras(self) -> Extras:
        """Returns the state that goes beside a checkpoint. The chief's includes every worker's position."""
        run = self._run
        extras = Extras({"rollbacks": len(run.rollbacks)})
        run.registry.save_to(extras)
        run.experiment.save_to(extras)
        if run.optimizer_state:
            run.optimizer_state.save_to(extras, run.store.last_graph)
        if not run.team.is_chief:
            extras.encode_positions()
        extras.positions = run.team.share_tensors(extras.positions)
        return extras

    def report_writes(self, *, wait: bool = False) -> None:
        log = self._run.log
        if wait:
            self._writer.wait()
        for written in self._writer.finished():
            self.seconds_to_save = self._snapshot_seconds + written.seconds
            if written.removed:
                log.warn(
                    f"The disk of {self._directory.path} is full, so the oldest checkpoints are deleted to make room "
                    "for new ones. Fewer are kept than `max_to_keep` asks for."
                )
            self.failure = written.error
            if written.error is not None:
                log.emit("save_failed", written.entry.step, reason=str(written.error))
                log.alert(
                    f"The checkpoint {written.prefix} could not be saved: {written.error}. The last checkpoint "
                    "is intact, and saving is tried again at the next interval."
                )
            elif written.entry.name != START:
                self.saved_as = written.entry.name
                log.emit("save", written.entry.step, path=written.prefix)

    def note_change(self) -> None:
        self.saved_at = None

    def is_saved(self) -> bool:
        self.report_writes(wait=True)
        return self._run.team.from_chief(self.saved_at == self._run.step and self.failure is None)

    def require_saved(self) -> None:
        if not self.is_saved():
            raise OSError(
                f"The checkpoint of step {self._run.step} could not be saved in {self._directory.path}: "
                f"{self.failure or 'the chief could not write it'}. The last checkpoint is intact."
            ) from self.failure

    def checkpoint_steps(self) -> list[int]:
        steps = {entry.step for entry in self._directory.entries if not entry.damaged}
        if self._writer.step_in_flight is not None:
            steps.add(self._writer.step_in_flight)
        return sorted(steps)

    def keep(self, step: int | None) -> None:
        self._writer.kept_step = step

    def watched_weights(self) -> list[tf.Variable]:
        return self._run.store.watched_weights()

    def non_finite_weights(self) -> list[str]:
        return self._run.store.non_finite_weights(self._run.team)
