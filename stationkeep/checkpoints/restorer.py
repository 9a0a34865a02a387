"""Resumes and rolls back the whole of a run: its checkpoint, and the registered state beside it."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.files.bundles import Bundle, Damaged
from stationkeep.checkpoints.files.choosing import choose, newest_first
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Entry
from stationkeep.checkpoints.objects.graph import LiveGraph
from stationkeep.checkpoints.objects.matching import Match
from stationkeep.checkpoints.protocols import Restorer, SavedWeights, StartOver
from stationkeep.checkpoints.saver import DirectorySaver, StoredRun
from stationkeep.checkpoints.weights import assign_weights

# Lists the checkpoints that may be restored, the preferred one first.
Candidates = Callable[[CheckpointDirectory], list[Entry]]


class Verified(NamedTuple):
    """A checkpoint that is whole, and fits the run."""

    entry: Entry
    match: Match
    extras: Extras


class DirectoryRestorer(Restorer):
    """The chief chooses a checkpoint, and every worker restores it.

    Attributes:
        needs_restore: A restore has failed on the way, so what is in memory is no state of the run.
        earliest_step: No rollback goes back further, since earlier checkpoints are of another optimizer or loss.
    """

    def __init__(self, run: StoredRun, saver: DirectorySaver) -> None:
        self._run = run
        self._saver = saver
        self._directory = run.store.directory
        self._chooser = _Chooser(run, saver)
        self.rollbacks = run.rollbacks
        self.needs_restore = False
        self.earliest_step: Callable[[], int] = lambda: 0

    def prepare(self, *, training: bool) -> bool:
        return self._run.policy.prepare(training=training)

    def refresh(self) -> None:
        """Reads the directory again, with its list of rollbacks."""
        self._saver.report_writes(wait=True)
        self._directory.refresh()
        self.rollbacks[:] = self._directory.ledger.rollbacks

    def resume(self, *, training: bool = True, in_run: bool = False) -> str | None:
        """Restores the newest checkpoint that verifies, and returns its prefix, or None if there is none.

        Args:
            training: False leaves out what only training needs, such as the position in the data.
            in_run: An action asked for it, so it is a rollback unless the step stays the same.
        """
        run = self._run
        self.refresh()
        began = time.perf_counter()
        found = self._chooser.choose(newest_first, with_input=training, is_resume=not in_run)
        if not found and self.needs_restore:
            found = self._chooser.choose(lambda directory: directory.entries, with_input=training)
        self.rollbacks[:] = self._directory.ledger.rollbacks  # A restart has emptied the ledger.
        carried = run.registry.carried() if in_run else self._directory.ledger.carried
        # A kill may have come after a rollback and before the next save.
        is_behind = len(self.rollbacks) > (found.extras.values.get("rollbacks", 0) if found else 0)
        if found:
            self._restore(found, training=training)
            self._saver.seconds_to_save = self._saver.seconds_to_save or time.perf_counter() - began
        if in_run or is_behind:
            run.registry.set_carried(carried)
        if not found:
            return None
        if not in_run:
            run.log.emit("restore", run.step, path=found.match.bundle.prefix)
        return found.match.bundle.prefix

    def restore(self, prefix: str) -> None:
        """Restores one checkpoint, from any directory. If it raises `Damaged`, nothing has changed."""
        self.refresh()
        known = [entry for entry in self._directory.entries if self._directory.prefix(entry) == prefix]
        if known:
            self._restore(self._chooser.verify(known[0], with_input=True))
        else:
            match = self._run.store.verify(Bundle(prefix, self._directory.storage))
            # It is none of this directory's checkpoints, just as a hidden one is not.
            self._restore(Verified(Entry(prefix, 0, 0.0, hidden=True), match, Extras()))

    def roll_back(self, reason: str, min_steps_back: int, adjust: Callable[[], None]) -> None:
        run, step = self._run, self._run.step
        self.needs_restore = True
        self._saver.report_writes(wait=True)
        self._directory.finish_commit()

        def candidates(directory: CheckpointDirectory) -> list[Entry]:
            earlier = sorted(self._up_to(step, directory), key=lambda entry: entry.step)
            far_enough = [entry for entry in earlier if entry.step <= step - max(1, min_steps_back)]
            return far_enough[::-1] + earlier[len(far_enough) :]

        found = self._chooser.choose(candidates, with_input=True)
        if found is None:
            self.needs_restore = False
            cause = f" The last save failed: {self._saver.failure}" if self._saver.failure else ""
            raise RuntimeError(
                f"A rollback was requested at step {step} ({reason}), but {self._directory.path} has no "
                f"checkpoint to return to yet.{cause}"
            )
        carried = run.registry.carried()
        self._restore(found)
        if run.step > found.entry.step and found.entry.has_extras:  # The checkpoint does not hold the step.
            run.global_step.assign(found.entry.step)
        run.registry.set_carried(carried)
        adjust()
        run.policy.restart_interval()
        self.needs_restore = True
        self.abandon_later(reason)
        self.needs_restore = False

    def abandon_later(self, reason: str) -> None:
        run, step = self._run, self._run.step
        self._saver.report_writes(wait=True)
        carried = run.registry.carried()
        if run.team.is_chief:
            run.store.writer.abandon_after(step, carried)
        self.rollbacks.append(step)
        run.log.emit("rollback", to_step=step, reason=reason)

    def saved_weights(self, step: int) -> tuple[int, SavedWeights]:
        self._saver.report_writes(wait=True)
        found = self._chooser.choose(lambda directory: self._up_to(step, directory)[::-1], with_input=False)
        if found is None:
            return step, []
        trained = {id(weight) for weight in self._saver.watched_weights() if weight.trainable}
        by_key = {}
        for value in found.match.live.values.values():
            if id(value.variable) in trained and (saved := found.match.partner(value)):
                by_key[saved.keys[0]] = value.variable
        tensors = found.match.bundle.read(list(by_key)) if by_key else ()
        return found.entry.step, list(zip(by_key.values(), tensors, strict=True))

    def _up_to(self, step: int, directory: CheckpointDirectory) -> list[Entry]:
        return [entry for entry in directory.entries if self.earliest_step() <= entry.step <= step]

    def _restore(self, found: Verified, *, training: bool = True) -> None:
        run = self._run
        entry, match, extras = found
        self.needs_restore = True
        with run.experiment.restoring(extras):
            if run.optimizer_state and run.optimizer_state.has_changed(extras):
                assign_weights(match, run.log.warn, {})
                run.optimizer_state.restore(match, extras, run.log.warn)
            else:
                run.store.restore(match, run.log.warn)
            run.registry.restore_from(extras, training=training)
        self._saver.saved_at = None if entry.hidden else run.step
        self._saver.failure = None
        self.needs_restore = False


class _Chooser:
    """Finds a checkpoint that verifies, and changes no variable."""

    def __init__(self, run: StoredRun, saver: DirectorySaver) -> None:
        self._run = run
        self._saver = saver
        self._directory = run.store.directory

    def choose(self, candidates: Candidates, *, with_input: bool, is_resume: bool = False) -> Verified | None:
        """Returns the first candidate that verifies on the chief. A resume also compares the experiments."""
        team, directory = self._run.team, self._directory
        team.meet()
        # Every worker takes part in the walk, which may read statistics across all of them.
        graph = self._run.store.graph()
        verify = functools.partial(self.verify, with_input=with_input, graph=graph, is_resume=is_resume)
        if team.is_chief:
            found = self._choose_on_chief(candidates, verify, is_resume)
            team.from_chief(found and found.entry.name)
            return found
        name = team.from_chief(None)
        directory.refresh()
        if not name:
            return None
        entries = {entry.name: entry for entry in directory.entries}
        if name not in entries:
            raise FileNotFoundError(
                f"Worker {team.index} cannot see the chief's {name} in {directory.path}. Every "
                "worker must be able to read that directory."
            )
        return verify(entries[name])

    def _choose_on_chief(
        self, candidates: Candidates, verify: Callable[[Entry], Verified], is_resume: bool
    ) -> Verified | None:
        try:
            found = choose(self._directory, candidates, verify, self._report_damage)
            if is_resume and not found:
                self._check_what_is_left()
        except StartOver:
            with self._saver.writing():
                self._run.experiment.start_over(self._directory)
            return None
        return found

    def _check_what_is_left(self) -> None:
        """Sets aside a run that has only its start, since its best export would outrank a new run's."""
        if not (self._run.store.trains and self._directory.entries):
            return
        read_start = functools.partial(self._extras_of, self._directory.entries[-1])
        with contextlib.suppress(Damaged):
            if self._run.experiment.is_left_over(self._directory, read_start):
                raise StartOver

    def _extras_of(self, entry: Entry, bundle: Bundle | None = None, with_input: bool = False) -> Extras:
        bundle = bundle or Bundle(self._directory.prefix(entry), self._directory.storage)
        return Extras.read(self._directory, entry, bundle.fingerprint, with_input=with_input) or Extras()

    def verify(
        self, entry: Entry, with_input: bool, graph: LiveGraph | None = None, is_resume: bool = False
    ) -> Verified:
        run = self._run
        bundle = Bundle(self._directory.prefix(entry), self._directory.storage)
        extras = self._extras_of(entry, bundle, with_input)
        if is_resume:
            run.experiment.admit(entry.step, bundle, extras, trains=run.store.trains)
        has_other_optimizer = bool(run.optimizer_state and run.optimizer_state.has_changed(extras))
        try:
            match = run.store.verify(bundle, graph, weights_only=has_other_optimizer)
        except ValueError as error:
            if is_resume and (refusal := run.experiment.mismatch(error)) is not error:
                raise refusal from None
            raise
        return Verified(entry, match, extras)

    def _report_damage(self, prefix: str, fault: str) -> None:
        self._run.log.emit("damaged", path=prefix, reason=fault)
        self._run.log.alert(f"Passing over the damaged checkpoint {prefix}: {fault}.")
