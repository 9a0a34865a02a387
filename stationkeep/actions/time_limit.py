"""Pauses a run before its job's time is up."""

import os
import time

from stationkeep import _checks
from stationkeep.actions.run import Run
from stationkeep.actions.watching_thread import WatchingAction

_END_TIME = "SLURM_JOB_END_TIME"
# The time left for the process to exit is this share of the limit, up to this many seconds.
_SLACK = 0.02
_MOST_SLACK = 30.0


class TimeLimit(WatchingAction):
    """Pauses the run early enough for the save to finish before a time limit, even inside a long loop.

    Making the same call again resumes the run exactly.

    ```python
    trainer.add_action(actions.TimeLimit(seconds=4 * 3600))
    ```

    Args:
        seconds: The limit, counted from the action's construction, and again from the start of a call that follows
            its pause. By default the limit is Slurm's, from `SLURM_JOB_END_TIME`.
        margin: How many seconds before the limit it pauses. By default, what the measured steps and saves need,
            and 2% of the limit up to 30 seconds.
    """

    _seconds_between_looks = 0.05

    def __init__(self, seconds: float | None = None, margin: float | None = None) -> None:
        self.seconds = None if seconds is None else _checks.number("seconds", seconds, 0, ends="()")
        self.margin = None if margin is None else _checks.number("margin", margin, 0, ends="[)")
        self._start()

    def _start(self) -> None:
        allowed = _seconds_to_job_end() if self.seconds is None else self.seconds
        self._deadline = time.monotonic() + allowed
        self._has_paused = False
        self._slack = min(_MOST_SLACK, _SLACK * max(allowed, 0))

    def begin(self, run: Run) -> None:
        if self._has_paused:
            self._start()
        if run.is_training:
            self._watch()

    def _look(self) -> bool:
        margin = self.run.seconds_to_pause + self._slack if self.margin is None else self.margin
        # A run that paused before its first step would never advance, however often it was restarted.
        if time.monotonic() + margin >= self._deadline and self.run.activity.has_stepped:
            self._has_paused = True
            self.run.request_pause("the time limit is near")
        return not self._has_paused


def _seconds_to_job_end() -> float:
    if not (end := os.environ.get(_END_TIME, "").strip()):
        raise ValueError(f"`TimeLimit` needs `seconds`, since {_END_TIME} is not set.")
    if not end.isdecimal():
        raise ValueError(f"{_END_TIME} must be the seconds since the epoch. Received: {end!r}")
    return int(end) - time.time()
