"""What `Trainer.fit` returns."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Result:
    """How a run ended. A run that fails raises instead.

    Attributes:
        outcome: "completed", "stopped", "data_exhausted", "paused" or "preempted".
        step: The steps taken, skipped ones included.
        metrics: The last evaluation's output; empty if there was none.
        history: One dict for each boundary of the whole run, across restarts and without what rollbacks
            abandoned, ready for `pandas.DataFrame`. An evaluation's entries start with `validation_` or `val_`.
    """

    outcome: str
    step: int
    metrics: dict[str, Any]
    history: list[dict[str, Any]] = dataclasses.field(repr=False)
