"""What a guarded engine needs of the code that one replica runs on a batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from stationkeep.step.discovery import DryRuns
from stationkeep.step.guarded_step import Call
from stationkeep.step.setup import Setup


class Step(Protocol):
    # Whether nothing in `train` follows its one `apply_gradients` call.
    ends_with_update: bool
    # Whether its metrics go on from loop to loop, and an evaluation's changes stay, as in `model.fit`.
    accumulates: bool = False
    # When `train` advances the global step itself: "never", "if applied" or "always".
    advances_step: str = "never"

    def build(self, dry_runs: DryRuns, warn: Callable[[str], None]) -> list[Call]:
        """Creates every variable, by dry runs. Returns the `apply_gradients` calls that `train` makes."""

    def train(self, batch: Any) -> Any:
        """Hands its gradients to `ReplicaScope.submit`. It may return a dict of scalars."""

    def evaluate(self, batch: Any) -> tf.Tensor:
        """Returns the mean loss."""

    def metric_variables(self) -> dict[str, tf.Variable]:
        """By the names that they are saved under."""

    def reset_metrics(self) -> None: ...
    def results(self, phase: str) -> dict[str, tf.Tensor]:
        """The metrics of "train" or "eval"."""

    def settings(self) -> dict[str, Any]:
        """By name, what decides its result besides the model and the optimizer, such as the loss."""

    def untraced_settings(self) -> dict[str, Any]:
        """Returns by name what else decides its result, and takes no part in its dry runs."""
        return {}

    def attributes(self) -> dict[str, Any]:
        """Layers, variables and generators that are to be saved beside the model."""


@dataclasses.dataclass
class TracedStep:
    """A step after its dry runs, while its optimizers are still as the user has handed them over."""

    setup: Setup
    step: Step
    dry_runs: DryRuns
    calls: list[Call]
