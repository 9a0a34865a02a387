"""One training step, in the graph: guard, update, mask, average. A step that is skipped leaves no trace."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from stationkeep._compat.optimizers import takes_gradient_as_value
from stationkeep._compat.tracing import is_traced_for_xla
from stationkeep._compat.variables import copies, plain
from stationkeep.distribute.replicas import Replicas, Shards, when
from stationkeep.optimization.adapters import Adapter
from stationkeep.optimization.averages import Blends
from stationkeep.optimization.update import Gradient, Update, all_finite, each_row_once, scaled, total_of
from stationkeep.optimization.variables import Undo
from stationkeep.step.protocol import Hooks
from stationkeep.step.sums import LoopSums

_SCALE_THAT_OVERFLOWS_FLOAT32, _SKIPS_BLAMED_ON_DATA = 2.0**64, 16


@dataclasses.dataclass
class Call:
    """One `apply_gradients` call of a step."""

    name: str
    adapter: Adapter
    variables: list[Any]
    # False if its loss is a stand-in, since the step has not shown the real one.
    has_loss: bool = True
    # Makes the update from one replica's gradients, where that differs from one with their sum.
    apply_own: Callable[[list[Any]], None] | None = None
    # Whether each replica's gradients are the sum already.
    is_summed: bool = False
    # Whether its loss was scaled in 16 bits, so that the loss itself may overflow.
    is_loss_narrow: bool = False
    # All the variables that it was given, with or without a gradient. Keras builds the optimizer for these.
    offered: list[Any] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Shortcuts:
    """Cheaper ways for what an update leaves mostly untouched."""

    blends: Blends = dataclasses.field(default_factory=dict)
    # By the id of a weight: given its gradient, a context for its update.
    around_update: Mapping[int, Callable[[Gradient], contextlib.AbstractContextManager[None]]] = (
        dataclasses.field(default_factory=dict)
    )


class ReplicaScope:
    """What the replicas that are being traced know."""

    # Its fraction of the rows; None if it is the only replica.
    share: tf.Tensor | None = None
    # What `apply_gradients` hands its call, gradients and loss to; None outside a step.
    receive: Callable[[Call, list[Gradient], tf.Tensor], None] | None = None
    graph: tf.Graph | None = None

    def __init__(self, *, dense_gradients: bool, sums_rows: bool) -> None:
        self._dense_gradients, self._sums_rows = dense_gradients, sums_rows

    @contextlib.contextmanager
    def entered(self, share: Any, receive: Any = None) -> Iterator[None]:
        outer = self.share, self.receive, self.graph
        self.share, self.receive, self.graph = share, receive, tf.compat.v1.get_default_graph()
        try:
            yield
        finally:
            self.share, self.receive, self.graph = outer

    def can_submit(self) -> bool:
        return self.receive is not None and tf.compat.v1.get_default_graph() is self.graph

    def submit(
        self, adapters: dict[str, Adapter], optimizer: Any, pairs: Iterable[Any], loss: Any, **details: Any
    ) -> None:
        """`details` are further fields of the `Call`."""
        if self.receive is None:
            raise RuntimeError(
                "`apply_gradients` can only be called from `train_step`, while the trainer runs it."
            )
        if not self.can_submit():
            raise RuntimeError(
                "`apply_gradients` was called inside a `tf.function`, or a condition or loop on a tensor. Call it "
                "from `train_step` itself, the same number of times at every step, so that the step can be undone."
            )
        name = next((key for key, adapter in adapters.items() if adapter.optimizer is optimizer), None)
        if name is None:
            raise ValueError(
                "`apply_gradients` was given an optimizer that is not the trainer's, so its state would not be "
                f"saved. Pass them all, as in `optimizer={{'generator': ..., 'critic': ...}}`. Received: {optimizer!r}"
            )
        pairs = list(pairs)
        details["offered"] = [variable for _, variable in pairs]
        pairs = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
        if not pairs:
            raise ValueError(
                "No variable has a gradient: the model is frozen, or the loss does not depend on it."
            )
        gradients, variables = map(list, zip(*pairs, strict=True))
        # Under XLA, summing a table's rows would give other shapes at each step.
        if self._dense_gradients or (self._sums_rows and is_traced_for_xla()):
            gradients = list(map(tf.convert_to_tensor, gradients))
        elif self._sums_rows and adapters[name].keras.__name__ == "keras":
            # It would square a repeated row's parts one by one, and so differ from the dense update.
            gradients = list(map(each_row_once, gradients))
        if adapters[name].expects_scaled_gradients:
            unscaled = adapters[name].unscale_gradients(gradients)
            rows = zip(variables, gradients, unscaled, strict=True)
            gradients = [given if takes_gradient_as_value(v) else own for v, given, own in rows]
        self.receive(
            Call(name, adapters[name], variables, **details),
            gradients,
            tf.reduce_mean(tf.cast(loss, tf.float32)),
        )


class PerThreadScope(ReplicaScope, threading.local):
    """Each replica has a thread of its own, and so a share of its own."""


def reported_scalars(returned: Any) -> dict[str, tf.Tensor]:
    """What a `train_step` adds to the output."""
    items = returned.items() if isinstance(returned, Mapping) else ()
    return {str(name): tf.reduce_mean(tf.cast(value, tf.float32)) for name, value in items}


def scalar_names(calls: list[Call], reported: Iterable[str]) -> list[str]:
    """The names of a step's scalars, in the order that `GuardedStep` sums them."""
    return [
        "training_loss",
        *dict.fromkeys(f"training_loss/{call.name}" for call in calls if call.name),
        *reported,
    ]


