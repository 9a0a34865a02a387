"""Saves and restores the attributes that a Keras callback changes as it runs."""

import contextlib
import dataclasses
import math
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from stationkeep._compat.callback_model import attributes_set_at_each_start
from stationkeep._compat.variables import is_variable, plain
from stationkeep.actions import state as store
from stationkeep.checkpoints.objects.graph import read

# An attribute of more numbers than this, such as a callback's own data, is too large to copy as training begins.
_MOST_NUMBERS_COPIED = 4 << 20
_KEY = "memory"


@dataclasses.dataclass
class _Look:
    """The current value of an attribute. Its variables, arrays and tensors are the callback's own, not copies."""

    structure: Any
    numbers: list[Any]

    def digest(self) -> tuple[str, list[Any]]:
        # The structure is compared as text, in which a NaN equals itself.
        return repr(self.structure), list(map(_checksum, self.numbers))

    def fits(self, shapes: set[tuple[int, ...]]) -> bool:
        """Returns whether the attribute holds arrays, and each of them has one of the `shapes`."""
        return bool(self.numbers) and all(tuple(each.shape) in shapes for each in self.numbers)


def _checksum(value: Any) -> Any:
    if isinstance(value, np.memmap):  # It may be larger than the memory.
        return id(value)
    array = np.asarray(read(plain(value)) if is_variable(value) else value)
    content: Any = repr(array.tolist()).encode() if array.dtype == object else array.ravel("K").view(np.uint8)
    return array.shape, zlib.crc32(content)


def _saved(name: str, value: Any) -> list[Any]:
    tensors: store.Tensors = {}
    return [store.encode(value, name, tensors), tensors]


class CallbackMemory:
    """Keeps a callback's attributes in an action's `state`.

    Only what a hook has changed is saved, so that a setting such as `patience` can be edited between runs.

    Attributes:
        run_variables: The variables of the model and the optimizer, which checkpoints hold anyway.
    """

    def __init__(self, callback: Any) -> None:
        self._attributes = vars(callback)
        self._name = type(callback).__name__
        self._ignored = {"model", "_model", *attributes_set_at_each_start(callback)}
        self.run_variables: list[Any] = []
        # Each attribute as `on_train_begin` left it. These need no saving, since a resume calls that hook again.
        self._digests: dict[str, Any] = {}
        self._originals: dict[str, list[Any]] = {}
        self._changed: set[str] = set()

    def _looks(self, attributes: dict[str, Any]) -> Iterator[tuple[str, _Look]]:
        """Yields the attributes that can be saved, except those that only refer to the run's own variables."""
        known = {id(plain(variable)) for variable in self.run_variables}
        for name in sorted(attributes.keys() - self._ignored):
            found: store.Tensors = {}
            try:
                look = _Look(store.encode(attributes[name], name, found, lambda own: own), [*found.values()])
            except (TypeError, RecursionError):
                continue
            is_runs = [is_variable(each) and id(plain(each)) in known for each in look.numbers]
            if not (all(is_runs) if is_runs else store.is_module(attributes[name])):
                yield name, look

    @contextlib.contextmanager
    def beginning(self) -> Iterator[None]:
        """Wraps the call of `on_train_begin`, and notes the attributes that the hook leaves.

        Copies that the hook makes of the weights count as changed, since a resumed run would copy other weights.
        """
        shapes = {tuple(each.shape) for each in self.run_variables}
        # Only these are compared afterwards, so a callback's own data need not be hashed twice.
        before = {name: look.digest() for name, look in self._looks(self._attributes) if look.fits(shapes)}
        yield
        self._digests = {}
        self._originals = {}
        for name, look in self._looks(self._attributes):
            value = self._attributes[name]
            self._digests[name] = look.digest()
            has_variables = any(map(is_variable, look.numbers)) and not store.is_module(value)
            if has_variables or (look.fits(shapes) and self._digests[name] != before.get(name)):
                self._changed.add(name)
            elif sum(math.prod(each.shape) for each in look.numbers) <= _MOST_NUMBERS_COPIED:
                self._originals[name] = _saved(name, value)

    def _is_changed(self, name: str, look: _Look) -> bool:
        return name in self._changed or look.digest() != self._digests.get(name)

    def record(self, state: dict[str, Any]) -> None:
        """Puts into `state` whatever has changed since the training began."""
        names = [name for name, look in self._looks(self._attributes) if self._is_changed(name, look)]
        self._changed.update(names)
        state[_KEY] = {name: _saved(name, self._attributes[name]) for name in names}

    def changed_json(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Returns a `state` of the changed attributes that are plain JSON, from an earlier copy of the attributes."""
        looks = ((name, look) for name, look in self._looks(attributes) if not look.numbers)
        return {_KEY: {name: [look.structure, {}] for name, look in looks if self._is_changed(name, look)}}

    def recall(self, state: dict[str, Any]) -> None:
        """Restores the attributes that `state` holds, and resets the others to their values when training began."""
        saved = state[_KEY] = _of_format_1(state) | state.get(_KEY, {})
        looks = [(name, look) for name, look in self._looks(self._attributes) if name not in saved]
        undone = {
            name: self._originals[name]
            for name, look in looks
            if name in self._originals and self._is_changed(name, look)
        }
        for name, _ in looks:
            if name in self._changed and name not in self._digests:
                del self._attributes[name]
        self._changed |= saved.keys()
        for name, (structure, tensors) in (undone | saved).items():
            try:
                self._attributes[name] = store.decode(structure, self._attributes.get(name), tensors)
            except ValueError as error:
                warnings.warn(f"An attribute of {self._name} is not restored: {error}", stacklevel=2)


def _of_format_1(state: dict[str, Any]) -> dict[str, list[Any]]:
    """Removes the entries of checkpoint format 1 from `state`, and returns them in the current layout.

    That format kept JSON values, lists of weights and variables under three separate keys.
    """
    weights = {name: [np.asarray(w.numpy()) for w in each] for name, each in state.pop("weights", {}).items()}
    values = state.pop("attributes", {}) | weights | state.pop("variables", {})
    return {name: _saved(name, value) for name, value in values.items()}
