"""How a `Trainer` calls its loop and evaluates."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep.actions.base import Output
from stationkeep.optimization.adapters import emas_in, showing
from stationkeep.session.engine import LoopEngine
from stationkeep.step.evaluation import Evaluator
from stationkeep.step.loop import GuardedLoop
from stationkeep.step.protocol import Pause, TrainResult


class TrainerEngine(LoopEngine):
    def __init__(self, loop: GuardedLoop, warn: Callable[[str], None]) -> None:
        super().__init__(loop)
        variables = loop.variables
        # A metric that the user keeps outside the trainer is there to be read after an evaluation.
        totals = {id(v) for v in variables.found if v.aggregation == tf.VariableAggregation.SUM}
        self._evaluator = Evaluator(variables, [v for v in variables.of_step if id(v) not in totals], warn)

    def before_restore(self, *, training: bool) -> None:
        if training:
            self.loop.variables.require_same_trainable()

    def train(self, step: int, steps: int, *, is_new_loop: bool, pause: Pause | None = None) -> TrainResult:
        result = self.loop.train(step, steps, is_new_loop=is_new_loop, pause=pause)
        if "training_loss" in result.output:
            return result
        # No step was applied, so the metrics have seen nothing either.
        output = {k: v for k, v in result.output.items() if k.startswith(("learning_rate", "skipped_steps"))}
        return dataclasses.replace(result, output=output)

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
