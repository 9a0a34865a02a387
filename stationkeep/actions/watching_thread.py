"""The base class of actions that poll from a thread, since a long loop or a hang blocks the run's own thread."""

import threading

from stationkeep.actions.base import Action, Output
from stationkeep.actions.run import Run


class WatchingAction(Action):
    _seconds_between_looks: float
    _ended: threading.Event | None = None

    def _look(self) -> bool:
        """Checks the run once, and returns whether to keep watching."""
        raise NotImplementedError

    def _watch(self) -> None:
        def watch(ended: threading.Event) -> None:
            while not ended.wait(self._seconds_between_looks) and self.run.activity.phase and self._look():
                pass

        self._stop()
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=watch, args=(self._ended,), name="stationkeep-watch", daemon=True
        )
        self._thread.start()

    def _stop(self) -> None:
        if self._ended is not None:
            self._ended.set()
            self._thread.join()

    def begin(self, run: Run) -> None:
        self._watch()

    def __call__(self, output: Output) -> None:
        return None

    def end(self, outcome: str) -> None:
        self._stop()
