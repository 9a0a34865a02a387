"""Measures the share of the loops' time that is spent waiting for the next batch.

A thread looks at the loop's pulse now and then. A clock in the graph would cost each step something, and
`tf.timestamp` raises under op determinism.
"""

import contextlib
import threading
from collections.abc import Iterator

from stationkeep.session.parts import Parts

# It is no round number, so that the looks do not keep time with the steps.
_SECONDS_BETWEEN_LOOKS = 0.0237
_FEWEST_LOOKS, _LOOKS_TO_BE_SURE = 10, 200
_TOO_MUCH = 1 / 3


class InputWait:
    """Measures one training call, and logs a `slow_input` event once if that waits for much of its time."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        # How many looks have found the loop busy, and how many have found it waiting.
        self._looks = [0, 0]
        self._reported = (0, 0)
        self._first: tuple[int, int] | None = None
        self._has_told = False

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        is_over = threading.Event()
        thread = threading.Thread(
            target=self._watch, args=(is_over,), name="stationkeep-input-wait", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _watch(self, is_over: threading.Event) -> None:
        while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
            if self._parts.phases.current == "step":
                self._looks[self._parts.engine.loop.pulse()[0] % 2] += 1

    def share(self) -> float | None:
        """Returns the share since the last one that it has returned, or None if too little time has passed."""
        busy, waiting = self._looks
        self._first = self._first or (busy, waiting)  # The first loop has filled the buffers.
        overall = _share_since(self._first, busy, waiting, _LOOKS_TO_BE_SURE)
        if overall is not None and overall > _TOO_MUCH and not self._has_told:
            self._has_told = True
            self._parts.log.emit("slow_input", share=overall)
        if (share := _share_since(self._reported, busy, waiting, _FEWEST_LOOKS)) is not None:
            self._reported = busy, waiting
        return share


def _share_since(earlier: tuple[int, int], busy: int, waiting: int, fewest: int) -> float | None:
    looks = busy + waiting - sum(earlier)
    return round((waiting - earlier[1]) / looks, 3) if looks >= fewest else None
