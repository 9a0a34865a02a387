"""Plain variables under any strategy: their scope, their copies on each device, and putting them back."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import copies, plain, strategy_of


def distinct(variables: Iterable[Any]) -> list[tf.Variable]:
    """The plain variables behind `variables`, each once."""
    return list({id(variable): variable for variable in map(plain, variables)}.values())


def scope_of(variable: tf.Variable) -> contextlib.AbstractContextManager[Any]:
    """Enters the scope of the strategy that made `variable`, if need be."""
    strategy = strategy_of(variable)
    return contextlib.nullcontext() if strategy is tf.distribute.get_strategy() else strategy.scope()


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A `tf.function` that does not warn of retracing when many objects or shapes share its code."""
    traced = tf.function(function, autograph=False, **options)
    return lambda *args: traced.get_concrete_function(*args)(*args)


class Stash:
    """Puts variables back, bit for bit on each device. Reading copies nothing: variables copy on write."""

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        parts = [part for variable in variables for part in copies(variable)]

        def write(values: list[tf.Tensor]) -> None:
            for part, value in zip(parts, values, strict=True):
                part.assign(value, read_value=False)

        self._read = compiled(lambda: [part.read_value() for part in parts])
        self._write = compiled(write)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[Callable[[], None]]:
        """Yields a function that also puts them back, ahead of the end."""
        values = self._read()
        try:
            yield lambda: self._write(values)
        finally:
            self._write(values)
