"""Finds the script's variables by name, so that a resume can have what the loop would only hand over later."""

import contextlib
import dis
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import keras_of
from stationkeep.data.host_stream import is_indexed

UNBOUND: Any = object()
_SELF = "the object"
# A larger dict is data, and not a holder of datasets or settings.
_MOST_MEMBERS, _DEEPEST, _MOST_NAMES = 64, 3, 5000


def public_variables(frame: types.FrameType) -> dict[str, Any]:
    return {name: value for name, value in (frame.f_globals | dict(frame.f_locals)).items() if name[0] != "_"}


class Names:
    """The variables that a frame sees as its loop begins, and their attributes and items, by name.

    Args:
        given: Further objects. Their names are preferred.
    """

    def __init__(self, frame: types.FrameType, given: dict[str, Any]) -> None:
        self.values = level = given | public_variables(frame)
        for _ in range(_DEEPEST):
            members = (
                (f"{name}.{key}", each) for name, value in level.items() for key, each in _members_of(value)
            )
            level = dict(itertools.islice(members, _MOST_NAMES))
            self.values = self.values | level
        # A `Sequence` has its hooks called again in a resumed run.
        holders = [vars(each) for each in self.values.values() if is_indexed(each)]
        repeated = set(map(id, tf.nest.flatten([given, holders])))
        arrays = {name: each for name, each in self.values.items() if type(each) is np.ndarray}
        self._samples = {name: _sample_of(each) for name, each in arrays.items() if id(each) not in repeated}

    def arrays_changed_in_place(self) -> list[str]:
        """Names the arrays that have changed since the loop began, but for those among the given objects."""
        return [name for name, sample in self._samples.items() if _sample_of(self.values[name]) != sample]

    def name_of(self, value: Any) -> str | None:
        return next((name for name, each in self.values.items() if each is value), None)


def _sample_of(array: np.ndarray) -> bytes:
    return array.flat[:: array.size // 256 + 1].tobytes()


def _members_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value)) if len(value) <= _MOST_MEMBERS else []
    if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value) or _is_a_librarys(value):
        return []
    members = (
        value if type(value) is dict else inspect.getattr_static(value, "__dict__", None) and vars(value)
    )
    is_small = isinstance(members, dict) and len(members) <= _MOST_MEMBERS
    return [(key, member) for key, member in members.items() if isinstance(key, str)] if is_small else []


def _is_a_librarys(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    return bool(keras_of(value, "Layer")) or package in ("tensorflow", "keras", "tf_keras", "stationkeep")


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)


class OuterVariables:
    """The variables that a function names outside itself, and the numbers that those and its `self` hold."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._owner, function = getattr(function, "__self__", None), getattr(function, "__func__", function)
        # A `tf.function` holds its object weakly, in this.
        if type(self._owner).__name__ == "TfMethodTarget":
            self._owner = self._owner.target  # type: ignore[union-attr]
        code = getattr(function, "__code__", None)
        self._globals: dict[str, Any] = getattr(function, "__globals__", {})
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True)) if code else {}
        self._names = list(dict.fromkeys([*_global_names(code), *self._cells])) if code else []
        self._attributes = set(code.co_names) if code else set()

    def _mapping_with(self, name: str) -> tuple[dict[str, Any], str]:
        """Returns the dict that holds a global variable, or a member such as "self.epoch", and its key there."""
        holder, _, key = name.partition(".")
        if not key:
            return self._globals, name
        value = self._owner if holder == _SELF else self._get(holder)
        return (value if type(value) is dict else getattr(value, "__dict__", {})), key

    def _get(self, name: str) -> Any:
        if name not in self._cells:
            mapping, key = self._mapping_with(name)
            return mapping.get(key, UNBOUND)
        try:
            return self._cells[name].cell_contents
        except ValueError:
            return UNBOUND

    def _set(self, name: str, value: Any) -> None:
        mapping, key = self._mapping_with(name)
        if self._get(name) is value:
            return
        if name in self._cells and value is UNBOUND:
            del self._cells[name].cell_contents
        elif name in self._cells:
            self._cells[name].cell_contents = value
        elif value is UNBOUND:
            del mapping[key]
        else:
            mapping[key] = value

    def read(self) -> dict[str, Any]:
        found = {name: self._get(name) for name in self._names}
        for name, holder in [*found.items(), (_SELF, self._owner)]:
            members = dict(_members_of(holder)) if not isinstance(holder, list | tuple) else {}
            if keras_of(holder, "Layer"):  # Its other attributes are Keras's own.
                members = {key: value for key, value in vars(holder).items() if key in self._attributes}
            found |= {
                f"{name}.{key}": each for key, each in members.items() if type(each) in (int, float, list)
            }
        return found

    @contextlib.contextmanager
    def bound(self, values: dict[str, Any]) -> Iterator[None]:
        """Gives the variables these values in the block. It then undoes what was counted, or appended to a list."""
        given = {
            name: value for name, value in values.items() if name.partition(".")[0] in (*self._names, _SELF)
        }
        before = self.read() | {name: self._get(name) for name in given}
        lengths = [(value, len(value)) for value in before.values() if type(value) is list]
        for name, value in given.items():
            self._set(name, value)
        try:
            yield
        finally:
            for name, value in before.items():
                if name in given or type(value) in (int, float):
                    self._set(name, value)
            for listed, length in lengths:
                del listed[length:]
