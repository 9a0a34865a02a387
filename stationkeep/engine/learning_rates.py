"""Notices when a restore overrides a learning rate that was changed in the code."""

import math
from collections.abc import Callable
from typing import Any

from stationkeep.checkpoints.extras import Extras, Saveable
from stationkeep.optimization.adapters import rate_holders_in


class LearningRates(Saveable):
    """A checkpoint records the rate that the code asked for, since actions may have moved the real one."""

    def __init__(
        self, optimizers: list[Any], warn: Callable[[str], None], cure: str, *, applies: bool = False
    ) -> None:
        self._applies = applies
        # A legacy optimizer keeps its other settings in variables too, which a restore overwrites.
        hypers = (v for adapter in rate_holders_in(optimizers) for v in adapter.other_hyperparameters())
        self._others = [(variable, float(variable.numpy())) for variable in hypers]
        variables = (adapter.learning_rate_variable for adapter in rate_holders_in(optimizers))
        self._variables = list({id(v): v for v in variables if v is not None}.values())
        self._warn, self._cure, self._warns = warn, cure, True
        self._asked = self._last_seen = self._current()
        # What the code asked for when the run was saved. It stays on record until the new rate is applied.
        self._recorded, self._has_restored = self._asked, False

    def _current(self) -> list[float]:
        return [float(variable.numpy()) for variable in self._variables]

    def setting_of(self, variable: Any) -> float:
        """What the code asks for. A rate that training has left in the variable is not a new wish."""
        index = list(map(id, self._variables)).index(id(variable))
        return (self._recorded if self._has_restored else self._asked)[index]

    def note_changes(self, *, warns: bool) -> None:
        """Takes a rate that was assigned between two calls as the one that the code asks for."""
        self._warns, self._has_restored = warns, False
        rates = zip(self._current(), self._last_seen, self._asked, strict=True)
        self._asked = [asked if now == seen else now for now, seen, asked in rates]

    def save_to(self, extras: Extras) -> None:
        self._last_seen = self._current()
        rates = zip(self._last_seen, self._asked, self._recorded, strict=True)
        self._recorded = [asked if now == asked else recorded for now, asked, recorded in rates]
        extras.values["learning_rates"] = self._recorded
        if self._others:
            extras.values["hyperparameters"] = [asked for _, asked in self._others]

    def restore_from(self, extras: Extras) -> None:
        self._last_seen = self._current()
        recorded = extras.values.get("learning_rates", ())
        self._recorded = recorded if len(recorded) == len(self._variables) else self._last_seen
        self._recorded, self._has_restored = list(self._recorded), True
        rates = zip(self._asked, self._recorded, self._last_seen, strict=True)
        for index, (asked, before, restored) in enumerate(rates):
            if any(math.isclose(asked, rate, rel_tol=1e-6) for rate in (before, restored)):
                continue
            if self._applies:
                self._variables[index].assign(asked)
                self._recorded[index] = self._last_seen[index] = asked
            elif self._warns:
                self._warn(
                    f"The checkpoint's learning rate, {restored:.6g}, overrides the {asked:.6g} that the code "
                    f"asks for. To apply the new one, {self._cure.format(rate=f'{asked:.6g}')}."
                )
        saved = extras.values.get("hyperparameters", ())
        for (variable, asked), before in zip(self._others, saved, strict=False) if self._applies else ():
            if asked != before:
                variable.assign(asked)
