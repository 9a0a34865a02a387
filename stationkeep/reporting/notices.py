"""A line for each incident, beside a progress bar that somebody else draws."""

from stationkeep.reporting import wording
from stationkeep.reporting.reporter import Event, Sink


class Notices(Sink):
    """A resume is told with the first loop, since a finished run has a line of its own."""

    def __init__(self) -> None:
        self._restore: Event | None = None

    def write(self, event: Event) -> None:
        if event["kind"] == "restore":
            self._restore = event
        elif event.get("outcome") == "paused" or event["kind"] in (
            "train",
            "changed",
            "skip",
            "diagnosis",
            "rollback",
            "signal",
        ):
            for told in filter(None, (self._restore, event)):
                if text := wording.describe(told):
                    print(f"\n{wording.line(told, text)}", flush=True)
            self._restore = None
