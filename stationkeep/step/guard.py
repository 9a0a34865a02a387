"""One training step, in the graph: guard, update, mask, average. A step that is skipped leaves no trace."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal

import tensorflow as tf

from stationkeep._compat.optimizers import takes_gradient_as_value
from stationkeep._compat.variables import copies, plain
from stationkeep.distribute.replicas import Replicas, Shards, when
from stationkeep.optimization.adapters import Adapter
from stationkeep.optimization.update import Gradient, Update, all_finite, scaled, total_of
from stationkeep.optimization.variables import Undo
from stationkeep.step.calls import Call, ReplicaScope, Shortcuts, reported_scalars
from stationkeep.step.protocol import Hooks
from stationkeep.step.sums import LoopSums

_SCALE_THAT_OVERFLOWS_FLOAT32 = 2.0**64
_SKIPS_BLAMED_ON_DATA = 16
# When a step advances the global step by itself. The guard does so in the other cases.
Counting = Literal["never", "if applied", "always"]


def scalar_names(calls: list[Call], reported: Iterable[str]) -> list[str]:
    """Returns the names of a step's scalars, in the order in which `GuardedStep` sums them."""
    by_optimizer = dict.fromkeys(f"training_loss/{call.name}" for call in calls if call.name)
    return ["training_loss", *by_optimizer, *reported]


@dataclasses.dataclass
class Attempt:
    """The step that is being traced, and what its updates have come to.

    Attributes:
        before: The values that a skip puts back.
        results: Each call, with its loss and whether that and its gradients were finite.
        applied: 1 or 0. An int32 that a branch returns is in the host's memory, so a second branch need not wait.
        batch: The batch, if one replica has all of it.
    """

    before: list[tf.Tensor]
    rows: tf.Tensor
    reported: list[tf.Tensor] = dataclasses.field(default_factory=list)
    results: list[tuple[Call, tf.Tensor, tf.Tensor]] = dataclasses.field(default_factory=list)
    applied: tf.Tensor | None = None
    has_ended: bool = False
    batch: Any = None


