"""The engine over a user's own runners, which it calls as Orbit does, and does not guard."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat import runners
from stationkeep._compat.layers import noting_calls
from stationkeep._compat.variables import copies
from stationkeep.actions.base import Output
from stationkeep.actions.run import Rollback
from stationkeep.optimization.adapters import is_optimizer
from stationkeep.step.protocol import Engine, Hooks, TrainResult
from stationkeep.trainers.controller.late_variables import LateVariables
from stationkeep.trainers.controller.swaps import following_swaps


class RunnerEngine(Engine):
    """It reads the controller's attributes at each use, since programs replace them between calls."""

    is_guarded = False

    def __init__(self, controller: Any, warn: Callable[[str], None]) -> None:
        self._controller, self._warn = controller, warn
        self.global_step, self.strategy = controller.global_step, controller.strategy
        self.late_variables: LateVariables | None = None
        # The average that the evaluator put into the model, in its last evaluation.
        self.swapped_in: str | None = None
        # The batches of all evaluations.
        self.evaluated = 0
        manager = controller.checkpoint_manager
        holders = (controller.trainer, controller.evaluator, manager and manager.checkpoint)
        self.model, self.optimizer = (
            next((found for holder in holders if (found := getattr(holder, name, None)) is not None), None)
            for name in ("model", "optimizer")
        )
        if not all(map(is_optimizer, tf.nest.flatten(self.optimizer))):
            self.optimizer = None  # Actions can adjust only Keras's.

    def prepare_training(self, hooks: Hooks, watched: Callable[[], list[tf.Variable]]) -> None:
        if self.late_variables:
            self.late_variables.load("train", self.call_trainer)

    def call_trainer(
        self, steps: int, first_step_only: Callable[[], tf.Tensor] | None = None
    ) -> Output | None:
        """`first_step_only` tells, in the graph, whether a step is its loop's first. No other then has summaries."""
        controller, interval = self._controller, self._controller.summary_interval
        is_recorded: Any = (lambda: tf.equal(self.global_step % interval, 0)) if interval else False
        if interval and first_step_only:
            is_due = is_recorded
            is_recorded = lambda: is_due() & first_step_only()  # noqa: E731
        with controller.summary_manager.summary_writer().as_default(), tf.summary.record_if(is_recorded):
            return controller.trainer.train(tf.constant(steps, tf.int32))

    def _call_evaluator(self, steps: int) -> Output | None:
        controller = self._controller
        if controller.evaluator is None:
            raise ValueError("`evaluator` is required to evaluate, and this `Controller` has none.")
        with controller.eval_summary_manager.summary_writer().as_default():
            return controller.evaluator.evaluate(tf.constant(steps, tf.int32))

    def train(self, step: int, steps: int, *, is_new_loop: bool) -> TrainResult:
        output = self.call_trainer(steps)
        reached = int(self.global_step.numpy())
        if reached <= step:
            raise RuntimeError(
                f"`trainer.train({steps})` took `global_step` from {step} to {reached}. The trainer must advance "
                "it, by 1 a step; or its data has run out."
            )
        if reached != step + steps:
            self._warn("`trainer.train(num_steps)` did not advance `global_step` by `num_steps`.")
        return TrainResult(self._checked(output), reached)

    def evaluate(self, steps: int, *, interruptible: bool) -> Output:
        if self.late_variables:
            self.late_variables.load("eval", self._call_evaluator)
        with following_swaps(self.optimizer) as swapped, self._counting_batches():
            output = self._call_evaluator(steps)
        self.swapped_in = next(iter(swapped), None)
        return self._checked(output)

    def _counting_batches(self) -> contextlib.AbstractContextManager[Any]:
        """A standard evaluator's loop calls this method after each. A compiled one would be traced again."""
        evaluator = self._controller.evaluator
        if not runners.evaluates_in_python(evaluator):
            return contextlib.nullcontext()
        return noting_calls(evaluator, "eval_reduce", lambda: setattr(self, "evaluated", self.evaluated + 1))

    def pulse(self) -> int:
        return 2 * (int(copies(self.global_step)[0].numpy()) + self.evaluated)

    def _checked(self, output: Output | None) -> Output:
        if self.late_variables:
            self.late_variables.store.check_late_variables()
        return {} if output is None else output

    def report(self, phase: str, output: Output, rate: float | None) -> Output:
        controller = self._controller
        summaries = controller.summary_manager if phase == "train" else controller.eval_summary_manager
        reported = tf.nest.map_structure(
            lambda value: value.numpy() if tf.is_tensor(value) else value, output
        )
        if rate is not None:
            reported["steps_per_second"] = rate
        summaries.write_summaries(reported)
        summaries.flush()
        return reported

    def is_before(self, step: int) -> bool:
        return int(self.global_step.numpy()) < step

    def skip_batches(self, request: Rollback, culprits: list[range]) -> None:
        if request.skip_batches:
            self._warn(
                "`skip_batches` has no effect, since a runner owns its input. It needs `stationkeep.GuardedController`."
            )
