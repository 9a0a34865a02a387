"""Prints single lines: one for each incident beside another progress bar, and one for a run that has finished."""

from collections.abc import Callable

from stationkeep.reporting import values, wording
from stationkeep.reporting.reporter import Event, Sink

_PRINTED_KINDS = (
    "train",
    "changed",
    "set_aside",
    "skip",
    "diagnosis",
    "rollback",
    "left_out",
    "signal",
    "slow_input",
)


class Notices(Sink):
    """Prints a line for each incident.

    The line for a resume waits for the first loop, since a finished run has a line of its own.
    """

    def __init__(self) -> None:
        self._restore: Event | None = None

    def write(self, event: Event) -> None:
        if event["kind"] == "restore":
            self._restore = event
        elif event.get("outcome") == "paused" or event["kind"] in _PRINTED_KINDS:
            for told in filter(None, (self._restore, event)):
                if text := wording.describe(told):
                    print(f"\n{wording.line(told, text)}", flush=True)
            self._restore = None


class AlreadyFinished(Sink):
    """Prints a line, at any verbosity, when a call finds that the run has already finished.

    Args:
        ending: Takes the run's last step, and returns a phrase for where the run ended, such as "at step 100".
    """

    def __init__(self, directory: str | None, ending: Callable[[int], str] = "at step {}".format) -> None:
        self._directory = directory
        self._ending = ending
        self._has_worked = False

    def write(self, event: Event) -> None:
        self._has_worked |= event["kind"] == "train"
        is_finished = event["kind"] == "end" and event["outcome"] in ("completed", "stopped")
        if is_finished and event["step"] and not self._has_worked:
            run = "The run" if self._directory is None else f"The run in {values.printable(self._directory)}"
            print(
                f"{run} has {event['outcome']} already, {self._ending(event['step'])}. Nothing was trained: the "
                "weights and the history are its own. Ask for more epochs or steps to go on.",
                flush=True,
            )
