"""Saves, resumes and rolls back the whole of a run: its checkpoint, and the parts that are saved beside it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep.actions.run import Rollback
from stationkeep.checkpoints.choosing import choose, newest_first
from stationkeep.checkpoints.directory import CheckpointDirectory
from stationkeep.checkpoints.extras import Extras, Part
from stationkeep.checkpoints.ledger import START, Entry
from stationkeep.checkpoints.matching import Match
from stationkeep.checkpoints.store import CheckpointStore
from stationkeep.distribute.team import Team
from stationkeep.trainers.journal import Journal

_Loaded = tuple[Entry, Match, Extras]


@dataclasses.dataclass
class Marks:
    """How far the boundary at a checkpoint's step had got."""

    # The step at which the loop began that a signal cut short. Its actions have yet to run.
    loop_start: int | None = None
    evaluation_owed: bool = False
    evaluated_at: int | None = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    # An action stopped the run on its way to this step.
    stopped_short_of: int | None = None
    stop_reason: str | None = None


class Keeper:
    """Every worker calls the same methods. Only the chief chooses checkpoints and writes them."""

    def __init__(
        self,
        store: CheckpointStore,
        global_step: tf.Variable,
        team: Team,
        journal: Journal,
        parts: dict[str, Part],
    ) -> None:
        self.store, self.parts = store, parts
        self._global_step, self._team, self._journal = global_step, team, journal
        self.marks = Marks()
        self.rollbacks: list[int] = []
        # The step of the checkpoint that holds the present state, or will once it is written.
        self.saved_at: int | None = None
        self.failure: Exception | None = None
        # The name of the last checkpoint that this worker wrote.
        self.saved_as: str | None = None
        # A restore or a rollback has failed on the way, so what is in memory is no state of the run.
        self.needs_restore = False
        self._locked = False
        self._restored: Match | None = None

    @property
    def directory(self) -> CheckpointDirectory:
        return self.store.directory

    @property
    def _step(self) -> int:
        return int(self._global_step.numpy())

    def checkpoint_steps(self) -> list[int]:
        steps = {entry.step for entry in self.directory.entries if not entry.damaged}
        return sorted(steps | {step for step in [self.store.step_in_flight] if step is not None})

    def together(self) -> contextlib.AbstractContextManager[None]:
        return self._team.together()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Holds the directory's lock. No write outlasts it."""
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
        self.collect(wait=True)
        self.directory.refresh()
        loaded = self._choose(newest_first, with_input)
        if not loaded and self.needs_restore:
            loaded = self._choose(lambda directory: directory.entries, with_input)
        self.rollbacks = list(self.directory.ledger.rollbacks)
        lasting = self._lasting() if in_run else self.directory.ledger.carried
        # A kill may have come after a rollback and before the next save.
        is_behind = len(self.rollbacks) > (loaded[2].values.get("rollbacks", 0) if loaded else 0)
        if loaded:
            self._restore(*loaded)
        if in_run or is_behind:
            self._keep(lasting)
        if not loaded:
            return None
        if not in_run:
            self._journal.emit("restore", self._step, path=loaded[1].bundle.prefix)
        return loaded[1].bundle.prefix

    def restore(self, prefix: str) -> None:
        """Restores one checkpoint, from anywhere. Raises `Damaged` with nothing changed."""
        self.collect(wait=True)
        self.directory.refresh()
        self.rollbacks = list(self.directory.ledger.rollbacks)
        known = [entry for entry in self.directory.entries if self.directory.prefix(entry) == prefix]
        if known:
            self._restore(*self._load(known[0], with_input=True))
        else:
            self._restore(None, self.store.verify(prefix), Extras())

    def roll_back(self, request: Rollback, adjust: Callable[[Rollback], None]) -> None:
        """Returns to an earlier checkpoint. `adjust` may then change what lasts, before that is stored."""
        step, self.needs_restore = self._step, True
        self.collect(wait=True)
        self.directory.finish_commit()

        def candidates(directory: CheckpointDirectory) -> list[Entry]:
            earlier = sorted((e for e in directory.entries if e.step <= step), key=lambda entry: entry.step)
            far_enough = [e for e in earlier if e.step <= step - max(1, request.min_steps_back)]
            return far_enough[::-1] + earlier[len(far_enough) :]

        loaded = self._choose(candidates, with_input=True)
        if loaded is None:
            self.needs_restore = False
            cause = f" The last save failed: {self.failure}" if self.failure else ""
            raise RuntimeError(
                f"A rollback was requested at step {step} ({request.reason}), but {self.directory.path} has no "
                f"checkpoint to return to yet.{cause}"
            )
        lasting = self._lasting()
        self._restore(*loaded)
        if self._step > loaded[0].step and loaded[0].has_extras:  # The checkpoint does not hold the step.
            self._global_step.assign(loaded[0].step)
        self._keep(lasting)
        adjust(request)
        self.needs_restore = True
        self.abandon_later(step, request.reason)
        self.needs_restore = False

    def abandon_later(self, from_step: int, reason: str) -> None:
        """Makes a return to the present step permanent."""
        self.collect(wait=True)
        step, lasting = self._step, self._lasting()
        if self._team.is_chief:
            self.store.abandon_after(step, lasting)
        self.rollbacks.append(step)
        self._journal.emit("rollback", from_step, to_step=step, reason=reason)

    def save(self, name: str | None = None) -> list[str]:
        """Starts a write, unless the state is not finite: then it returns the names of what is not."""
        self.collect(wait=True)
        self._team.meet()
        snapshot, spoiled = self.store.snapshot()
        if names := self._team.union([str(value) for value in spoiled]):
            return names
        step = self._step
        extras = Extras({"marks": dataclasses.asdict(self.marks), "rollbacks": len(self.rollbacks)})
        for part in self.parts.values():
            part.capture(extras)
        extras.positions = self._team.share_tensors(extras.positions)
        self._journal.flush()
        if self._team.is_chief:
            self.store.write(name or f"{self.directory.name}-{step}", step, snapshot, extras)
        self.saved_at, self.failure = None if name == START else step, None
        return []

    def collect(self, *, wait: bool = False) -> None:
        """Reports the writes that have ended."""
        if wait:
            self.store.wait()
        for written in self.store.finished():
            step = written.entry.step
            if written.error is not None:
                self.failure = written.error
                self._journal.emit("save_failed", step, reason=str(written.error))
                self._journal.alert(
                    f"The checkpoint {written.prefix} could not be saved: {written.error}. Earlier checkpoints "
                    "are intact, and saving is tried again at the next interval."
                )
            elif written.entry.name != START:
                self.saved_as = written.entry.name
                self._journal.emit("save", step, path=written.prefix)

    def is_saved(self) -> bool:
        """Whether a published checkpoint holds the present state. It waits for a write in flight."""
        self.collect(wait=True)
        return self._team.from_chief(self.saved_at == self._step and self.failure is None)

    def require_saved(self) -> None:
        if not self.is_saved():
            raise OSError(
                f"The checkpoint of step {self._step} could not be saved in {self.directory.path}: "
                f"{self.failure or 'the chief could not write it'}. Earlier checkpoints are intact."
            ) from self.failure

    def check_late_variables(self) -> None:
        """Checks the restored checkpoint against variables that only the first loop has built."""
        restored, self._restored = self._restored, None
        if restored is not None:
            self.store.check_again(restored)

    def _choose(
        self, candidates: Callable[[CheckpointDirectory], list[Entry]], with_input: bool
    ) -> _Loaded | None:
        loaded = None
        if self._team.is_chief:
            loaded = choose(
                self.directory, candidates, lambda e: self._load(e, with_input), self._passed_over
            )
        name = self._team.from_chief(loaded and loaded[0].name)
        if name and not self._team.is_chief:
            self.directory.refresh()
            entries = {entry.name: entry for entry in self.directory.entries}
            if name not in entries:
                raise FileNotFoundError(
                    f"Worker {self._team.index} cannot see the chief's {name} in {self.directory.path}. Every "
                    "worker must be able to read that directory."
                )
            loaded = self._load(entries[name], with_input)
        return loaded

    def _load(self, entry: Entry, with_input: bool) -> _Loaded:
        match = self.store.verify(self.directory.prefix(entry))
        extras = Extras.read(self.directory, entry, match.bundle.fingerprint, with_input=with_input)
        return entry, match, extras or Extras()

    def _passed_over(self, prefix: str, fault: str) -> None:
        self._journal.emit("damaged", self._step, path=prefix, reason=fault)
        self._journal.alert(f"Passing over the damaged checkpoint {prefix}: {fault}.")

    def _restore(self, entry: Entry | None, match: Match, extras: Extras) -> None:
        self.needs_restore = True
        self.store.restore(match, lambda message: self._journal.warn(self._step, message))
        self._restored = match
        self.marks = Marks(**extras.values.get("marks", {}))
        for part in self.parts.values():
            part.reinstate(extras)
        self.saved_at, self.failure = None if entry is None or entry.shelved else self._step, None
        self.needs_restore = False

    def _lasting(self) -> dict[str, Any]:
        return {name: part.lasting() for name, part in self.parts.items()}

    def _keep(self, lasting: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            if lasting.get(name) is not None:
                part.keep(lasting[name])
