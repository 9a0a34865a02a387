"""What a session is doing now, and where its time has gone."""

import contextlib
import time
from collections.abc import Iterator

# The phases, by the heading that their time counts under.
_HEADINGS = {"step": "steps", "evaluation": "evaluation", "save": "saves", "action": "actions"}
_OTHER = "other"


class Phases:
    """Other threads may read it. The time of a phase within another counts for the inner one alone."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self._seconds: dict[str, float] = {}
        self._since = time.perf_counter()
        # How many have begun or ended.
        self.changes = 0
        # By heading, the longest that one has taken.
        self.longest: dict[str, float] = {}

    @property
    def current(self) -> str | None:
        """Such as "step" or "action Recovery". None between calls."""
        return next(iter(self._open[-1:]), None)

    def _count(self) -> float:
        now = time.perf_counter()
        if self._open:
            heading = _heading(self._open[-1])
            self._seconds[heading] = self._seconds.get(heading, 0.0) + now - self._since
        self._since, self.changes = now, self.changes + 1
        return now

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        if not self._open:
            self._seconds = {}
        began = self._count()
        self._open.append(phase)
        try:
            yield
        finally:
            heading = _heading(phase)
            self.longest[heading] = max(self.longest.get(heading, 0.0), self._count() - began)
            self._open.pop()

    def totals(self) -> dict[str, float]:
        """Of the call that is under way."""
        self._count()
        return {name: round(self._seconds.get(name, 0.0), 3) for name in (*_HEADINGS.values(), _OTHER)}


def _heading(phase: str) -> str:
    return _HEADINGS.get(phase.partition(" ")[0], _OTHER)
