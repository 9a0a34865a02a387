"""A run's variables on their way to and from a checkpoint: the snapshot, the checks, and the restore."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.objects.graph import LiveGraph, Snapshot, Value
from stationkeep.checkpoints.objects.matching import Match
from stationkeep.checkpoints.objects.optimizer_identity import require_same_optimizers
from stationkeep.checkpoints.writer import BackgroundWriter
from stationkeep.distribute.team import Team
from stationkeep.optimization.update import all_finite


class CheckpointStore:
    """Reads the variables of one `tf.train.Checkpoint` for a save, and assigns them in a restore.

    Args:
        complete: All variables exist before the first restore, and no more will be made.

    Attributes:
        trains: It is False where the optimizer's state will not be used.
    """

    def __init__(
        self, checkpoint: tf.train.Checkpoint, writer: BackgroundWriter, *, complete: bool = False
    ) -> None:
        self.checkpoint = checkpoint
        self.writer = writer
        self.directory = writer.directory
        self.trains = True
        self._complete = complete
        self._graph: LiveGraph | None = None
        self._restored: Match | None = None
        # By key: whether the variable was finite when the run began, and so has to stay finite.
        self._began_finite: dict[str, bool] = {}
        self._weights_are_finite: Callable[[], Any] | None = None

    def use(self, checkpoint: tf.train.Checkpoint) -> None:
        """Goes on with a checkpoint that has more variables."""
        self.writer.wait()
        self.checkpoint, self._graph, self._weights_are_finite = checkpoint, None, None
        self.note_what_is_finite()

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
        """Returns the current values, and those of them that have become non-finite."""
        self.writer.make_way()  # So that there is only one extra copy of the state.
        graph = self.graph()
        snapshot = graph.snapshot()
        suspects = graph.non_finite(snapshot)
        return snapshot, [value for value in suspects if self._must_be_finite(graph, value, snapshot)]

    def watched_weights(self) -> list[tf.Variable]:
        """Returns the model's variables that have to stay finite."""
        graph = self.graph()
        return [
            value.variable
            for value in graph.weights()
            if value.variable is not None
            and value.node not in graph.optimizer_nodes
            and self._began_finite.get(value.keys[0], True)
        ]

    def non_finite_weights(self, team: Team) -> list[str]:
        """Names the model's variables that have become non-finite. It is quick enough for every boundary."""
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
            match.bundle.restore(self.checkpoint)
        for statistics in match.statistics_left_out():
            statistics.reset()

    def check_late_variables(self) -> None:
        """Checks the restored checkpoint against the variables that were built after the restore."""
        match, self._restored = self._restored, None
        if match is not None:
            Match(self.graph(), match.bundle, match.proto).check(complete=False)
