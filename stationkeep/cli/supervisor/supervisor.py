"""Starts a command again and again, until its run is finished or another start would be of no use."""

import contextlib
import os
import shutil
import signal
import sys
import time

from stationkeep import _checks
from stationkeep.cli.supervisor.endings import TRY_AGAIN, Ending
from stationkeep.cli.supervisor.keeper import shell_status
from stationkeep.cli.supervisor.progress import Progress
from stationkeep.cli.supervisor.start import TICK_SECONDS, Start
from stationkeep.cli.supervisor.stops import Stops
from stationkeep.reporting import values
from stationkeep.reporting.supervisor_channel import SECONDS_BETWEEN_BEATS, Restart

_BACKOFF_FACTOR = 5


class Supervisor:
    def __init__(
        self, command: list[str], workers: int | None, hang_seconds: float, backoff_seconds: float
    ) -> None:
        if not command:
            raise ValueError("Give the command to run, as in: stationkeep run -- python train.py")
        if shutil.which(command[0]) is None:
            raise ValueError(
                f"{command[0]!r} is not a program that can be run. No shell reads the command, so give each word by "
                "itself, as in: stationkeep run -- python train.py"
            )
        if workers is not None:
            _checks.integer("--workers", workers, minimum=1)
            if os.environ.get("TF_CONFIG", "").strip():
                raise ValueError("`--workers` sets TF_CONFIG, which is set already. Leave one of them out.")
        self._command, self._workers = command, workers
        self._hang_seconds = _checks.number("--hang-seconds", hang_seconds, 4 * SECONDS_BETWEEN_BEATS)
        self._backoff_seconds = _checks.number("--backoff-seconds", backoff_seconds, 0, ends="[)")

    def run(self) -> int:
        """Returns the exit status."""
        stops, progress = Stops(), Progress()
        unlogged: list[Restart] = []
        while True:
            start = Start(self._command, self._workers, self._hang_seconds, unlogged)
            ending = start.run(stops)
            if stops.number is not None:
                return _stopped(stops, ending, has_trained=bool(start.course.outcomes))
            if ending.cause == "finished":
                return 0
            if ending.cause == "paused":
                _say("The run has paused, so no restart follows. The same command resumes it.")
                return ending.status
            if ending.cause == "final":
                _say(f"Giving up, since another start would end in the same way: {ending.reason}")
                return ending.status
            if why := progress.take(start.course):
                _say(f"Giving up, since {why}. The last one ended with: {ending.reason}")
                return ending.status
            course = start.course
            unlogged = [*start.unlogged, Restart(ending.cause, ending.reason, course.run, course.reached)]
            seconds = self._backoff_seconds * _BACKOFF_FACTOR**progress.idle
            _say(f"Restarting in {seconds:g} s: {ending.reason}")
            _wait(seconds, stops)
            if stops.number is not None:
                return _stopped(stops, ending, has_trained=False)


def _wait(seconds: float, stops: Stops) -> None:
    until = time.monotonic() + seconds
    while stops.number is None and time.monotonic() < until:
        if stops.suspends:
            stops.suspend()
        time.sleep(TICK_SECONDS)


def _stopped(stops: Stops, ending: Ending, *, has_trained: bool) -> int:
    """Returns the exit status after a signal to stop.

    Args:
        has_trained: Whether a training call has ended. A script may exit with 0 at a signal that comes before that.
    """
    assert stops.number is not None
    if ending.cause == "finished" and has_trained:
        return 0
    _say(f"Stopped by {stops.number.name}, so no restart follows.")
    if ending.cause == "final":
        return ending.status
    if stops.is_notice:
        return TRY_AGAIN
    if stops.number == signal.SIGINT:  # Only a death by Ctrl-C makes a shell leave its loop.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return shell_status(-stops.number)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have hung up.
        print(f"stationkeep: {values.printable(message)}", file=sys.stderr, flush=True)
