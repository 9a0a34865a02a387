"""Plain variables under any strategy: their scope, their copies on each device, and putting them back."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat.tracing import direct_call, traced
from stationkeep._compat.variables import copies, plain, reader_of, strategy_of

# Reading them in one call is quicker, but tracing it takes as long as this many reads one by one.
_SNAPSHOTS_PER_TRACE = 100


def distinct(variables: Iterable[Any]) -> list[tf.Variable]:
    """Returns the plain variables behind `variables`, each once."""
    return list({id(variable): variable for variable in map(plain, variables)}.values())


def scope_of(variable: tf.Variable) -> contextlib.AbstractContextManager[Any]:
    """Enters the scope of the strategy that made `variable`, if need be."""
    strategy = strategy_of(variable)
    return contextlib.nullcontext() if strategy is tf.distribute.get_strategy() else strategy.scope()


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Returns a `tf.function` that does not warn of retracing when many objects or shapes share its code."""
    traced = tf.function(function, autograph=False, **options)
    return lambda *args: traced.get_concrete_function(*args)(*args)


class Undo:
    """Puts variables back, bit for bit on each device. Reading copies nothing: variables copy on write."""

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        self.variables = distinct(variables)
        self._restore_at_once = compiled(self.restore)
        self._snapshots = 0

    @property
    def copies(self) -> list[tf.Variable]:
        return [copy for variable in self.variables for copy in copies(variable)]

    @functools.cached_property
    def _reads(self) -> list[Callable[[], tf.Tensor]]:
        return list(map(reader_of, self.copies))

    @functools.cached_property
    def _read_at_once(self) -> Callable[[], list[tf.Tensor]]:
        return direct_call(traced(lambda: [read() for read in self._reads]))

    def read(self) -> list[tf.Tensor]:
        return [copy.read_value() for copy in self.copies]

    def read_on_host(self) -> list[tf.Tensor]:
        """Reads the variables outside a graph. While the values are held, the next update costs a copy."""
        self._snapshots += 1
        is_traced = self._snapshots > _SNAPSHOTS_PER_TRACE
        return self._read_at_once() if is_traced else [read() for read in self._reads]

    def restore(self, values: list[tf.Tensor]) -> None:
        for copy, value in zip(self.copies, values, strict=True):
            copy.assign(value, read_value=False)

    def snapshot(self) -> Callable[[], None]:
        """Returns a compiled function that puts the variables back as they are now. Call it outside a graph."""
        return functools.partial(self._restore_at_once, self.read_on_host())

    @contextlib.contextmanager
    def restoring(self) -> Iterator[Callable[[], None]]:
        """Puts the variables back when the block ends, and yields a function that does so earlier."""
        put_back = self.snapshot()
        try:
            yield put_back
        finally:
            put_back()
