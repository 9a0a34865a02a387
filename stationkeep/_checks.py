"""Checks of users' arguments. Each error names the argument and shows the value received."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def integer(name: str, value: Any, *, minimum: int) -> int:
    """Returns `value` as an int. A whole float such as 1e4 counts as one."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and value == int(value) and value >= minimum):
        raise ValueError(f"`{name}` must be an integer of at least {minimum}. Received: {value!r}")
    return int(value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, ends: str = "[]") -> float:
    """Returns `value` as a float in the interval, whose `ends` are written as in maths: "[)" and so on."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        real = float(value)
        if (low < real < high) or (real == low and ends[0] == "[") or (real == high and ends[1] == "]"):
            return real
    raise ValueError(f"`{name}` must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}. Received: {value!r}")


def one_of(name: str, value: T, choices: Sequence[T]) -> T:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}. Received: {value!r}")
    return value


def batches(name: str, value: Any) -> int:
    """Returns `value` as a number of batches to evaluate: a positive integer, or -1 for all of the data."""
    if value == 0:
        raise ValueError(f"`{name}` must be positive, or -1 for all of the data. Received: {value!r}")
    return integer(name, value, minimum=-1)


def actions(value: Any) -> list[Any]:
    if callable(value):
        raise TypeError(f"`actions` must be a list of actions. Received one: {value!r}")
    return list(value)
