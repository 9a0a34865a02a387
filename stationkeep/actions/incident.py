"""A skipped step or a divergence, as `Action.on_incident` gets it."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class Diagnosis:
    """The first thing that was wrong. docs/reference/diagnosis.md lists the causes."""

    step: int
    cause: str
    where: str | None
    # Positions in the global batch.
    rows: list[int] = dataclasses.field(default_factory=list)
    # JSON values for the event, such as `value`, which is "NaN" or "infinite".
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Gives the chief the batch, as NumPy arrays by name. Every worker has to call it.
    batch: Callable[[], dict[str, Any]] = dict


@dataclasses.dataclass(frozen=True)
class Incident:
    """A skipped step or a divergence. Every worker has to call `diagnose`, or none; that leaves the run as it was.

    Attributes:
        kind: "skip" or "rollback".
        step: The one that was skipped, or at which a guard gave up.
        diagnose: Gives None where nothing is wrong, as in an overflow that the loss scale handles.
    """

    kind: str
    step: int
    diagnose: Callable[[], Diagnosis | None]
