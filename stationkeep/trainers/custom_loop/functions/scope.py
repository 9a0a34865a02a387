"""Finds the script's variables by name, so that a resume can have what the loop would only hand over later."""

import contextlib
import dis
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from stationkeep._compat.layers import keras_of

UNBOUND: Any = object()
# A larger dict is data, and not a holder of datasets or settings.
_MOST_MEMBERS = 64


class Names:
    """The variables that a frame sees as its loop begins, and their attributes and items, by name.

    Args:
        given: Further objects. Their names are preferred.
    """

    def __init__(self, frame: types.FrameType, given: dict[str, Any]) -> None:
        own = {
            name: value for name, value in (frame.f_globals | dict(frame.f_locals)).items() if name[0] != "_"
        }
        self.values = given | own
        for name, value in list(self.values.items()):
            self.values |= {f"{name}.{key}": member for key, member in _members_of(value)}

    def name_of(self, value: Any) -> str | None:
        return next((name for name, each in self.values.items() if each is value), None)


def _members_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value)) if len(value) <= _MOST_MEMBERS else []
    if inspect.ismodule(value) or inspect.isclass(value) or keras_of(value, "Layer"):
        return []
    members = (
        value if type(value) is dict else inspect.getattr_static(value, "__dict__", None) and vars(value)
    )
    is_small = isinstance(members, dict) and len(members) <= _MOST_MEMBERS
    return [(key, member) for key, member in members.items() if isinstance(key, str)] if is_small else []


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)


class OuterVariables:
    """The global variables that a function names, and those of the functions around it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        function = getattr(function, "__func__", function)
        code = getattr(function, "__code__", None)
        self._globals: dict[str, Any] = getattr(function, "__globals__", {})
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True)) if code else {}
        self._names = list(dict.fromkeys([*_global_names(code), *self._cells])) if code else []

    def _get(self, name: str) -> Any:
        if name not in self._cells:
            return self._globals.get(name, UNBOUND)
        try:
            return self._cells[name].cell_contents
        except ValueError:
            return UNBOUND

    def _set(self, name: str, value: Any) -> None:
        if self._get(name) is value:
            return
        if name in self._cells and value is UNBOUND:
            del self._cells[name].cell_contents
        elif name in self._cells:
            self._cells[name].cell_contents = value
        elif value is UNBOUND:
            del self._globals[name]
        else:
            self._globals[name] = value

    def read(self) -> dict[str, Any]:
        return {name: self._get(name) for name in self._names}

    @contextlib.contextmanager
    def bound(self, values: dict[str, Any]) -> Iterator[None]:
        """Gives the variables these values in the block. It then undoes what was counted, or appended to a list."""
        before = self.read()
        lengths = [(value, len(value)) for value in before.values() if type(value) is list]
        for name in values.keys() & before.keys():
            self._set(name, values[name])
        try:
            yield
        finally:
            for name, value in before.items():
                if name in values or isinstance(value, int | float):
                    self._set(name, value)
            for listed, length in lengths:
                del listed[length:]
