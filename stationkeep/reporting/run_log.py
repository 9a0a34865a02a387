"""Collects a run's events and warnings, whether or not its log is open yet."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stationkeep.reporting import values
from stationkeep.reporting.reporter import Reporter, Sink

_LIBRARIES = ("stationkeep", "contextlib", "tensorflow", "keras", "tf_keras")


class RunLog:
    def __init__(self) -> None:
        self.current_step: Callable[[], int] = lambda: 0
        self.seconds_spent: Callable[[], dict[str, float]] = dict
        self._reporter: Reporter | None = None
        # Events from before the log opens. A restore has to finish before the log's first step is known.
        self._early: list[tuple[str, dict[str, Any]]] = []
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def opened(self, sinks: Iterable[Sink], **start: Any) -> Iterator[None]:
        self._reporter = reporter = Reporter(sinks)
        early = self._early
        self._early = []
        try:
            for kind, fields in [("start", start), *early]:
                self.emit(kind, **fields)
            yield
        finally:
            self._reporter = None
            reporter.close()

    def emit(self, kind: str, step: int | None = None, /, **fields: Any) -> None:
        if kind in ("save", "end"):
            fields["seconds"] = self.seconds_spent()
        if self._reporter is None:
            self._early.append((kind, fields))
        else:
            self._reporter.emit(kind, self.current_step() if step is None else step, **fields)

    def discard_early_events(self) -> None:
        """Drops the events held for the log, since those of a call that only evaluates are no part of the run."""
        self._early.clear()

    def flush(self) -> None:
        if self._reporter is not None:
            self._reporter.flush()

    def warn(self, message: str) -> None:
        """Logs a warning and issues it as a Python warning, once per distinct message."""
        if message not in self._warned:
            self._warned.add(message)
            self.emit("warning", message=message)
            self.alert(message)

    def alert(self, message: str) -> None:
        """Issues a Python warning without logging it, for an incident that has an event of its own."""
        warnings.warn(values.printable(message), stacklevel=_level_of_the_script())


def _level_of_the_script() -> int:
    """Returns the caller's `stacklevel` for the user's own line, since Python prints that line with a warning."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in callers)
    return next((level for level, name in enumerate(packages, 1) if name not in _LIBRARIES), 2)
