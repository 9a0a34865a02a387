"""Reads one metric from an output, for the actions that look for its best value."""

import dataclasses
import math

import numpy as np

from stationkeep import _checks
from stationkeep.actions.base import Output, UnknownMetric


@dataclasses.dataclass(frozen=True)
class Criterion:
    metric: str
    mode: str

    def __post_init__(self) -> None:
        if not (isinstance(self.metric, str) and self.metric):
            raise TypeError(f"`metric` must be the name of an entry of the output. Received: {self.metric!r}")
        _checks.one_of("mode", self.mode, ("min", "max"))

    def score(self, output: Output) -> float:
        if self.metric not in output:
            if output.get("skipped_steps") and "training_loss" not in output:
                return math.nan  # Every step of the loop was skipped, so it has no means.
            raise UnknownMetric(f"The output has no metric {self.metric!r}. It has: {list(output)}")
        value = output[self.metric]
        value = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        if value.size != 1 or value.dtype.kind in "OSUc":
            raise ValueError(
                f"The metric {self.metric!r} must be one number. Received: {output[self.metric]!r}"
            )
        return float(value.item())

    def beats(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        """Returns whether `value` is better than `best` by more than `margin`. A NaN beats nothing, not even None."""
        if best is None:
            return not math.isnan(value)
        return value > best + margin if self.mode == "max" else value < best - margin
