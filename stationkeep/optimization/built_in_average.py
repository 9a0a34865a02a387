"""The average that a Keras optimizer keeps itself with `use_ema=True`, or Model Garden's, behind our interface."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.variables import plain
from stationkeep.optimization.ema_config import LIVE, UNNAMED
from stationkeep.optimization.variables import Undo, compiled


class BuiltInAverage:
    """`pairs` holds each average with its weight."""

    average_names = (UNNAMED,)

    def __init__(self, pairs: list[tuple[tf.Variable, tf.Variable]]) -> None:
        self.averages, self._weights = (Undo(variables) for variables in zip(*pairs, strict=True))
        self.both = Undo(variable for pair in pairs for variable in pair)
        self._by_weight = {id(weight): average for average, weight in pairs}
        self._show = compiled(lambda: self._weights.restore(self.averages.read()))
        self._show_live: list[Callable[[], None]] = []
        self._showing: str | None = None
        self._swapped = None

    def of(self, weight: Any) -> tf.Variable | None:
        return self._by_weight.get(id(plain(weight)))

    def reset(self) -> None:
        self.averages.restore(self._weights.read())

    @contextlib.contextmanager
    def averaged_weights(self, name: str | None = None) -> Iterator[None]:
        outer = self._showing
        name = _checks.one_of("name", name or outer or UNNAMED, (UNNAMED, LIVE))
        with self._weights.restoring() as put_back:
            self._show_live.append(put_back)
            self._showing = name
            try:
                (self._show_live[0] if name == LIVE else self._show)()
                yield
            finally:
                self._show_live.pop()
                self._showing = outer
