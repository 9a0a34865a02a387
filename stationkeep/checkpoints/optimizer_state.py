"""Restores an optimizer that has changed, by what each of its variables is for and not by its position."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import copies, plain
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.objects.graph import LiveGraph, read, variables_by_path
from stationkeep.checkpoints.objects.matching import Match
from stationkeep.optimization.adapters import Adapter

_KEY = "optimizer_state"


class OptimizerState:
    """Saves what each optimizer variable is for. Construct it before the first restore, to note the first values.

    Args:
        weight_copies: Each slot that starts as a copy of its weight, with that weight.
        idle_slots: The ids of the slots whose weights get no gradient. A checkpoint may lack them.
        adapts: Whether a checkpoint of another optimizer may be restored.
    """

    def __init__(
        self,
        adapters: dict[str, Adapter],
        checkpoint: tf.train.Checkpoint,
        weight_copies: list[tuple[tf.Variable, tf.Variable]],
        idle_slots: set[int],
        *,
        adapts: bool,
    ) -> None:
        paths = {id(plain(v)): path for path, v in variables_by_path(checkpoint).items()}
        self._adapts = adapts
        self._roles = {}
        for name, adapter in adapters.items():
            for role, owner, variable in adapter.roles():
                self._roles[f"{name}/{role}/{paths.get(id(owner), '')}"] = role, owner, variable
        self._copies = {id(slot) for slot, _ in weight_copies}
        self._idle = {label for label, (*_, variable) in self._roles.items() if id(variable) in idle_slots}
        # Any other slot is filled with one number, so that is all there is to keep.
        self._first = {
            label: read(variable) if owner is None else tf.reshape(read(variable), [-1])[:1]
            for label, (_, owner, variable) in self._roles.items()
            if adapts or label in self._idle
        }

    def save_to(self, extras: Extras, graph: LiveGraph) -> None:
        keys = {id(value.variable): value.keys[0] for value in graph.values.values()}
        extras.values[_KEY] = [
            [label, keys.get(id(variable))] for label, (*_, variable) in self._roles.items()
        ]

    def has_changed(self, extras: Extras) -> bool:
        """Returns whether to restore by role. Another order counts, since an ordinary restore goes by position."""
        is_other = _KEY in extras.values and [label for label, _ in extras.values[_KEY]] != [*self._roles]
        return is_other and (self._adapts or self._lacks_only_idle_slots(extras))

    def _lacks_only_idle_slots(self, extras: Extras) -> bool:
        saved = {label for label, _ in extras.values[_KEY]}
        return saved < self._roles.keys() and self._roles.keys() - saved <= self._idle

    def restore(self, match: Match, extras: Extras, warn: Callable[[str], None]) -> None:
        """Restores the optimizers' variables, after the weights have been restored."""
        keys = dict(extras.values[_KEY])
        fresh = 0
        for label, (role, owner, variable) in self._roles.items():
            key: Any = keys.get(label)
            if key in match.bundle.shapes and variable.shape.is_compatible_with(match.bundle.shapes[key]):
                [value] = match.bundle.read([key])
            else:
                fresh += 1
                value = (
                    read(owner)
                    if "average" in role or id(variable) in self._copies
                    else tf.broadcast_to(self._first[label], variable.shape)
                )
            for copy in copies(variable):
                copy.assign(tf.cast(value, variable.dtype))
        if self._lacks_only_idle_slots(extras):
            return
        warn(
            f"The optimizer has changed since {match.bundle.prefix}. Of its {len(self._roles)} variables, {fresh} "
            "start fresh, and the others are restored."
        )