@dataclasses.dataclass
class Attempt:
    """The step being traced, and what its updates have come to."""

    # What `GuardedStep.undo` read before it.
    before: list[tf.Tensor]
    rows: tf.Tensor
    reported: list[tf.Tensor] = dataclasses.field(default_factory=list)
    # For each call, its loss and whether that and its gradients were finite.
    results: list[tuple[Call, tf.Tensor, tf.Tensor]] = dataclasses.field(default_factory=list)
    # 1 or 0. An int32 that a branch returns is in the host's memory, so to branch on it again costs no wait.
    applied: tf.Tensor | None = None
    has_ended: bool = False
    # The batch, where one replica has all of it.
    batch: Any = None


class GuardedStep:
    """Runs in cross-replica context, where a branch can hold a whole update.

    Args:
        step: The replica's step, from a batch to what it reports.
        calls: Its `apply_gradients` calls, in order.
        state: What a forward pass changes.
        ends_with_update: Nothing in `step` follows its one call.
        advances_step: As in `Step`.
        is_foreign: As in `Setup`.
    """

    def __init__(
        self,
        step: Callable[[Any], Any],
        calls: list[Call],
        state: list[tf.Variable],
        scope: ReplicaScope,
        replicas: Replicas,
        global_step: tf.Variable,
        sums: LoopSums,
        *,
        ends_with_update: bool,
        advances_step: str,
        is_foreign: bool,
    ) -> None:
        self._advances_step, self._is_foreign = advances_step, is_foreign
        self.step, self.calls, self.state, self.scope, self.replicas = step, calls, state, scope, replicas
        self.hooks, self.shortcuts = Hooks(), Shortcuts()
        # In the branch of a skip, it gets whether the sums were finite, and whether this worker's terms were.
        self.note_refusal: Callable[[tf.Tensor, tf.Tensor], None] | None = None
        self.global_step, self.sums, self._ends_with_update = global_step, sums, ends_with_update
        self._adapters = list({call.name: call.adapter for call in calls}.values())
        # Each update is applied at once, so that the next one sees it. So all but the last may have to be undone.
        self.undo = Undo([*state, *(v for call in calls[:-1] for v in _changed_by(call))])

    def __call__(self, shards: Shards) -> tf.Tensor:
        """Returns 1 if the step was skipped, and else 0."""
        with tf.control_dependencies(
            shards.drawn
        ):  # Writes follow these reads, so a failed draw changes nothing.
            attempt = Attempt(self.undo.read(), shards.total_rows)
            attempt.batch = shards.batches if self.replicas.count == 1 else None
            if self._advances_step == "always":
                for copy in copies(self.global_step):
                    copy.read_value()

        def receive(call: Call, gradients: list[Gradient], loss: tf.Tensor) -> None:
            def across_replicas(_: Any, values: list[Any]) -> None:
                with self.scope.entered(None):  # The optimizer's own call must not come back here.
                    self.update(attempt, call, values, ends_step=self._ends_with_update)

            values = _weighted([loss, *gradients], self.scope.share)
            tf.distribute.get_replica_context().merge_call(across_replicas, (values,))

        def on_replica(batch: Any, share: Any) -> list[Gradient]:
            with self.scope.entered(share, receive):
                return _weighted(list(reported_scalars(self.step(batch)).values()), share)

        attempt.reported = self.totals(self.replicas.run(on_replica, shards, self.state))
        return self.finish(attempt)

    @property
    def _averages_at_once(self) -> bool:
        """As the optimizer's own call would, while each weight is in the cache, unless a mask has to come first."""
        return self._is_foreign and len(self.calls) == 1 and not self.hooks.after_update

    def totals(self, values: list[Any]) -> list[tf.Tensor]:
        return [self.replicas.one_copy(value) for value in self.replicas.summed(values)] if values else []

    def update(self, attempt: Attempt, call: Call, values: list[Any], *, ends_step: bool) -> None:
        """Applies one call's update, if it and all before it are sound.

        Args:
            values: Its loss, then its gradients.
            ends_step: Does so in the same branch, so that no weight's mask and average wait for another's update.
        """
        summed = self._summed(call, values)
        loss, *gradients = local = [self.replicas.one_copy(value) for value in summed]

        def apply(changed: list[Any] | None = None) -> tf.Tensor:
            apply_pairs, given = call.adapter.apply, changed or summed[1:]
            if call.apply_own and not changed:
                apply_pairs, given = call.apply_own, values[1:]  # type: ignore[assignment]
            with contextlib.ExitStack() as stack:
                for index, variable in enumerate(call.variables):
                    if around := self.shortcuts.around_update.get(id(plain(variable))):
                        stack.enter_context(around(given[index]))
                self.replicas.strategy.run(
                    lambda own: apply_pairs(list(zip(own, call.variables, strict=True))), (given,)
                )
            if self._averages_at_once:
                call.adapter.update_averages(self.shortcuts.blends)
            if ends_step:
                self._commit(attempt)
            return tf.constant(1)

        def refuse() -> tf.Tensor:
            if self.note_refusal:
                own = [part for value in values for part in self.replicas.local_parts(value)]
                self.note_refusal(finite, all_finite(own))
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
        attempt.applied, attempt.has_ended = tf.cond(is_sound, judge, refuse), ends_step

    def _summed(self, call: Call, values: list[Any]) -> list[Any]:
        """The loss and the gradients; or in their place, if nothing needs them, one number that shows a NaN."""
        replicas = self.replicas
        if call.is_summed:
            return [*replicas.summed(values[:1]), *values[1:]]
        if call.apply_own and not self.hooks.before_update:
            return replicas.summed([values[0], replicas.strategy.run(total_of, (values[1:],))])
        return replicas.summed(values)

    def finish(self, attempt: Attempt) -> tf.Tensor:
        """Returns as `__call__` does."""
        if [call.name for call, _, _ in attempt.results] != [call.name for call in self.calls]:
            raise RuntimeError("`train_step` must make the same `apply_gradients` calls at every step.")
        if attempt.applied is None:
            self._commit(attempt)
        elif not attempt.has_ended:
            when(attempt.applied > 0, lambda: self._commit(attempt), lambda: self._skip(attempt))
        for adapter in self._adapters:
            if adapter.dynamic_scale is not None:
                own = [finite for call, _, finite in attempt.results if call.adapter is adapter]
                adapter.update_loss_scale(tf.reduce_all(own), self._may_be_overflow(attempt, adapter))
        return tf.constant(0) if attempt.applied is None else 1 - attempt.applied

    def _may_be_overflow(self, attempt: Attempt, adapter: Adapter) -> tf.Tensor:
        """A lower scale mends neither a loss that is not finite by itself, nor a NaN in the batch."""
        is_huge = adapter.dynamic_scale.read_value() > _SCALE_THAT_OVERFLOWS_FLOAT32  # type: ignore[union-attr]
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
        if self._advances_step == "never":
            self.global_step.assign_add(1)
        for hook in self.hooks.after_update:
            hook(self.global_step.read_value())
        for adapter in () if self._averages_at_once else self._adapters:
            adapter.update_averages(self.shortcuts.blends)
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
        if self._advances_step != "always":
            self.global_step.assign_add(1)
        self.sums.add_skipped()


def _weighted(values: list[Gradient], share: tf.Tensor | None) -> list[Gradient]:
    return values if share is None else [scaled(value, share) for value in values]


def _changed_by(call: Call) -> list[tf.Variable]:
    weights = [plain(variable) for variable in call.variables]
    averages = {id(average) for weight in weights for average in call.adapter.averages_of(weight)}
    return weights + [variable for variable in call.adapter.variables() if id(variable) not in averages]
