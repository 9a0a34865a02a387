"""Decides whether restarts are getting a run anywhere. Only a checkpoint is progress, since nothing else lasts."""

import time
from typing import Any

PATIENCE = 3
# The newest checkpoints of a start may turn out unfinished or damaged, and the next then resumes from an earlier one.
_CHECKPOINTS_REMEMBERED = 5


class Course:
    """What one start has done to the runs that it trains.

    Attributes:
        resumed_at: The step at which it found each run that is kept in a directory.
        outcomes: How the last training call on each run has ended.
        run: The run that it was training last.
        reached: Pairs of a step and the time at which that run was there.
    """

    def __init__(self) -> None:
        self.resumed_at: dict[str, int] = {}
        self.outcomes: dict[str | None, str] = {}
        self.has_saved = False
        self.run: str | None = None
        self.reached = [(0, time.monotonic())]

    def take(self, message: dict[str, Any]) -> None:
        match message["kind"]:
            case "began":
                run, step = message["run"], message["step"]
                self.outcomes.pop(run, None)
                # The time that this start took to get here belongs to the restart before it.
                if run is None or run != self.run:
                    self.run, self.reached = run, [(step, message["time"])]
                if run is not None:
                    self.resumed_at.setdefault(run, step)
            case "saved":
                self.has_saved = True
                if message["run"] == self.run:
                    self.reached.append((message["step"], message["time"]))
                    del self.reached[1:-_CHECKPOINTS_REMEMBERED]
            case "closed" if message["outcome"]:
                self.outcomes[message["run"]] = message["outcome"]


class Progress:
    """Follows the starts that have failed.

    Attributes:
        idle: How many in a row have saved nothing.
    """

    def __init__(self) -> None:
        self.idle = 0
        self._resumed_at: dict[str, int] = {}
        # The starts that have saved, since one last resumed from somewhere new.
        self._unconfirmed = 0

    def take(self, course: Course) -> str | None:
        """Returns the reason to give up after this start, if there is one."""
        if any(step not in (0, self._resumed_at.get(run)) for run, step in course.resumed_at.items()):
            self._unconfirmed = 0
        self._resumed_at |= course.resumed_at
        self._unconfirmed += course.has_saved
        self.idle = 0 if course.has_saved else self.idle + 1
        idle = f"{PATIENCE} starts in a row made no progress"
        if self.idle >= PATIENCE:
            detail = "saved no new checkpoint" if self._resumed_at else "never began a run with a directory"
            return f"{idle} (they {detail})"
        # The last start is not counted, since only the next could show what its checkpoints are worth.
        if self._unconfirmed > PATIENCE:
            return f"{idle} (none resumed from what the one before had saved)"
        return None
