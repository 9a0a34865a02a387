"""What a session needs of a way in: an engine, and the loop that the engine runs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from stationkeep.actions.base import Output
from stationkeep.actions.run import Rollback
from stationkeep.optimization.adapters import emas_in, showing
from stationkeep.step.evaluation import Evaluator
from stationkeep.step.loop import GuardedLoop
from stationkeep.step.protocol import Hooks, Pause, TrainResult

Watched = Callable[[], list[tf.Variable]]


class Loop(Protocol):
    """Whatever takes the steps. `GuardedLoop` is one, and one that is the user's own needs only `pulse`.

    Attributes:
        can_replay: Whether a step can be run again, for a diagnosis.
        can_snapshot: Whether the registry can put the variables back after an error.
    """

    batches_per_step: int = 1
    can_replay: bool = False
    can_snapshot: bool = False

    def training(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context for all loops and boundaries of a training call."""
        return contextlib.nullcontext()

    def recover_from_input(self) -> TrainResult | None:
        """After an error in a loop, returns the result of the steps so far if the input has raised it."""
        return None

    def before_save(self) -> None:
        return None

    def pulse(self) -> tuple[int, int]:
        """Returns two counts, which any thread may read.

        The first goes up by 2 with each batch, and is odd while the loop waits for one. The second goes up while data
        is read again on the way to a saved position.
        """

    def set_interrupted(self, value: bool) -> None:
        """With True, ends the running loop early if it can. Any thread may call it."""
        return None


class Engine(Protocol):
    """A way in's own part of a run: how it calls its loop, and how it evaluates.

    Attributes:
        scored_average: The average that the last evaluation has swapped in and out by itself.
        swapped_in: The same, where actions are to get the live weights nonetheless, as under Orbit.
        interruptible: Which of the phases "step" and "evaluation" a signal can end early.
    """

    loop: Loop
    model: Any
    optimizer: Any
    strategy: tf.distribute.Strategy
    global_step: tf.Variable
    scored_average: str | None = None
    swapped_in: str | None = None
    interruptible: tuple[str, ...] = ("step", "evaluation")

    def before_restore(self, *, training: bool) -> None:
        """Runs at the start of each call, and may refuse it."""
        return None

    def prepare_training(self, hooks: Hooks, watched: Watched) -> None:
        """Runs after the restore of a training call, and again if its actions change.

        Args:
            watched: Gives the weights that a loop may check at its end.
        """
        return None

    def train(self, step: int, steps: int, *, is_new_loop: bool, pause: Pause | None) -> TrainResult:
        """Takes up to `steps` steps after `step`. Unless it `is_new_loop`, it finishes one that was cut short."""
        raise TypeError(f"The caller of a `{type(self).__name__}` takes the steps by itself.")

    def evaluate(self, steps: int, *, interruptible: bool) -> Output | None:
        """Scores `steps` batches, or all with -1. Returns None if a signal has cut that short."""

    def averaged_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context that puts into the model the weights that an evaluation scores."""
        return contextlib.nullcontext()

    def report(self, phase: str, output: Output, rate: float | None) -> Output:
        """Takes an output that the actions have finished with, and returns it as callers get it."""
        return output

    def recover_from_input(self) -> TrainResult | None:
        return self.loop.recover_from_input()

    def leave_out(self, request: Rollback, culprits: list[range]) -> None:
        """Has the data pass over some batches, once a rollback has restored an earlier step."""

    def is_before(self, step: int) -> bool:
        """Returns whether an action has set the step back by itself."""
        return False

    def obstacle_to_saving(self) -> str | None:
        """Returns why the present state must not be saved, if it must not. The call then ends as "paused"."""
        return None


class LoopEngine(Engine):
    """The engine of a guarded loop with nothing around it. Its evaluations score the weight averages, if any."""

    loop: GuardedLoop

    def __init__(self, loop: GuardedLoop) -> None:
        self.loop = loop
        self.model, self.optimizer = loop.setup.model, loop.setup.optimizer
        self.strategy, self.global_step = loop.setup.replicas.strategy, loop.setup.global_step

    def prepare_training(self, hooks: Hooks, watched: Watched) -> None:
        self.loop.prepare(hooks, watched)
        self.loop.trace()

    def train(self, step: int, steps: int, *, is_new_loop: bool, pause: Pause | None) -> TrainResult:
        return self.loop.train(step, steps, is_new_loop=is_new_loop, pause=pause)

    def leave_out(self, request: Rollback, culprits: list[range]) -> None:
        self.loop.position.leave_out(request.skip_batches, culprits, replay=request.replay)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        variables = self.loop.variables
        # A metric that the user keeps outside the step is there to be read after an evaluation.
        totals = {id(v) for v in variables.found if v.aggregation == tf.VariableAggregation.SUM}
        return Evaluator(
            variables, [v for v in variables.of_step if id(v) not in totals], self.loop.cautions.warn
        )

    def evaluate(self, steps: int, *, interruptible: bool) -> Output | None:
        if not interruptible:  # A training call has looked already.
            self.loop.variables.constants.look()
        with self._evaluator.one_pass(steps) as score:
            scored = score(steps, interruptible=interruptible)
        if not scored.batches:
            raise self.loop.setup.required_eval_stream(steps).empty_error()
        return None if scored.interrupted else scored.output

    def averaged_weights(self) -> contextlib.AbstractContextManager[Any]:
        return showing(emas_in(self.optimizer))