@dataclasses.dataclass(eq=False)
class GuardedStep:
    """Runs a step on every replica, and applies its updates only if they are sound.

    It works in cross-replica context, because a `tf.cond` cannot hold a `merge_call`.

    Attributes:
        step: One replica's step, from a batch to what it reports.
        calls: Its `apply_gradients` calls, in order.
        state: The variables that a forward pass changes.
        undo: Puts back those, and whatever the calls before the last one change.
        on_skip: See `Observer`.
    """

    step: Callable[[Any], Any]
    calls: list[Call]
    state: list[tf.Variable]
    undo: Undo
    scope: ReplicaScope
    replicas: Replicas
    global_step: tf.Variable
    counting: Counting
    sums: LoopSums
    hooks: Hooks = dataclasses.field(default_factory=Hooks)
    shortcuts: Shortcuts = dataclasses.field(default_factory=Shortcuts)
    on_skip: Callable[[tf.Tensor, tf.Tensor], None] | None = None

    def __call__(self, shards: Shards) -> tf.Tensor:
        """Takes the step. Returns 1 if it was skipped, and else 0."""
        # Writes follow these reads, so a failed draw changes nothing.
        with tf.control_dependencies(shards.drawn):
            attempt = Attempt(self.undo.read(), shards.total_rows)
            attempt.batch = shards.batches if self.replicas.count == 1 else None
            if self.counting == "always":
                for copy in copies(self.global_step):
                    copy.read_value()

        def receive(call: Call, gradients: list[Gradient], loss: tf.Tensor) -> None:
            def across_replicas(_: Any, values: list[Any]) -> None:
                with self.scope.entered(None):  # The optimizer's own call must not come back here.
                    self.update(attempt, call, values, ends_step=call.ends_step)

            values = _weighted([loss, *gradients], self.scope.share)
            tf.distribute.get_replica_context().merge_call(across_replicas, (values,))

        def on_replica(batch: Any, share: Any) -> list[Gradient]:
            with self.scope.entered(share, receive):
                return _weighted(list(reported_scalars(self.step(batch)).values()), share)

        reported = self.replicas.run(on_replica, shards, self.state)
        attempt.reported = self.totals(reported) if self.replicas.calls_step_on_each else reported
        return self.finish(attempt)

    @property
    def _adapters(self) -> list[Adapter]:
        return list({call.name: call.adapter for call in self.calls}.values())

    @property
    def _averages_at_once(self) -> bool:
        """Whether the averages move within the update. They wait if a mask or another update has to come first."""
        return len(self.calls) == 1 and self.calls[0].moves_averages and not self.hooks.after_update

    def totals(self, values: list[Any]) -> list[tf.Tensor]:
        """Sums each value over the replicas."""
        return [self.replicas.one_copy(value) for value in self.replicas.summed(values)] if values else []

    def update(self, attempt: Attempt, call: Call, values: list[Any], *, ends_step: bool) -> None:
        """Applies one call's update, if it and all before it are sound.

        Args:
            values: The call's loss, then its gradients.
            ends_step: Ends the step in the same branch, so that no weight's mask and average wait for another's update.
        """
        summed = self._summed(call, values)
        local = [self.replicas.one_copy(value) for value in summed]
        loss, *gradients = local

        def apply(changed: list[Any] | None = None) -> tf.Tensor:
            apply_pairs: Callable[[list[Any]], None] = call.adapter.apply
            given = changed or summed[1:]
            if call.apply_own and not changed:
                apply_pairs, given = call.apply_own, values[1:]
            with contextlib.ExitStack() as stack:
                for index, variable in enumerate(call.variables):
                    if around := self.shortcuts.around_update.get(id(plain(variable))):
                        stack.enter_context(around(given[index]))
                self.replicas.strategy.run(
                    lambda own: apply_pairs(list(zip(own, call.variables, strict=True))), (given,)
                )
            if self._averages_at_once:
                call.adapter.averages.update(self.shortcuts.blends)
            if ends_step:
                self._commit(attempt)
            return tf.constant(1)

        def refuse() -> tf.Tensor:
            if self.on_skip:
                own = [part for value in values for part in self.replicas.local_parts(value)]
                self.on_skip(finite, finite if self.replicas.count == 1 else all_finite(own))
            if ends_step:
                self._skip(attempt)
            return tf.constant(0)

        def judge() -> tf.Tensor:
            if not self.hooks.before_update:
                return apply()
            real = [i for i, variable in enumerate(call.variables) if not takes_gradient_as_value(variable)]
            update = Update(
                call.name,
                loss if call.has_loss else None,
                [gradients[i] for i in real],
                [call.variables[i] for i in real],
            )
            for rule in self.hooks.before_update:
                rule(update)
            judged = dict(enumerate(gradients)) | dict(zip(real, update.gradients, strict=True))
            is_changed = any(judged[index] is not gradients[index] for index in real)
            return tf.cond(
                update.skipped, refuse, lambda: apply(list(judged.values()) if is_changed else None)
            )

        finite = all_finite(local)
        attempt.results.append((call, loss, finite))
        is_sound = finite if attempt.applied is None else finite & (attempt.applied > 0)
        attempt.applied = tf.cond(is_sound, judge, refuse)
        attempt.has_ended = ends_step

    def _summed(self, call: Call, values: list[Any]) -> list[Any]:
        """Sums the loss and the gradients over the replicas. If no one needs the latter, one number stands for them."""
        replicas = self.replicas
        if call.is_summed:
            return [*replicas.summed(values[:1]), *values[1:]]
        if call.apply_own and not self.hooks.before_update:
            return replicas.summed([values[0], replicas.strategy.run(total_of, (values[1:],))])
        return replicas.summed(values)

    def finish(self, attempt: Attempt) -> tf.Tensor:
        """Commits or undoes the step, and adjusts the loss scale. Returns 1 if it was skipped, and else 0."""
        if [call.name for call, _, _ in attempt.results] != [call.name for call in self.calls]:
            raise RuntimeError("`train_step` must make the same `apply_gradients` calls at every step.")
        if attempt.applied is None and attempt.reported:  # A step without an update has only these to go by.
            attempt.applied = tf.cast(all_finite(attempt.reported), tf.int32)
        if attempt.applied is None:
            self._commit(attempt)
        elif not attempt.has_ended:
            when(attempt.applied > 0, lambda: self._commit(attempt), lambda: self._skip(attempt))
        for adapter in self._adapters:
            if adapter.loss_scale.variable is not None:
                own = [finite for call, _, finite in attempt.results if call.adapter is adapter]
                adapter.loss_scale.update(tf.reduce_all(own), self._may_be_overflow(attempt, adapter))
        return tf.constant(0) if attempt.applied is None else 1 - attempt.applied

    def _may_be_overflow(self, attempt: Attempt, adapter: Adapter) -> tf.Tensor:
        """Returns whether a lower scale could help. It mends neither a loss that is not finite, nor a bad batch."""
        is_huge = adapter.loss_scale.variable.read_value() > _SCALE_THAT_OVERFLOWS_FLOAT32  # type: ignore[union-attr]
        sound = [
            tf.math.is_finite(loss) | (tf.math.is_inf(loss) & (is_huge | call.is_loss_narrow))
            for call, loss, _ in attempt.results
            if call.adapter is adapter
        ]
        parts = tf.nest.flatten(attempt.batch, expand_composites=True)
        if floats := [part for part in parts if tf.is_tensor(part) and part.dtype.is_floating]:
            # Every batch may hold a NaN on purpose, as a label that the loss masks.
            sound.append(all_finite(floats) | (self.sums.skipped_in_a_row() > _SKIPS_BLAMED_ON_DATA))
        return tf.reduce_all(sound)

    def _commit(self, attempt: Attempt) -> None:
        if self.counting == "never":
            self.global_step.assign_add(1)
        for hook in self.hooks.after_update:
            hook(self.global_step.read_value())
        if not self._averages_at_once:
            for adapter in self._adapters:
                adapter.averages.update(self.shortcuts.blends)
        by_name: dict[str, list[tf.Tensor]] = {}
        for call, loss, _ in attempt.results:
            by_name.setdefault(call.name, []).append(loss)
        losses = {name: tf.add_n(group) / len(group) for name, group in by_name.items()}
        named = [loss for name, loss in losses.items() if name]
        self.sums.add_applied(
            attempt.rows, tf.stack([tf.add_n([*losses.values()] or [0.0]), *named, *attempt.reported])
        )

    def _skip(self, attempt: Attempt) -> None:
        self.undo.restore(attempt.before)
        if self.counting != "always":
            self.global_step.assign_add(1)
        self.sums.add_skipped()


def _weighted(values: list[Gradient], share: tf.Tensor | None) -> list[Gradient]:
    return values if share is None else [scaled(value, share) for value in values]
