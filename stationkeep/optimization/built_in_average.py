"""The average that a Keras optimizer keeps itself with `use_ema=True`, behind the EMA wrapper's interface."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from stationkeep import _checks
from stationkeep._compat.variables import copies
from stationkeep.optimization.ema_config import LIVE, UNNAMED
from stationkeep.optimization.variables import Undo, compiled


class BuiltInAverage:
    """`pairs` holds each average with its weight."""

    average_names = (UNNAMED,)

    def __init__(self, pairs: list[tuple[tf.Variable, tf.Variable]]) -> None:
        self._pairs = pairs
        self._undo = Undo(weight for _, weight in pairs)
        self._show = compiled(lambda: _copy(pairs))
        self._show_live: list[Callable[[], None]] = []
        self._showing: str | None = None
        self._swapped = None

    def reset(self) -> None:
        _copy([(weight, average) for average, weight in self._pairs])

    @contextlib.contextmanager
    def averaged_weights(self, name: str | None = None) -> Iterator[None]:
        outer = self._showing
        name = _checks.one_of("name", name or outer or UNNAMED, (UNNAMED, LIVE))
        with self._undo.restoring() as put_back:
            self._show_live.append(put_back)
            self._showing = name
            try:
                (self._show_live[0] if name == LIVE else self._show)()
                yield
            finally:
                self._show_live.pop()
                self._showing = outer


def _copy(pairs: list[tuple[tf.Variable, tf.Variable]]) -> None:
    for source, target in pairs:
        for own, part in zip(copies(source), copies(target), strict=True):
            part.assign(own.read_value(), read_value=False)
