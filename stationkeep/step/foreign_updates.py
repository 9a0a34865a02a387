"""Guards the updates of a step that calls its optimizers itself."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat.diversion import Diversion
from stationkeep._compat.layers import layers_in, legacy_seeds, set_legacy_seeds
from stationkeep._compat.optimizers import takes_gradient_as_value
from stationkeep._compat.variables import is_undistributed, plain
from stationkeep.optimization.adapters import is_optimizer
from stationkeep.optimization.update import scaled
from stationkeep.step.discovery import DryRuns
from stationkeep.step.setup import Setup

_OPTIMIZERS_COUNTER = re.compile(r"(^|/)iter(ation)?(:\d+)?$")


def optimizers_on(holders: Iterable[Any]) -> dict[str, Any]:
    """Returns the optimizers among the attributes of some objects, each once, by the attribute's name."""
    found: dict[str, Any] = {}
    for holder in holders:
        for name, value in list(vars(holder).items()):
            if name.startswith("_self_"):
                continue
            for item in _items_of(value):
                if is_optimizer(item) and not any(item is other for other in found.values()):
                    key = name.lstrip("_")
                    found[f"{key}_{len(found)}" if key in found else key] = item
    return found


def _items_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


class ForeignUpdates:
    """Leads a step's own optimizer calls to the guard. The setup starts with every optimizer that it might call."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._diversion = Diversion([adapter.optimizer for adapter in setup.adapters.values()], self._receive)
        self.has_seen_losses = True

    def diverted(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context to run the step in."""
        return self._diversion.active()

    def _receive(self, optimizer: Any, pairs: list[Any], loss: Any, is_summed: bool) -> bool:
        setup = self._setup
        if not setup.scope.can_submit():
            return False
        [adapter] = (adapter for adapter in setup.adapters.values() if adapter.optimizer is optimizer)
        has_loss = loss is not None
        self.has_seen_losses &= has_loss
        is_narrow = any(getattr(part, "dtype", None) == tf.float16 for part in tf.nest.flatten(loss))
        parts = [
            tf.reduce_sum(tf.cast(part, tf.float32))
            for part in tf.nest.flatten(0.0 if loss is None else loss)
        ]
        [loss] = adapter.loss_scale.unscale_gradients([tf.add_n(parts)])
        count = setup.replicas.count
        is_weighted = setup.scope.share is not None
        if is_weighted:  # The step has divided by the count, and the guard weights by rows.
            factor = tf.constant(1.0 if is_summed else float(count))
            loss *= count
            pairs = [
                (g if g is None or takes_gradient_as_value(v) else scaled(g, factor), v) for g, v in pairs
            ]
        is_summed &= not is_weighted
        keeps_call = is_summed or (count > 1 and adapter.has_own_apply)
        apply_own = functools.partial(adapter.apply_as_called, is_summed=is_summed) if keeps_call else None
        setup.scope.submit(
            setup.adapters,
            optimizer,
            pairs,
            loss,
            has_loss=has_loss,
            apply_own=apply_own,
            is_summed=is_summed,
            is_loss_narrow=is_narrow,
            moves_averages=True,
        )
        return True

    def dry_run(self, dry_runs: DryRuns, train: Callable[[Any], Any]) -> None:
        """Makes the training step's dry run.

        The seeds of tf_keras's layers count traces. They are left at those of the trace that another loop would run:
        its second if the first has made variables, such as the slots, and otherwise its first.
        """
        layers = layers_in(tf.nest.flatten(self._setup.model))
        seeds: list[Any] = []
        self.has_seen_losses = True
        dry_runs.run(train, "train", on_trace=lambda: seeds.append(legacy_seeds(layers)))
        makes_variables = len(seeds) > 1 or not all(call.adapter.is_built for call in dry_runs.calls)
        if len(seeds) > makes_variables:
            set_legacy_seeds(seeds[makes_variables])

    def unguarded(self, dry_runs: DryRuns) -> list[str]:
        """Names the trainable variables that the step changes by other means."""
        guarded = {id(plain(variable)) for call in dry_runs.calls for variable in call.variables}
        others = [v for v in dry_runs.written if v.trainable and id(v) not in guarded]
        # TensorFlow keeps a step's collectives in order with plain variables of its own.
        return [
            v.name.partition(":")[0]
            for v in others
            if self._setup.replicas.count == 1 or not is_undistributed(v)
        ]

    def hides_an_update(self, dry_runs: DryRuns) -> bool:
        """Returns whether an optimizer has changed weights out of the guard's sight."""
        has_counter = any(_OPTIMIZERS_COUNTER.search(variable.name) for variable in dry_runs.written)
        return has_counter and bool(self.unguarded(dry_runs))

    def keep_used_optimizers(self, dry_runs: DryRuns, warn: Callable[[str], None]) -> None:
        """Drops the optimizers that the dry run has not called, and warns of updates that cannot be guarded."""
        setup, calls = self._setup, dry_runs.calls
        used = {call.name: call.adapter for call in calls} or dict([next(iter(setup.adapters.items()))])
        setup.use_only(used)
        if len(used) == 1:
            for call in calls:
                call.name = ""
        if others := self.unguarded(dry_runs):
            warn(
                f"The step changes {len(others)} trainable variables, such as {others[0]!r}, without an optimizer "
                "that is an attribute of the model or runner, or with one inside a `tf.cond` or a `tf.function`. "
                "They are saved and rolled back, but a bad update of theirs is not skipped, and no hook sees it."
            )
