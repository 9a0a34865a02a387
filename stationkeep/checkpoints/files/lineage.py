"""Decides which exports still count, and which of them is the best. It needs no TensorFlow."""

import dataclasses
from collections.abc import Sequence

from stationkeep.checkpoints.files.ledger import Entry


@dataclasses.dataclass(frozen=True)
class Lineage:
    """The steps that a run has rolled back to, and the steps that it still could. They decide which exports stay."""

    rollbacks: Sequence[int] = ()
    # The steps of the run's checkpoints, and its current step, at which it may save next.
    horizons: Sequence[int] = ()

    def surviving(self, entries: list[Entry]) -> list[Entry]:
        """Returns the exports that no later rollback has abandoned by returning to an earlier step."""
        return [
            entry
            for entry in entries
            if all(entry.step <= target for target in self.rollbacks[entry.info.get("rollbacks", 0) :])
        ]


def best_last(entries: list[Entry]) -> list[Entry]:
    """Returns the exports sorted from the worst to the best. Of equal scores, the earliest is the best.

    Scores compare only within a `series`, and a later series supersedes an earlier one. Exports without a
    score come first, by their step.
    """

    def rank(entry: Entry) -> tuple[int, float, int]:
        if "value" not in entry.info:
            return -1, 0, entry.step
        sign = 1 if entry.info["mode"] == "max" else -1
        return entry.info["series"], sign * entry.info["value"], -entry.step

    return sorted(entries, key=rank)
