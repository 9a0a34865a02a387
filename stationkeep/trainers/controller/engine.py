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
from stationkeep.session.engine import Engine, Loop, Watched
from stationkeep.step.protocol import Hooks, Pause, TrainResult
from stationkeep.trainers.controller.late_variables import LateVariables
from stationkeep.trainers.swaps import following_swaps


class RunnersLoop(Loop):
    """A runner's own loop, which shows its progress only in the global step and in the evaluator's batches."""

    def __init__(self, global_step: tf.Variable) -> None:
        self._global_step = global_step
        self._evaluated = 0

    def note_batch(self) -> None:
        self._evaluated += 1

    def pulse(self) -> tuple[int, int]:
        return 2 * (int(copies(self._global_step)[0].numpy()) + self._evaluated), 0


class RunnerEngine(Engine):
    """Calls a controller's runners. It looks them up at each use, since programs replace them between calls.

    Attributes:
        swapped_in: The average that the evaluator put into the model, in its last evaluation.
        on_eval_batch: Is called after each batch of a standard evaluator.
    """

    interruptible = ()

    def __init__(self, controller: Any, warn: Callable[[str], None]) -> None:
        self._controller, self._warn = controller, warn
        self.global_step, self.strategy = controller.global_step, controller.strategy
        self.late_variables: LateVariables | None = None
        self.swapped_in: str | None = None
        self.loop = loop = RunnersLoop(self.global_step)
        self.on_eval_batch = loop.note_batch
        manager = controller.checkpoint_manager
        holders = (controller.trainer, controller.evaluator, manager and manager.checkpoint)
        self.model = _first_attribute(holders, "model")
        self.optimizer = _first_attribute(holders, "optimizer")
        if not all(map(is_optimizer, tf.nest.flatten(self.optimizer))):
            self.optimizer = None  # Actions can adjust only Keras's.

    def prepare_training(self, hooks: Hooks, watched: Watched) -> None:
        if self.late_variables:
            self.late_variables.load("train", self.call_trainer)

    def call_trainer(
        self, steps: int, first_step_only: Callable[[], tf.Tensor] | None = None
    ) -> Output | None:
        """Calls the trainer's `train` under the summary writer.

        Args:
            first_step_only: Tells, in the graph, whether a step is its loop's first. No other then has summaries.
        """
        controller, interval = self._controller, self._controller.summary_interval

        def is_due() -> tf.Tensor:
            is_multiple = tf.equal(self.global_step % interval, 0)
            return is_multiple & first_step_only() if first_step_only else is_multiple

        is_recorded = is_due if interval else False
        with controller.summary_manager.summary_writer().as_default(), tf.summary.record_if(is_recorded):
            return controller.trainer.train(tf.constant(steps, tf.int32))

    def _call_evaluator(self, steps: int) -> Output | None:
        controller = self._controller
        if controller.evaluator is None:
            raise ValueError("`evaluator` is required to evaluate, and this `Controller` has none.")
        with controller.eval_summary_manager.summary_writer().as_default():
            return controller.evaluator.evaluate(tf.constant(steps, tf.int32))

    def train(self, step: int, steps: int, *, is_new_loop: bool, pause: Pause | None) -> TrainResult:
        output = self.call_trainer(steps)
        reached = int(self.global_step.numpy())
        if reached <= step:
            raise RuntimeError(
                f"`trainer.train({steps})` took `global_step` from {step} to {reached}. The trainer must advance "
                "it, by 1 a step; or its data has run out."
            )
        if reached != step + steps:
            self._warn("`trainer.train(num_steps)` did not advance `global_step` by `num_steps`.")
        return TrainResult(self._checked(output), reached, is_final=True)

    def evaluate(self, steps: int, *, interruptible: bool) -> Output:
        if self.late_variables:
            self.late_variables.load("eval", self._call_evaluator)
        with following_swaps(self.optimizer) as swapped, self._counting_batches():
            output = self._call_evaluator(steps)
        self.swapped_in = next(iter(swapped), None)
        return self._checked(output)

    def _counting_batches(self) -> contextlib.AbstractContextManager[Any]:
        """Follows the `eval_reduce` calls of a standard evaluator, unless its loop is compiled."""
        evaluator = self._controller.evaluator
        if not runners.evaluates_in_python(evaluator):
            return contextlib.nullcontext()
        return noting_calls(evaluator, "eval_reduce", self.on_eval_batch)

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

    def leave_out(self, request: Rollback, culprits: list[range]) -> None:
        if request.skip_batches:
            self._warn(
                "`skip_batches` has no effect, since a runner owns its input. It needs `stationkeep.GuardedController`."
            )


def _first_attribute(holders: tuple[Any, ...], name: str) -> Any:
    values = (getattr(holder, name, None) for holder in holders)
    return next((value for value in values if value is not None), None)
