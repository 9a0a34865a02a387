"""Validates as `model.fit` does, with Keras's callbacks around the batches."""

from collections.abc import Callable

import tensorflow as tf

from stationkeep._compat import keras_fit as compat
from stationkeep.actions.base import Output
from stationkeep.optimization.variables import Undo
from stationkeep.step.evaluation import Evaluator
from stationkeep.step.variables import RunVariables
from stationkeep.trainers.keras_fit.epochs.callbacks import Callbacks
from stationkeep.trainers.keras_fit.step import LOGS, KerasStep


class Validation:
    """Scores the validation data.

    Args:
        last_batch: Numbers a batch for `on_test_batch_end`, as `EpochSteps.last_batch` does.
    """

    def __init__(
        self,
        variables: RunVariables,
        step: KerasStep,
        callbacks: Callbacks,
        last_batch: Callable[[int, int, bool], int],
        warn: Callable[[str], None],
    ) -> None:
        self._setup, self._step, self._callbacks = variables.traced.setup, step, callbacks
        self._last_batch = last_batch
        self._undo = Undo(variables.of_step)
        # The loop itself puts back only the statistics that it has to even out between the replicas.
        evened = [
            variable
            for variable in variables.statistics
            if variable.dtype.is_floating and variable.aggregation != tf.VariableAggregation.SUM
        ]
        self._evaluator = Evaluator(variables, evened if self._setup.replicas.count > 1 else [], warn)

    def __call__(self, steps: int, *, ends_epoch: bool) -> Output | None:
        """Returns the logs, or None after a signal.

        The validation that `ends_epoch` calls the callbacks, and leaves its traces in seeds and metrics, as in Keras.
        Any other leaves none.
        """
        before = self._undo.read()
        logs = None
        try:
            logs = self._validate(steps, ends_epoch)
        finally:
            if logs is None or not ends_epoch:
                self._undo.restore(before)
        return logs

    def _validate(self, steps: int, ends_epoch: bool) -> Output | None:
        model, hooks = self._setup.model, self._callbacks.hooks
        stream = self._setup.required_eval_stream(steps)
        per_execution = compat.steps_per_execution(model)

        def is_stopped() -> bool:
            return ends_epoch and compat.is_keras3(self._setup.keras) and model.stop_evaluating

        if ends_epoch:
            model.stop_evaluating = False
            hooks.on_test_begin()
        model.reset_metrics()
        by_batch = (ends_epoch and self._callbacks.by_batch["test"]) or is_stopped()
        done = 0
        with self._evaluator.one_pass(steps) as score:
            end = min((n for n in (steps, stream.source.length()) if n is not None and n >= 0), default=None)
            while True:
                count = -1 if end is None else end - done
                if by_batch:
                    hooks.on_test_batch_begin(done)
                    count = per_execution if end is None else min(count, per_execution)
                scored = score(count, interruptible=ends_epoch)
                if scored.interrupted:
                    return None
                logs = self._step.batch_logs("eval", scored.output[LOGS])
                if by_batch and scored.batches:
                    hooks.on_test_batch_end(self._last_batch(done, scored.batches, by_batch), dict(logs))
                done += scored.batches
                if scored.batches != count or done == end or is_stopped():
                    break
        if not done:
            raise stream.empty_error()
        logs = self._step.epoch_logs("eval", logs)
        if ends_epoch:
            hooks.on_test_end(dict(logs))
        return logs
