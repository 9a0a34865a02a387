"""Finds where a divergence began, among the losses and gradient norms of its steps."""

import dataclasses
import math
import statistics

_REMEMBERED = 32
# A step is abnormal if its gradient norm is this many times the usual, or its loss that many deviations above it.
_NORM_FACTOR, _DEVIATIONS = 10.0, 10.0


@dataclasses.dataclass(frozen=True)
class Measured:
    step: int
    loss: float
    norms: dict[str, float]

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms.values())


def _excess(measured: Measured, usual: list[Measured]) -> float:
    """Returns how far a step's loss or gradient norm exceeds the usual ones. A result above 1 is abnormal."""
    losses = [each.loss for each in usual]
    middle = statistics.median(losses)
    spread = max(statistics.pstdev(losses), abs(middle) / 5) or 1.0
    norm = statistics.median(each.norm for each in usual) or math.inf
    return max((measured.loss - middle) / (_DEVIATIONS * spread), measured.norm / (_NORM_FACTOR * norm))


def onset(steps: list[Measured], before: Measured | None) -> tuple[Measured, list[Measured], bool]:
    """Returns the step where a divergence began, the usual steps before it, and whether that step is abnormal.

    The step is the first of the unbroken series of abnormal steps that leads to the worst one. An earlier spike that
    the run recovered from is not the cause.
    """
    usual = [before or steps[0]]
    judged = []
    for measured in steps:
        judged.append((_excess(measured, usual), usual))
        if judged[-1][0] <= 1:
            usual = [*usual[1 - _REMEMBERED :], measured]
    index = max(range(len(steps)), key=lambda index: judged[index][0])
    while index and judged[index - 1][0] > 1:
        index -= 1
    return steps[index], judged[index][1], judged[index][0] > 1


def outliers(steps: dict[int, Measured]) -> list[int]:
    """Returns the keys of the steps whose gradient is far larger than most, for the same weights."""
    norms = sorted(each.norm for each in steps.values())
    if not norms:
        return []
    limit = max(_NORM_FACTOR * norms[len(norms) // 4], norms[-1] / _NORM_FACTOR**3)
    return [key for key, each in steps.items() if each.norm > limit]
