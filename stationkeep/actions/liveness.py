"""Tells a run that is slow from one that hangs."""

import time

from stationkeep._compat.tracing import is_tracing
from stationkeep.actions.run import Activity, Run

# A compiler keeps at least this share of a core busy, and a wait does not.
_BUSY = 0.3


class Liveness:
    """Compares each look at a run with the one before. Tracing and compiling are progress, and so is each batch."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._seen: Activity | None = None
        self._times = _times()

    @property
    def phase(self) -> str | None:
        """Returns what the run was doing at the last look."""
        return self._seen.phase if self._seen else None

    def has_progressed(self) -> bool:
        """Looks at the run. The first look counts as progress."""
        seen, (before, used_before) = self._seen, self._times
        self._seen = activity = self._run.activity
        self._times = now, used = _times()
        is_compiling = activity.may_compute_unseen and used - used_before > _BUSY * (now - before)
        return activity != seen or is_compiling or is_tracing()


def _times() -> tuple[float, float]:
    return time.monotonic(), time.process_time()
