"""The channel between `stationkeep run` and a process that it has started.

The environment names a pipe, which takes one JSON object per line. Each has a `kind`, the sender's `pid` and a `time`.

    opened(trains, handled): A call has begun, and the process has handlers for these signals.
    began(run, step): It trains from this step. `run` is a digest of the directory, or None.
    alive(phase): It has progressed.
    saved(run, step): It has a checkpoint of this step, or is writing one.
    stalled(phase): `Watchdog` is ending the process.
    failed(nature, error): An error was raised, whose nature is "final", "out_of_memory", "peer" or "other".
    closed(trains, run, outcome): The call is over. One that only evaluates, or has failed, has no outcome.

The other way, a file beside the pipe lists the restarts that no log has yet. The process that logs them removes it.
"""

import contextlib
import dataclasses
import json
import os
import time
from typing import Any

VARIABLE = "STATIONKEEP_SUPERVISOR"
SECONDS_BETWEEN_BEATS = 0.5
RESTARTS_FILE = "restarts.json"


@dataclasses.dataclass(frozen=True)
class Restart:
    """A start that has failed.

    Attributes:
        run: The run that it was training last.
        reached: Pairs of a step and the time at which that run was there: where it began, and its last checkpoints.
    """

    cause: str
    reason: str
    run: str | None
    reached: list[tuple[int, float]]

    def lost_since(self, step: int) -> float:
        """Returns the time after which that start's work was lost, if the run goes on from `step`."""
        return max((when for at, when in self.reached if at <= step), default=self.reached[0][1])


def is_supervised() -> bool:
    return VARIABLE in os.environ


def tell(kind: str, **fields: Any) -> None:
    """Sends a message, if there is a supervisor to hear it. It never waits, and training does not depend on it."""
    if not is_supervised():
        return
    line = json.dumps({"kind": kind, "pid": os.getpid(), "time": time.monotonic(), **fields})
    with contextlib.suppress(OSError):
        pipe = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, f"{line}\n".encode())
        finally:
            os.close(pipe)


def write_restarts(directory: str, restarts: list[Restart]) -> None:
    with open(os.path.join(directory, RESTARTS_FILE), "w") as file:
        json.dump(list(map(dataclasses.asdict, restarts)), file)


def take_restarts(run: str | None, *, even_of_another_run: bool) -> list[Restart]:
    """Returns the restarts that this process is to log, which no other process then gets."""
    path = os.path.join(os.path.dirname(os.environ[VARIABLE]), RESTARTS_FILE)
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        restarts = [Restart(**fields) for fields in json.load(file)]
        if restarts and (even_of_another_run or restarts[0].run == run):
            os.remove(path)
            return restarts
    return []


class Listener:
    """The supervisor's end of one pipe."""

    def __init__(self, path: str) -> None:
        os.mkfifo(path, 0o600)
        # Holding it open for writing too means that it has no end between two messages.
        self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._partial = b""

    def messages(self) -> list[dict[str, Any]]:
        """Returns the messages that have come since the last call."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self._partial += os.read(self._pipe, 1 << 16)
        *lines, self._partial = self._partial.split(b"\n")
        found = []
        for line in lines:
            with contextlib.suppress(ValueError):  # A full pipe may have taken only a part of it.
                found.append(json.loads(line))
        return found

    def close(self) -> None:
        os.close(self._pipe)
