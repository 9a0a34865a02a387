"""Converts users' values for a log, a chart or a terminal."""

import numbers
import os
from collections.abc import Container, Iterator, Mapping
from typing import Any

_ALREADY_PLAIN = frozenset({int, float, str, bool, type(None)})
# An action that adds a batch of images to its output must not fill the disk.
_LARGEST_ARRAY = 10_000


def plain(value: Any, _enclosing: tuple[int, ...] = ()) -> Any:
    """Returns a copy of any value in JSON's types, with its floats left as they are. It never raises."""
    if type(value) in _ALREADY_PLAIN:
        return value
    if id(value) in _enclosing:
        return "..."
    try:
        return _convert(value, (*_enclosing, id(value)))
    except Exception:  # A symbolic tensor, or an object whose `repr` is broken.
        return f"<{type(value).__name__}>"


def _convert(value: Any, enclosing: tuple[int, ...]) -> Any:
    if isinstance(value, dict | Mapping):
        return {
            str(key): item if type(item) in _ALREADY_PLAIN else plain(item, enclosing)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, enclosing) for item in value]
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "numpy"):
        return plain(value.numpy(), enclosing)
    if hasattr(value, "tolist"):
        if getattr(value, "size", 0) > _LARGEST_ARRAY:
            return f"<array of shape {value.shape}>"
        return plain(value.tolist(), enclosing)
    return str(value) if isinstance(value, str) else repr(value)


def free_name(name: str, *taken: Container[str]) -> str:
    """Returns `name`, with underscores appended until it is in none of the `taken` containers."""
    while any(name in names for names in taken):
        name += "_"
    return name


def scalars(metrics: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yields the name and value of each scalar among plain metrics. Nested ones are named `outer/inner`."""
    if isinstance(metrics, dict):
        for name, value in metrics.items():
            if isinstance(value, float | int):
                yield prefix + name, value
            else:
                yield from scalars(value, f"{prefix}{name}/")


def printable(text: str) -> str:
    """Returns `text` with line breaks, terminal codes and all other unprintable characters escaped."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
