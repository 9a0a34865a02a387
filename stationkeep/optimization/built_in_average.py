"""Gives the averages of Keras's `use_ema=True`, and of Model Garden's wrapper, an `averaged_weights` context."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.variables import plain
from stationkeep.optimization.ema_config import LIVE, UNNAMED
from stationkeep.optimization.variables import Undo, compiled


class BuiltInAverage:
    """Averages that the optimizer updates itself, given as (average, weight) `pairs`."""

    average_names = (UNNAMED,)

    def __init__(self, pairs: list[tuple[tf.Variable, tf.Variable]]) -> None:
        averages, weights = zip(*pairs, strict=True)
        self.averages = Undo(averages)
        self._weights = Undo(weights)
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
                if name == LIVE:
                    self._show_live[0]()
                else:
                    self._show()
                yield
            finally:
                self._show_live.pop()
                self._showing = outer
