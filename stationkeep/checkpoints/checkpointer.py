"""Saves, resumes and rolls back the whole of a run: its checkpoint, and the state that is saved beside it."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep.checkpoints import description
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.files.bundles import Bundle, Damaged
from stationkeep.checkpoints.files.choosing import choose, newest_first
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import START, Entry
from stationkeep.checkpoints.objects.graph import LiveGraph
from stationkeep.checkpoints.objects.matching import Match
from stationkeep.checkpoints.optimizer_state import OptimizerState
from stationkeep.checkpoints.protocols import Checkpointer, Events, Policy, SaveResult, StartOver
from stationkeep.checkpoints.store import CheckpointStore
from stationkeep.checkpoints.weights import assign_weights
from stationkeep.distribute.team import Team

_Loaded = tuple[Entry, Match, Extras]


class DirectoryCheckpointer(Checkpointer):
    """Only the chief chooses checkpoints and writes them."""

    def __init__(
        self,
        store: CheckpointStore,
        policy: Policy,
        global_step: tf.Variable,
        team: Team,
        log: Events,
        model_dir: str | None,
    ) -> None:
        self.store, self.model_dir, self.saveables, self.rollbacks = store, model_dir, {}, []
        self._policy, self._global_step, self._team, self._log = policy, global_step, team, log
        # The step of the checkpoint that holds the present state, or will once it is written.
        self._saved_at: int | None = None
        self._failure: Exception | None = None
        self._snapshot_seconds = 0.0
        # The name of the last checkpoint that this worker wrote.
        self.saved_as: str | None = None
        # A restore or a rollback has failed on the way, so what is in memory is no state of the run.
        self.needs_restore = False
        self._locked = False
        # Only a guarded run has it.
        self.optimizer_state: OptimizerState | None = None
        # Earlier checkpoints are of another optimizer or loss, so no rollback returns to them.
        self.earliest_step: Callable[[], int] = int
        store.note_what_is_finite()

    @property
    def directory(self) -> CheckpointDirectory:
        return self.store.directory

    @property
    def _step(self) -> int:
        return int(self._global_step.numpy())

    def checkpoint_steps(self) -> list[int]:
        steps = {entry.step for entry in self.directory.entries if not entry.damaged}
        return sorted(steps | {step for step in [self.store.step_in_flight] if step is not None})

    def prepare(self, *, training: bool) -> bool:
        return self._policy.prepare(training=training)

    def is_due(self, step: int) -> bool:
        return self._saved_at != step and self._policy.is_due(step)

    def note_change(self) -> None:
        self._saved_at = None

    def watched_weights(self) -> list[tf.Variable]:
        return self.store.watched_weights()

    def saved_weights(self, step: int) -> tuple[int, list[tuple[tf.Variable, tf.Tensor]]]:
        self.report_writes(wait=True)
        earlier = lambda directory: self._up_to(step, directory)[::-1]  # noqa: E731
        if (loaded := self._choose(earlier, with_input=False)) is None:
            return step, []
        entry, match, _ = loaded
        trained = {id(weight) for weight in self.watched_weights() if weight.trainable}
        pairs = [
            (v.variable, match.partner(v)) for v in match.live.values.values() if id(v.variable) in trained
        ]
        keys = {saved.keys[0]: variable for variable, saved in pairs if saved}
        return entry.step, list(
            zip(keys.values(), match.bundle.read(list(keys)) if keys else (), strict=True)
        )

    def _up_to(self, step: int, directory: CheckpointDirectory) -> list[Entry]:
        return [entry for entry in directory.entries if self.earliest_step() <= entry.step <= step]

    def keep(self, step: int | None) -> None:
        self.store.kept_step = step

    def non_finite_weights(self) -> list[str]:
        return self.store.non_finite_weights(self._team)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        if self._locked:
            yield
            return
        with self.directory.lock() if self._team.is_chief else contextlib.nullcontext():
            self._locked = True
            try:
                yield
            finally:
                self._locked = False
                self.store.wait()

    def resume(self, *, with_input: bool = True, in_run: bool = False) -> str | None:
        """Restores the newest checkpoint that verifies, and returns its prefix; None if there is none.

        Args:
            in_run: An action asked for it, so it is a rollback unless the step stays the same.
        """
        self.report_writes(wait=True)
        self.directory.refresh()
        began, loaded = time.perf_counter(), self._choose(newest_first, with_input, is_resume=not in_run)
        if not loaded and self.needs_restore:
            loaded = self._choose(lambda directory: directory.entries, with_input)
        self.rollbacks = list(self.directory.ledger.rollbacks)
        carried = self._carried() if in_run else self.directory.ledger.carried
        # A kill may have come after a rollback and before the next save.
        is_behind = len(self.rollbacks) > (loaded[2].values.get("rollbacks", 0) if loaded else 0)
        if loaded:
            self._restore(*loaded)
            self.seconds_to_save = self.seconds_to_save or time.perf_counter() - began
        if in_run or is_behind:
            self._set_carried(carried)
        if not loaded:
            return None
        if not in_run:
            self._log.emit("restore", self._step, path=loaded[1].bundle.prefix)
        return loaded[1].bundle.prefix

    def take_over(self, earlier: "DirectoryCheckpointer", extras: Extras) -> None:
        """Goes on from memory, with the session's and the actions' state in `extras`, and saves at once."""
        self.directory.refresh()
        self.rollbacks = earlier.rollbacks
        for part in (self.run_state, self.saveables["actions"]):
            part.restore_from(extras)
        if self._step:
            self.save()

    def restore(self, prefix: str) -> None:
        """Restores one checkpoint, from anywhere. Raises `Damaged` with nothing changed."""
        self.report_writes(wait=True)
        self.directory.refresh()
        self.rollbacks = list(self.directory.ledger.rollbacks)
        known = [entry for entry in self.directory.entries if self.directory.prefix(entry) == prefix]
        if known:
            self._restore(*self._load(known[0], with_input=True))
        else:
            self._restore(None, self.store.verify(Bundle(prefix, self.directory.storage)), Extras())

    def roll_back(self, reason: str, min_steps_back: int, adjust: Callable[[], None]) -> None:
        step, self.needs_restore = self._step, True
        self.report_writes(wait=True)
        self.directory.finish_commit()

        def candidates(directory: CheckpointDirectory) -> list[Entry]:
            earlier = sorted(self._up_to(step, directory), key=lambda entry: entry.step)
            far_enough = [e for e in earlier if e.step <= step - max(1, min_steps_back)]
            return far_enough[::-1] + earlier[len(far_enough) :]

        loaded = self._choose(candidates, with_input=True)
        if loaded is None:
            self.needs_restore = False
            cause = f" The last save failed: {self._failure}" if self._failure else ""
            raise RuntimeError(
                f"A rollback was requested at step {step} ({reason}), but {self.directory.path} has no "
                f"checkpoint to return to yet.{cause}"
            )
        carried = self._carried()
        self._restore(*loaded)
        if self._step > loaded[0].step and loaded[0].has_extras:  # The checkpoint does not hold the step.
            self._global_step.assign(loaded[0].step)
        self._set_carried(carried)
        adjust()
        self._policy.restart_interval()
        self.needs_restore = True
        self.abandon_later(reason)
        self.needs_restore = False

    def abandon_later(self, reason: str) -> None:
        self.report_writes(wait=True)
        step, carried = self._step, self._carried()
        if self._team.is_chief:
            self.store.abandon_after(step, carried)
        self.rollbacks.append(step)
        self._log.emit("rollback", to_step=step, reason=reason)

    def record_settings(self) -> None:
        if self._team.is_chief and (described := self.experiment.recorded()):
            with contextlib.suppress(OSError):  # Each checkpoint holds them too, and its failure is reported.
                description.write(self.directory.path, described, self.directory.storage.without_retries())

    def save_start(self) -> None:
        if not self._policy.saves_start:
            return
        entries = self.directory.entries
        # A second try goes on from memory, which may have diverged. The start that the first one saved stays.
        is_needed = self._team.from_chief(not entries or (self._step == 0 and all(e.hidden for e in entries)))
        if is_needed and (result := self.save(START)).non_finite:
            raise ValueError(f"Training cannot start, because {result.refusal}.")

    def save(self, name: str | None = None) -> SaveResult:
        step = self._step
        name = name or self._policy.next_name(step)
        self.report_writes(wait=True)
        self._team.meet()
        began, (snapshot, non_finite) = time.perf_counter(), self.store.snapshot()
        if names := self._team.union([str(value) for value in non_finite]):
            return SaveResult(non_finite=names)
        extras = Extras({"rollbacks": len(self.rollbacks)})
        for part in (self.run_state, *self.saveables.values()):
            part.save_to(extras)
        self.experiment.save_to(extras)
        if self.optimizer_state:
            self.optimizer_state.save_to(extras, self.store.last_graph)
        if not self._team.is_chief:
            extras.encode_positions()
        extras.positions = self._team.share_tensors(extras.positions)
        self._log.flush()
        if self._team.is_chief:
            self.store.write(name, step, snapshot, extras)
        self._snapshot_seconds = time.perf_counter() - began
        self._saved_at, self._failure = None if name == START else step, None
        if name != START:
            self._policy.restart_interval()
        return SaveResult(name)

    def report_writes(self, *, wait: bool = False) -> None:
        if wait:
            self.store.wait()
        for written in self.store.finished():
            step, self.seconds_to_save = written.entry.step, self._snapshot_seconds + written.seconds
            if written.removed:
                self._log.warn(
                    f"The disk of {self.directory.path} is full, so the oldest checkpoints are deleted to make room "
                    "for new ones. Fewer are kept than `max_to_keep` asks for."
                )
            if written.error is not None:
                self._failure = written.error
                self._log.emit("save_failed", step, reason=str(written.error))
                self._log.alert(
                    f"The checkpoint {written.prefix} could not be saved: {written.error}. The last checkpoint "
                    "is intact, and saving is tried again at the next interval."
                )
            elif written.entry.name != START:
                self.saved_as = written.entry.name
                self._log.emit("save", step, path=written.prefix)

    def is_saved(self) -> bool:
        self.report_writes(wait=True)
        return self._team.from_chief(self._saved_at == self._step and self._failure is None)

    def require_saved(self) -> None:
        if not self.is_saved():
            raise OSError(
                f"The checkpoint of step {self._step} could not be saved in {self.directory.path}: "
                f"{self._failure or 'the chief could not write it'}. The last checkpoint is intact."
            ) from self._failure

    def _choose(
        self,
        candidates: Callable[[CheckpointDirectory], list[Entry]],
        with_input: bool,
        *,
        is_resume: bool = False,
    ) -> _Loaded | None:
        self._team.meet()
        # Every worker takes part in the walk, which may read statistics across all of them.
        loaded, graph = None, self.store.graph()
        load = functools.partial(self._load, with_input=with_input, graph=graph, is_resume=is_resume)
        if self._team.is_chief:
            try:
                loaded = choose(self.directory, candidates, load, self._passed_over)
                if is_resume and not loaded:
                    self._check_what_is_left()
            except StartOver:
                with self.writing():
                    self.experiment.start_over(self.directory)
        name = self._team.from_chief(loaded and loaded[0].name)
        if not self._team.is_chief:
            self.directory.refresh()
        if name and not self._team.is_chief:
            entries = {entry.name: entry for entry in self.directory.entries}
            if name not in entries:
                raise FileNotFoundError(
                    f"Worker {self._team.index} cannot see the chief's {name} in {self.directory.path}. Every "
                    "worker must be able to read that directory."
                )
            loaded = load(entries[name])
        return loaded

    def _check_what_is_left(self) -> None:
        """A run that has only its start has nothing to resume, but its best export would outrank a new run's."""
        for entry in self.directory.entries[-1:] if self.store.trains else ():
            with contextlib.suppress(Damaged):
                if self.experiment.is_left_over(self.directory, functools.partial(self._extras_of, entry)):
                    raise StartOver

    def _extras_of(self, entry: Entry, bundle: Bundle | None = None, with_input: bool = False) -> Extras:
        bundle = bundle or Bundle(self.directory.prefix(entry), self.directory.storage)
        return Extras.read(self.directory, entry, bundle.fingerprint, with_input=with_input) or Extras()

    def _load(
        self, entry: Entry, with_input: bool, graph: LiveGraph | None = None, is_resume: bool = False
    ) -> _Loaded:
        bundle = Bundle(self.directory.prefix(entry), self.directory.storage)
        extras = self._extras_of(entry, bundle, with_input)
        if is_resume:
            self.experiment.admit(entry.step, bundle, extras, trains=self.store.trains)
        try:
            return entry, self.store.verify(bundle, graph, weights_only=self._adapts(extras)), extras
        except ValueError as error:
            if is_resume and (refusal := self.experiment.mismatch(error)) is not error:
                raise refusal from None
            raise

    def _adapts(self, extras: Extras) -> bool:
        return bool(self.optimizer_state and self.optimizer_state.has_changed(extras))

    def _passed_over(self, prefix: str, fault: str) -> None:
        self._log.emit("damaged", path=prefix, reason=fault)
        self._log.alert(f"Passing over the damaged checkpoint {prefix}: {fault}.")

    def _restore(self, entry: Entry | None, match: Match, extras: Extras) -> None:
        self.needs_restore = True
        with self.experiment.restoring(extras):
            if self.optimizer_state and self._adapts(extras):
                assign_weights(match, self.store.checkpoint, self._log.warn, {})
                self.optimizer_state.restore(match, extras, self._log.warn)
            else:
                self.store.restore(match, self._log.warn)
            for part in (self.run_state, *self.saveables.values()):
                part.restore_from(extras)
        self._saved_at, self._failure = None if entry is None or entry.hidden else self._step, None
        self.needs_restore = False

    def _carried(self) -> dict[str, Any]:
        return {name: part.carried() for name, part in self.saveables.items()}

    def _set_carried(self, carried: dict[str, Any]) -> None:
        for name, part in self.saveables.items():
            if carried.get(name) is not None:
                part.set_carried(carried[name])
