"""Tracks the variables that a restore overwrites: learning rates, frozen weights and trainable weights."""

import functools
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import copies
from stationkeep.checkpoints.description import Setting, Settings
from stationkeep.checkpoints.files.bundles import Bundle
from stationkeep.checkpoints.files.digests import digest
from stationkeep.checkpoints.objects import provenance
from stationkeep.optimization.adapters import Adapter
from stationkeep.session.experiment.digests import code
from stationkeep.session.experiment.digests.weights import RANDOM_DRAW, Weights, seed_of_draws

SEED = "the seed of the weights that do not train"


class SavedValues:
    """Tells whether a checkpoint holds a value. It reads only the tensors with that value's shape and dtype."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._digest_of = functools.cache(lambda key: digest(bundle.read([key])[0]))

    def include(self, value: tf.Tensor, word: str = "") -> bool:
        """Returns whether `value` equals a saved tensor whose key contains `word`."""
        shapes, dtypes = self._bundle.shapes, self._bundle.dtypes
        own = digest(value)
        keys = (
            key for key in shapes if word in key and (shapes[key], dtypes[key]) == (value.shape, value.dtype)
        )
        return any(self._digest_of(key) == own for key in keys)


class HeldVariables:
    """The variables whose values the code sets, such as learning rates and frozen weights.

    A value that an earlier run has left in such a variable does not count as a change of the code.
    """

    def __init__(self, variables: dict[str, tf.Variable], models: Any, directory: str) -> None:
        self.variables = variables
        self._weights = Weights(models)
        self._directory = directory
        self.settings: Settings = {}
        # The values that the code asks for, kept until it is known which of them a checkpoint disagrees with.
        self.asked: dict[str, tf.Tensor] = {}
        # The names of the variables that still hold what an earlier call left in them.
        self.remembered: set[str] = set()

    def look(self, trained: Collection[Hashable]) -> None:
        """Reads the values that the code asks for now. `trained` holds the digests of the trainable weights."""
        self.asked, self.settings, self.remembered = {}, {}, set()
        for name, variable in self.variables.items():
            value = provenance.value_of(variable)
            left = provenance.records_of(variable).get(self._directory)
            if left and left.setting and left.digest == digest(value):
                self.settings[name] = left.setting
                self.asked[name] = value if left.asked is None else left.asked
                self.remembered.add(name)
            else:
                # A target network, for example, starts as a copy of trainable weights.
                is_copy = bool(value.shape.rank) and digest(value) in trained
                self.settings[name] = self._weights.setting_of(variable, value, is_copy)
                self.asked[name] = value
        if any(RANDOM_DRAW in each.digests for each in self.settings.values()) and (seed := seed_of_draws()):
            self.settings[SEED] = seed

    def keep_only(self, names: Iterable[str]) -> None:
        """Drops the values of the weights not in `names`, since a kept value costs a copy when its variable changes."""
        wanted = set(names)
        self.asked = {
            name: value
            for name, value in self.asked.items()
            if name in wanted or SEED in wanted or not value.shape.rank
        }

    def apply(self, name: str) -> None:
        for copy in copies(self.variables[name]):
            copy.assign(self.asked[name])

    def overridden_among(self, names: set[str]) -> list[str]:
        """Returns the variables among `names` that no longer hold the value that the code asks for."""
        return [
            name
            for name in self.asked
            if (name in names or (SEED in names and self.asked[name].shape.rank))
            and not self.has_asked_value(name)
        ]

    def has_asked_value(self, name: str) -> bool:
        if name not in self.asked:
            return False
        return digest(provenance.value_of(self.variables[name])) == digest(self.asked[name])

    def note_left(self) -> None:
        for name, variable in self.variables.items():
            now = digest(provenance.value_of(variable))
            left = provenance.Left(now, setting=self.settings.get(name), asked=self.asked.get(name))
            provenance.note(variable, self._directory, left)

    def forget(self) -> None:
        for variable in self.variables.values():
            provenance.records_of(variable).pop(self._directory, None)


class TrainedVariables:
    """Tells where the values of the trainable weights came from.

    Args:
        adapters: The optimizers, whose moving averages may have been swapped into the weights.
    """

    def __init__(self, variables: list[tf.Variable], adapters: list[Adapter], directory: str) -> None:
        self._variables, self._adapters, self._directory = variables, adapters, directory
        self.at_start: list[Hashable] = []

    def look(self) -> None:
        self.at_start = [digest(provenance.value_of(variable)) for variable in self._variables]

    def _latest(self) -> list[tuple[str, provenance.Left]]:
        """Returns each variable's latest record, if it has one, or an empty list if any has changed since."""
        latest = [
            (*record, now)
            for variable, now in zip(self._variables, self.at_start, strict=True)
            for record in list(provenance.records_of(variable).items())[-1:]
        ]
        if not all(left.digest == now for _, left, now in latest):
            return []
        return [(path, left) for path, left, _ in latest]

    def are_saved_somewhere(self) -> bool:
        return bool(self._latest())

    def start(self) -> Setting | None:
        """Describes the weights, if they are the result of a run in another directory, such as an earlier phase."""
        runs = [
            (path, left) for path, left in self._latest() if path != self._directory and not left.is_loaded
        ]
        if not runs:
            return None
        return Setting("the result of another run", (code.digest([left.digest for _, left in runs]),))

    def have_changed_since_left(self, saved: SavedValues) -> bool:
        for variable, now in zip(self._variables, self.at_start, strict=True):
            left = provenance.records_of(variable).get(self._directory)
            if (
                left
                and now not in {left.digest, *left.known}
                and not saved.include(provenance.value_of(variable))
            ):
                return True
        return False

    def note_left(self) -> None:
        for variable, at_start in zip(self._variables, self.at_start, strict=True):
            earlier = provenance.records_of(variable).get(self._directory)
            kept = (average for adapter in self._adapters for average in adapter.averages.of(variable))
            averages = (digest(provenance.value_of(each)) for each in kept)
            known = frozenset({at_start, *averages, *(earlier.known if earlier else ())})
            left = provenance.Left(digest(provenance.value_of(variable)), known)
            provenance.note(variable, self._directory, left)

    def forget(self) -> None:
        for variable in self._variables:
            provenance.records_of(variable).pop(self._directory, None)
