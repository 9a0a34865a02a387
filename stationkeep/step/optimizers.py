"""Builds a run's optimizers and weight averages ahead of the first step, so that a restore finds every variable."""

import types
from typing import Any

from stationkeep._compat import layers
from stationkeep._compat.variables import copies, plain
from stationkeep.optimization.adapters import Adapter
from stationkeep.optimization.ema import follow_batch_norms
from stationkeep.optimization.finishing import go_on_from_live_weights
from stationkeep.step.calls import Call
from stationkeep.step.setup import Setup
from stationkeep.step.weight_copies import Pairs, build_and_find_copies, copy_weights


class BuiltOptimizers:
    """Builds what the user has not. Construct it in the strategy's scope.

    Args:
        holders: The models and other objects whose layers may be averaged.

    Attributes:
        new: The optimizers that were not built before.
        weight_copies: Each slot that starts as a copy of its weight, with that weight.
        idle_slots: The ids of the slots that a checkpoint may lack: those of weights that get no gradient, and
            those of BatchNorm's statistics.
    """

    def __init__(self, setup: Setup, calls: list[Call], holders: list[Any]) -> None:
        self._setup, self._holders = setup, holders
        self.new: list[Adapter] = []
        self.weight_copies: Pairs = []
        self.idle_slots: set[int] = set()
        self._with_new_averages: list[Adapter] = []
        for name, adapter in setup.adapters.items():
            self._build(adapter, [call for call in calls if call.name == name])

    def _build(self, adapter: Adapter, calls: list[Call]) -> None:
        trained = {id(variable): variable for call in calls for variable in call.variables}
        if not trained:  # A step may make all its updates out of the guard's sight.
            return
        offered = [variable for call in calls for variable in call.offered or call.variables]
        if not adapter.is_built:
            self.new.append(adapter)
        self.weight_copies += build_and_find_copies(adapter, offered)
        if idle := {id(plain(variable)) for variable in offered if id(variable) not in trained}:
            self.idle_slots |= {id(slot) for slot, owner in adapter.slot_owners() if id(owner) in idle}
        # Model Garden forgets to start its average inside a loss scale.
        ema = adapter.ema or adapter.garden
        if ema is not None and not ema.has_shadow_copy:
            ema.shadow_copy(self._as_model(trained))
            self._with_new_averages.append(adapter)
        elif adapter.ema is None and adapter.averages.built_in is not None:
            self._with_new_averages.append(adapter)
        if adapter.ema is not None:
            follow_batch_norms(adapter.ema, self._layers_of(trained))
            self.idle_slots |= set(map(id, adapter.averages.statistics_slots()))

    def _layers_of(self, trained: dict[int, Any]) -> list[Any]:
        """Returns the layers that belong to the optimizer which trains these weights."""
        found = layers.layers_in(self._holders)
        if len(self._setup.adapters) > 1:
            found = [layer for layer in found if any(id(w) in trained for w in layers.learned_weights(layer))]
        return found

    def _as_model(self, trained: dict[int, Any]) -> Any:
        """Returns a stand-in for a model, with one optimizer's weights and the statistics of their layers."""
        found = self._layers_of(trained)
        trainable = list(trained.values())
        weights = list(
            (trained | {id(weight): weight for layer in found for weight in layer.weights}).values()
        )
        return types.SimpleNamespace(
            trainable_weights=trainable, trainable_variables=trainable, weights=weights, variables=weights
        )

    def start_from_weights(self, *, even_the_users: bool = False) -> None:
        """Sets the averages, and other copies that an optimizer keeps, to the weights if no step has been taken.

        Where an earlier `fit` has ended with its averages, the model first gets its live weights back.

        Args:
            even_the_users: Also resets the averages that the user had started.
        """
        if int(self._setup.global_step.numpy()) != 0:
            return
        adapters = list(self._setup.adapters.values())
        for adapter in adapters:
            if adapter.ema is not None:
                go_on_from_live_weights(adapter.ema)
        for adapter in adapters if even_the_users else self._with_new_averages:
            adapter.averages.reset()
        if not any(copies(adapter.iterations)[0].numpy() for adapter in self.new):
            copy_weights(self.weight_copies)
