"""Guards the updates of a step that calls its optimizers itself."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat.diversion import Diversion
from stationkeep._compat.optimizers import takes_gradient_as_value
from stationkeep._compat.variables import plain
from stationkeep.engine.discovery import DryRuns
from stationkeep.engine.setup import Setup
from stationkeep.optimization.adapters import is_optimizer
from stationkeep.optimization.update import scaled


def optimizers_on(holders: Iterable[Any]) -> dict[str, Any]:
    """Those among the attributes of some objects, each once, by the attribute's name."""
    found: dict[str, Any] = {}
    for holder in holders:
        for name, value in list(vars(holder).items()):
            items = (
                value.values()
                if isinstance(value, dict)
                else value
                if isinstance(value, list | tuple)
                else [value]
            )
            for item in items if not name.startswith("_self_") else ():
                if is_optimizer(item) and not any(item is other for other in found.values()):
                    key = name.lstrip("_")
                    found[f"{key}_{len(found)}" if key in found else key] = item
    return found


class ForeignUpdates:
    """The setup starts with every optimizer that the step might call."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._diversion = Diversion([adapter.optimizer for adapter in setup.adapters.values()], self._receive)
        self.has_seen_losses = True

    def diverted(self) -> contextlib.AbstractContextManager[None]:
        return self._diversion.active()

    def _receive(self, optimizer: Any, pairs: list[Any], loss: Any, is_summed: bool) -> bool:
        setup = self._setup
        if not setup.scope.can_submit():
            return False
        [adapter] = (adapter for adapter in setup.adapters.values() if adapter.optimizer is optimizer)
        self.has_seen_losses &= loss is not None
        parts = [
            tf.reduce_sum(tf.cast(part, tf.float32))
            for part in tf.nest.flatten(0.0 if loss is None else loss)
        ]
        [loss] = adapter.unscale_gradients([tf.add_n(parts)])
        if (
            count := setup.replicas.count
        ) > 1:  # The step has divided by this, and the guard weights by rows.
            factor, loss = tf.constant(1.0 if is_summed else float(count)), loss * count
            pairs = [
                (g if g is None or takes_gradient_as_value(v) else scaled(g, factor), v) for g, v in pairs
            ]
        setup.scope.submit(setup.adapters, optimizer, pairs, loss)
        return True

    def keep_used_optimizers(self, dry_runs: DryRuns, warn: Callable[[str], None]) -> None:
        """Follows the dry run of the training step."""
        setup, calls = self._setup, dry_runs.calls
        used = {call.name: call.adapter for call in calls} or dict([next(iter(setup.adapters.items()))])
        setup.use_only(used)
        for call in calls if len(used) == 1 else ():
            call.name = ""
        guarded = {id(plain(variable)) for call in calls for variable in call.variables}
        if others := [
            v.name.partition(":")[0] for v in dry_runs.written if v.trainable and id(v) not in guarded
        ]:
            warn(
                f"The step changes {len(others)} trainable variables, such as {others[0]!r}, without an optimizer "
                "that is an attribute of the model, or with one inside a `tf.cond` or a `tf.function`. They are "
                "saved and rolled back, but a bad update of theirs is not skipped, and no hook in the step sees it."
            )
