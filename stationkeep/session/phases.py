"""Tracks what a session is doing now, and where its time has gone."""

import contextlib
import time
from collections.abc import Iterator

# The phases, by the heading that their time counts under.
_HEADINGS = {"step": "steps", "evaluation": "evaluation", "save": "saves", "action": "actions"}
_OTHER = "other"


class Phases:
    """Times the phases of a call. A nested phase counts only under its own heading. Other threads may read this."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self._seconds: dict[str, float] = {}
        self._since = time.perf_counter()
        # How many phases have begun or ended.
        self.changes = 0
        # The seconds that the longest phase under each heading has taken.
        self.longest: dict[str, float] = {}

    @property
    def current(self) -> str | None:
        """Returns the innermost open phase, such as "step" or "action Recovery", or None between calls."""
        innermost = self._open[-1:]  # A slice is safe even if another thread ends the phase meanwhile.
        return innermost[0] if innermost else None

    def _count(self) -> float:
        now = time.perf_counter()
        if self._open:
            heading = _heading(self._open[-1])
            self._seconds[heading] = self._seconds.get(heading, 0.0) + now - self._since
        self._since = now
        self.changes += 1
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
        """Returns the seconds that the current call has spent under each heading."""
        self._count()
        return {name: round(self._seconds.get(name, 0.0), 3) for name in (*_HEADINGS.values(), _OTHER)}


def _heading(phase: str) -> str:
    return _HEADINGS.get(phase.partition(" ")[0], _OTHER)
