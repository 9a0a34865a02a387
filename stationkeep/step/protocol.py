"""What a session needs of whatever takes the steps."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from stationkeep.actions.base import Output
from stationkeep.actions.incident import Incident
from stationkeep.actions.run import Rollback
from stationkeep.checkpoints.extras import Saveable
from stationkeep.optimization.update import Update


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The actions' methods that shape the traced loop."""

    before_update: Sequence[Callable[[Update], None]] = ()
    after_update: Sequence[Callable[[tf.Tensor], None]] = ()
    on_incident: Sequence[Callable[[Incident], None]] = ()


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """How an inner loop ended."""

    output: Output
    step: int
    skipped_in_a_row: int = 0
    has_data: bool = True
    interrupted: bool = False
    # False if the weights were not checked, too.
    known_finite: bool = False
    # The engine cannot give this output again, so the actions have to get it even after a signal.
    is_final: bool = False
    # The mean of the steps that a guarded loop has applied.
    loss: float | None = None


class Engine(Protocol):
    model: Any
    optimizer: Any
    strategy: tf.distribute.Strategy
    global_step: tf.Variable
    # Whether it skips bad steps, and can go on with a loop that a signal has cut short.
    is_guarded: bool
    # The average that an evaluator has swapped in and out by itself, in the last evaluation.
    scored_average: str | None = None
    batches_per_step: int = 1
    interrupts_evaluations: bool = False

    def saveables(self, *, training: bool) -> dict[str, Saveable]:
        """The state that it needs saved beside a checkpoint. Each call asks for it before its restore."""
        return {}

    def prepare_training(self, hooks: Hooks, watched: Callable[[], list[tf.Variable]]) -> None:
        """Follows the restore. `watched` gives the weights that a loop may check at its end."""

    def training(self) -> contextlib.AbstractContextManager[Any]:
        """Frames the loops and boundaries of a training call."""
        return contextlib.nullcontext()

    def train(self, step: int, steps: int, *, is_new_loop: bool) -> TrainResult:
        """Takes up to `steps` steps from `step`."""

    def evaluate(self, steps: int, *, interruptible: bool) -> Output | None:
        """None if a signal cut it short."""

    def pulse(self) -> int:
        """Goes up as loops advance, for any thread to read. In a guarded engine it is odd during a draw."""

    def replayed(self) -> int:
        """Goes up as data is read again on the way to a saved position, for any thread to read."""
        return 0

    def sound_state(self, *, of_evaluation: bool) -> Callable[[], None] | None:
        """Returns what puts the variables back as they are now, after an error. None if it cannot."""
        return None

    def recover_from_input(self) -> TrainResult | None:
        """Follows an error in `train`. If it came from the input, the state is the last step's, with this result."""
        return None

    def pause_before(self, step: int, call: Callable[[], None] | None) -> None:
        """Has the next `train` make that call ahead of that step."""
        return None

    def before_rollback(self, step: int, keeping_actions: Callable[[], Any]) -> Callable[[], None]:
        """Takes note of a divergence. Returns what tells the actions of it, once the checkpoint is restored."""
        return lambda: None

    def keep_last_batch(self) -> None:
        """Precedes `prepare_training`, where `losses_on_last_batch` or `culprits` will be needed."""
        return None

    def losses_on_last_batch(
        self, weights: list[tuple[tf.Variable, tf.Tensor]]
    ) -> tuple[float, float] | None:
        """Returns its loss with these values, and with the present ones. None if it cannot be scored again."""
        return None

    def culprits(self, end: int, keeping_actions: Callable[[], Any]) -> list[range] | None:
        """Returns the batches of each step up to `end` that is out of line for the present weights. None if unknown."""
        return None

    def skip_batches(self, request: Rollback, culprits: list[range]) -> None:
        """Leaves out data after a rollback."""

    def set_interrupted(self, value: bool) -> None:
        """True ends the running inner loop early. It may come from another thread."""
        return None

    def averaged_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Puts into the model the weights that an evaluation scores."""
        return contextlib.nullcontext()

    def report(self, phase: str, output: Output, rate: float | None) -> Output:
        """Takes an output that the actions have finished with, and returns it as callers get it."""
        return output

    def is_before(self, step: int) -> bool:
        """Whether an action has set the step back by itself."""
        return False

    def outdated_by(self) -> str | None:
        """Returns what has changed the step so that only a new engine can go on, if anything has."""
        return None

    def check_before_save(self) -> None:
        return None
