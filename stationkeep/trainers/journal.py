"""Where a run's events and warnings go, whether or not its log is open yet."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from stationkeep.reporting import values
from stationkeep.reporting.reporter import Reporter, Sink


class Journal:
    def __init__(self) -> None:
        self._reporter: Reporter | None = None
        # What a restore found. It comes before the step that the log starts from is known.
        self._early: list[tuple[str, int, dict[str, Any]]] = []
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def opened(self, sinks: Iterable[Sink], step: int, **start: Any) -> Iterator[None]:
        self._reporter = reporter = Reporter(sinks)
        early, self._early = self._early, []
        try:
            reporter.emit("start", step, **start)
            for kind, _, fields in early:
                reporter.emit(kind, step, **fields)
            yield
        finally:
            self._reporter = None
            reporter.close()

    def emit(self, kind: str, step: int, /, **fields: Any) -> None:
        if self._reporter is None:
            self._early.append((kind, step, fields))
        else:
            self._reporter.emit(kind, step, **fields)

    def forget(self) -> None:
        """Drops what a reader saw, which is no part of the run."""
        self._early.clear()

    def flush(self) -> None:
        if self._reporter is not None:
            self._reporter.flush()

    def warn(self, step: int, message: str) -> None:
        """Gives each warning once."""
        if message not in self._warned:
            self._warned.add(message)
            self.emit("warning", step, message=message)
            self.alert(message)

    @staticmethod
    def alert(message: str) -> None:
        """Warns of an incident that has an event of its own."""
        warnings.warn(values.printable(message), stacklevel=2)
