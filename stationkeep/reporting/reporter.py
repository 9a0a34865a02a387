"""The one stream of events that feeds the log, the summaries and the progress display."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from stationkeep.reporting import values
from stationkeep.storage import paths

Event = dict[str, Any]

BUILT_IN_KINDS = frozenset(
    {"start", "restore", "damaged", "train", "eval", "skip", "rollback"}
    | {"save", "save_failed", "export", "signal", "warning", "end"}
)


class Sink:
    """A destination for events. Its methods are never called concurrently, and are still called after an error."""

    # How long train events may wait for a flush. Any other event is flushed at once.
    flush_seconds = 0.0

    def write(self, event: Event) -> None:
        """Receives an event, which holds only JSON's types and is shared with the other sinks."""
        raise NotImplementedError

    def flush(self) -> None:
        """Stores the events received so far."""

    def close(self) -> None:
        """Releases the sink's files. It is called after a last flush."""


def flush_seconds_for(path: str, *, local: float) -> float:
    """Returns the seconds between flushes: `local`, or more for an object store, which uploads at each flush."""
    return local if paths.is_local(path) else 30.0


class Reporter:
    """Hands each event to every sink, from any thread. If a sink fails, it warns once and the run goes on."""

    def __init__(self, sinks: Iterable[Sink], *, clock: Callable[[], float] = time.monotonic) -> None:
        self._sinks = list(sinks)
        self._clock = clock
        self._flush_due = dict.fromkeys(self._sinks, -math.inf)
        self._failed: set[Sink] = set()
        self._closed = False
        # The lock is re-entrant, since a hook on warnings may emit an event when a sink fails.
        self._lock = threading.RLock()

    def emit(self, kind: str, step: int, /, **fields: Any) -> None:
        """Reports an event. A field called `time`, `step` or `kind` gains a trailing underscore."""
        if not self._sinks:
            return
        event = {"time": time.time(), "step": int(step), "kind": kind}
        for name, value in fields.items():
            event[values.free_name(name, event, fields) if name in event else name] = values.plain(value)
        with self._lock:
            if self._closed:
                warnings.warn(
                    f"The event {kind!r} came after the run ended, and is not logged.", stacklevel=2
                )
                return
            now = self._clock()
            for sink in self._sinks:
                self._attempt(sink, sink.write, event)
                if kind != "train" or now >= self._flush_due[sink]:
                    self._flush_due[sink] = now + sink.flush_seconds
                    self._attempt(sink, sink.flush)

    def flush(self) -> None:
        """Stores every event so far. Call it before publishing a checkpoint, so that a kill leaves no gap."""
        with self._lock:
            if not self._closed:
                for sink in self._sinks:
                    self._attempt(sink, sink.flush)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self.flush()
                self._closed = True
                for sink in self._sinks:
                    self._attempt(sink, sink.close)

    def _attempt(self, sink: Sink, method: Callable[..., None], *arguments: Any) -> None:
        try:
            method(*arguments)
        except Exception as error:
            if sink not in self._failed:
                self._failed.add(sink)
                cause = values.printable(f"{type(error).__name__}: {error}")
                warnings.warn(
                    f"{type(sink).__name__} could not be written ({cause}). Training goes on, and writing "
                    "is tried again without further warnings.",
                    stacklevel=3,
                )
