"""Warns of a run that skips a large share of its steps."""

from stationkeep.reporting.run_log import RunLog

# A loss scale that settles skips a few steps in any run.
_LARGE_SHARE, _FEWEST_SKIPPED = 0.2, 5
# A long call warns as soon as the share is beyond doubt, and not only at its end.
_STEPS_TO_BE_SURE = 500


class SkipCount:
    """Counts the steps of one call, at the boundaries that the guards have passed."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._steps = 0
        self._skipped = 0
        self._has_warned = False

    def add(self, steps: int, skipped: int) -> None:
        self._steps += steps
        self._skipped += skipped
        if self._steps >= _STEPS_TO_BE_SURE and not self._has_warned:
            self.warn_if_large()

    def warn_if_large(self) -> None:
        if self._skipped >= max(_FEWEST_SKIPPED, _LARGE_SHARE * self._steps):
            self._has_warned = True
            self._log.warn(
                f"{self._skipped} of {self._steps} steps were skipped, so the model has not learnt from their "
                "batches. `stationkeep explain` tells why, if the run has `actions.Diagnose`."
            )
