"""What goes into a call of the guarded loop, and what comes out of it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from stationkeep.optimization.update import Update

# This many skipped steps in a row end the inner loop, and the run too unless a guard rolls back.
SKIP_LIMIT = 50
# Takes one step, given this worker's stop flag. Returns (1 if skipped, whether there was data, any worker's stop flag).
NextStep = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor, tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The actions' methods that are traced into the step."""

    before_update: Sequence[Callable[[Update], None]] = ()
    after_update: Sequence[Callable[[tf.Tensor], None]] = ()


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """How an inner loop ended.

    Attributes:
        step: The step that it has reached.
        skipped: How many of its steps were skipped.
        known_finite: The loop has checked the weights at its end, and found them finite.
        is_final: The output cannot be produced again, so the actions have to get it even after a signal.
        loss: The mean loss of the steps that were applied, if the guard has seen it.
    """

    output: dict[str, Any]
    step: int
    skipped: int = 0
    skipped_in_a_row: int = 0
    has_data: bool = True
    interrupted: bool = False
    known_finite: bool = False
    is_final: bool = False
    loss: float | None = None


@dataclasses.dataclass(frozen=True)
class Observer:
    """Functions that follow a loop's steps and change nothing. Without arguments, it sees nothing.

    Attributes:
        on_batch: Is traced with each batch, and with the number of that batch within its step.
        on_skip: Is traced into the branch of a skip. It gets whether the sums over all workers were finite, and
            whether this worker's own terms were. The loop then returns to the host after each skipped step.
        after_steps: Is called on the host whenever the loop has taken steps and returned.
        wants_one_step: Returns whether the loop should return after its next step.
    """

    on_batch: Callable[[Any, Any], None] | None = None
    on_skip: Callable[[tf.Tensor, tf.Tensor], None] | None = None
    after_steps: Callable[[TrainResult], None] | None = None
    wants_one_step: Callable[[], bool] | None = None

    def watching(self, use: Callable[[Any], Any], number: Any = 0) -> Callable[[Any], Any]:
        """Returns a function that shows a batch to `on_batch`, and then passes it to `use`."""
        on_batch = self.on_batch
        if on_batch is None:
            return use

        def show_and_use(shards: Any) -> Any:
            on_batch(shards, number)
            return use(shards)

        return show_and_use


@dataclasses.dataclass
class Pause:
    """A call that is made once, on the host, just before the loop takes `step`."""

    step: int
    call: Callable[[], None] | None

    def free_steps(self, taken: int) -> float:
        """Makes the call if it is due after `taken` steps, and returns how many more may run before it is."""
        if self.call and self.step == taken + 1:
            self.call()
            self.call = None
        return self.step - 1 - taken if self.call and self.step > taken else math.inf
