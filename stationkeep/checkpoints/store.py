"""A run's checkpoints: the snapshot, its background write, retention, and the restore."""

import concurrent.futures
import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep.checkpoints.extras import BUFFERS, Extras
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import START, Entry
from stationkeep.checkpoints.objects.graph import LiveGraph, Snapshot, Value
from stationkeep.checkpoints.objects.matching import Match
from stationkeep.checkpoints.objects.optimizer_identity import require_same_optimizers
from stationkeep.distribute.team import Team
from stationkeep.optimization.update import all_finite
from stationkeep.storage.errors import is_disk_full

_FAILURES = (OSError, tf.errors.OpError, bundles.Damaged)


@dataclasses.dataclass(frozen=True)
class Written:
    """How a write ended."""

    entry: Entry
    prefix: str
    error: Exception | None
    seconds: float = 0.0
    # The older checkpoints that were deleted to make room for it.
    removed: list[str] = dataclasses.field(default_factory=list)


class CheckpointStore:
    """Saves and restores one `tf.train.Checkpoint` in one directory.

    Args:
        complete: All variables exist before the first restore, and no more will be made.
    """

    def __init__(
        self,
        checkpoint: tf.train.Checkpoint,
        directory: CheckpointDirectory,
        *,
        max_to_keep: int | None,
        keep_every_n_hours: float | None = None,
        complete: bool = False,
    ) -> None:
        self.checkpoint, self.directory = checkpoint, directory
        self._max_to_keep, self._keep_every_n_hours = max_to_keep, keep_every_n_hours
        self._complete = complete
        self._graph: LiveGraph | None = None
        self._restored: Match | None = None
        # By key: whether the variable was finite when the run began, and so has to stay finite.
        self._began_finite: dict[str, bool] = {}
        self._in_flight: concurrent.futures.Future[Written] | None = None
        self._finished: list[Written] = []
        self.step_in_flight: int | None = None
        # The newest checkpoint up to this step is the last that is known to be healthy, while later ones are in doubt.
        self.kept_step: int | None = None
        # False where the optimizer's state will not be used.
        self.trains = True
        self._weights_are_finite: Callable[[], Any] | None = None

    def graph(self) -> LiveGraph:
        if self._graph is None or not (self._complete and self._graph.only_variables):
            self._graph = LiveGraph(self.checkpoint)
        return self._graph

    @property
    def last_graph(self) -> LiveGraph:
        return self._graph or self.graph()

    def note_what_is_finite(self) -> None:
        """Exempts variables that hold an infinity or a NaN on purpose, such as an attention mask."""
        graph = self.graph()
        snapshot = graph.snapshot()
        exempt = {
            value.node
            for value in graph.non_finite(snapshot)
            # A NaN in what is trained is never meant: an earlier run has diverged with this model.
            if not (value.variable.trainable and tf.reduce_any(tf.math.is_nan(snapshot[value.keys[0]])))  # type: ignore[union-attr]
        }
        for value in graph.weights():
            self._began_finite.setdefault(value.keys[0], value.node not in exempt)

    def snapshot(self) -> tuple[Snapshot, list[Value]]:
        """The current values, and those of them that have become non-finite."""
        self.wait()  # So that there is never more than one extra copy of the state.
        graph = self.graph()
        snapshot = graph.snapshot()
        suspects = graph.non_finite(snapshot)
        return snapshot, [value for value in suspects if self._must_be_finite(graph, value, snapshot)]

    def watched_weights(self) -> list[tf.Variable]:
        """The model's variables that have to stay finite."""
        graph = self.graph()
        return [
            value.variable
            for value in graph.weights()
            if value.variable is not None
            and value.node not in graph.optimizer_nodes
            and self._began_finite.get(value.keys[0], True)
        ]

    def non_finite_weights(self, team: Team) -> list[str]:
        """The model's variables that have become non-finite. It is quick enough for every boundary."""
        if self._weights_are_finite is None:
            watched = self.watched_weights()
            check = tf.function(lambda: all_finite([v.read_value() for v in watched]), autograph=False)
            self._weights_are_finite = check.get_concrete_function() if watched else lambda: True
        team.meet()
        if not team.any(not self._weights_are_finite()):
            return []
        return team.union([str(value) for value in self.snapshot()[1]])

    def _must_be_finite(self, graph: LiveGraph, value: Value, snapshot: Snapshot) -> bool:
        key = value.keys[0]
        if key in self._began_finite:
            return self._began_finite[key]
        # It was built during training. Only a constant's infinities can be meant.
        assert value.variable is not None
        is_learned = value.variable.trainable or value.node in graph.optimizer_nodes
        return bool(is_learned or tf.reduce_any(tf.math.is_nan(snapshot[key])))

    def write(self, name: str, step: int, snapshot: Snapshot, extras: Extras) -> None:
        """Starts writing in the background. `finished` tells how it went."""
        self.wait()
        entry = Entry(name, step, time.time(), has_extras=True, hidden=name == START)
        # The interpreter waits for this thread at exit, so a script's last checkpoint is not cut off.
        writer = concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="stationkeep-checkpoint")
        self._in_flight = writer.submit(self._publish, entry, snapshot, extras, self.last_graph.frozen_keys)
        self.step_in_flight = step
        writer.shutdown(wait=False)

    def _publish(self, entry: Entry, snapshot: Snapshot, extras: Extras, frozen: set[str]) -> Written:
        directory, removed = self.directory, list[str]()
        try:
            while (error := self._try_to_publish(entry, dict(snapshot), extras, frozen)) is not None:
                if not (is_disk_full(error) and (name := self._make_room())):
                    return Written(entry, directory.prefix(entry), error, removed=removed)
                removed.append(name)
        finally:
            snapshot.clear()
        return Written(entry, directory.prefix(entry), None, time.time() - entry.time, removed)

    def _try_to_publish(
        self, entry: Entry, snapshot: Snapshot, extras: Extras, frozen: set[str]
    ) -> Exception | None:
        """Returns why it has failed, or None. It empties `snapshot`."""
        directory = self.directory
        try:
            directory.finish_commit()
            entry.name = directory.free_name(entry.name)
            fingerprint = directory.stage_sharing(
                entry.name, snapshot, frozen, is_alone=self._max_to_keep == 1
            )
            directory.stage(extras.files(entry.name, fingerprint), private=f"{BUFFERS}.{entry.name}")
            entries, last_preserved = self._retained_with(entry)
            directory.commit(entries, publishing=entry.name, last_preserved=last_preserved)
        except _FAILURES as error:
            directory.unstage(error)
            return error.with_traceback(None)
        return None

    def _make_room(self) -> str | None:
        """Deletes the oldest checkpoint of ours that can be spared, and returns its name. One that verifies stays."""
        directory = self.directory
        with contextlib.suppress(*_FAILURES):
            kept = next(filter(self._verifies, reversed(directory.listed)), None)
            needed = {kept and kept.name, self._kept_among(directory.entries)}
            spare = [e for e in directory.entries if not (e.name in needed or e.foreign or e.preserved)]
            if kept and spare and not directory.ledger.publishing:
                directory.commit([entry for entry in directory.entries if entry is not spare[0]])
                return spare[0].name
        return None

    def _kept_among(self, entries: list[Entry]) -> str | None:
        step = self.kept_step
        return next(
            (e.name for e in reversed(entries) if step is not None and e.step <= step and not e.damaged), None
        )

    def _verifies(self, entry: Entry) -> bool:
        try:
            (bundle := bundles.Bundle(self.directory.prefix(entry), self.directory.storage)).verify()
            Extras.read(self.directory, entry, bundle.fingerprint, with_input=True)
        except bundles.Damaged:
            return False
        return True

    def _retained_with(self, new: Entry) -> tuple[list[Entry], float]:
        entries = [
            dataclasses.replace(entry)
            for entry in self.directory.entries
            if entry.name != new.name and not (entry.damaged and entry.step <= new.step)
        ] + [new]
        counted = [entry for entry in entries if not (entry.hidden or entry.preserved or entry.damaged)]
        expired = counted[: -self._max_to_keep] if self._max_to_keep else []
        last_preserved = self.directory.ledger.last_preserved or new.time - 1
        for entry in expired:
            if self._keep_every_n_hours and entry.time - last_preserved >= 3600 * self._keep_every_n_hours:
                entry.preserved, last_preserved = True, entry.time
        gone = {entry.name for entry in expired if not entry.preserved} | ({START} if expired else set())
        gone -= {self._kept_among(entries)}
        return [entry for entry in entries if entry.name not in gone], last_preserved

    def wait(self) -> None:
        """Waits for the write in flight, if there is one."""
        if self._in_flight is not None:
            in_flight = self._in_flight
            self._in_flight = self.step_in_flight = None
            self._finished.append(in_flight.result())

    def finished(self) -> list[Written]:
        """The writes that have ended since the last call. It does not wait."""
        if self._in_flight is not None and self._in_flight.done():
            self.wait()
        finished, self._finished = self._finished, []
        return finished

    def verify(
        self, bundle: bundles.Bundle, graph: LiveGraph | None = None, *, weights_only: bool = False
    ) -> Match:
        """Raises `Damaged` for files that cannot be trusted, and ValueError for another model's."""
        suspects = {key: tensor for key, tensor in bundle.items() if not bundles.is_finite(tensor)}
        match = Match(graph or self.graph(), bundle)
        if self.trains and not weights_only:
            require_same_optimizers(match)
        match.check(complete=self._complete, weights_only=weights_only)
        partners = {partner.keys[0]: v for v in match.live.values.values() if (partner := match.partner(v))}
        for key, tensor in suspects.items():
            if key in partners:
                is_damage = self._began_finite.get(partners[key].keys[0], False)
            else:
                is_damage = bool(tf.reduce_any(tf.math.is_nan(tensor)))
            if is_damage:
                raise bundles.Damaged(f"it holds non-finite values in {partners.get(key, key)}")
        return match

    def restore(self, match: Match, warn: Callable[[str], None]) -> None:
        if fresh := match.check(complete=self._complete):
            warn(
                f"{match.bundle.prefix} holds nothing for {fresh[0]}; the optimizer keeps its own state there."
            )
        self._restored = match
        # The match has found whatever matters. What is left over waits for variables yet to be built.
        with match.live.constants.restored(match.bundle, match.pairs, warn):
            match.bundle.reading(lambda: self.checkpoint.read(match.bundle.prefix).expect_partial())

    def check_late_variables(self) -> None:
        """Checks the restored checkpoint against the variables that were built after the restore."""
        match, self._restored = self._restored, None
        if match is not None:
            Match(self.graph(), match.bundle, match.proto).check(complete=False)

    def abandon_after(self, step: int, carried: dict[str, Any]) -> None:
        """Commits a rollback: later checkpoints are gone from here on, whatever happens next."""
        self.wait()
        self.directory.commit(
            [entry for entry in self.directory.entries if entry.step <= step],
            rollbacks=[*self.directory.ledger.rollbacks, step],
            carried=carried,
        )
