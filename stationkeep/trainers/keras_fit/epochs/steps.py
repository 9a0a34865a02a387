"""The training steps of an epoch, with Keras's callbacks around its batches."""

import dataclasses
import math
import time
from collections.abc import Callable

from stationkeep._compat import keras_fit as compat
from stationkeep.actions.base import Output
from stationkeep.data.sources.array_source import ArraySource
from stationkeep.data.sources.python_source import IndexedSource
from stationkeep.step.loop import GuardedLoop
from stationkeep.step.protocol import SKIP_LIMIT, Pause, TrainResult
from stationkeep.trainers.keras_fit.epochs.callbacks import Callbacks
from stationkeep.trainers.keras_fit.epochs.state import Epochs, EpochState
from stationkeep.trainers.keras_fit.step import LOGS, KerasStep, as_json

_SECONDS_BETWEEN_UPDATES = 0.25


@dataclasses.dataclass
class Fit:
    """What lasts for a whole call of `fit`, even if a callback compiles the model again."""

    epochs: Epochs
    state: EpochState
    callbacks: Callbacks
    shows_progress: bool
    warn: Callable[[str], None]


class EpochSteps:
    """Runs a loop in pieces: of `steps_per_execution` if a callback needs each batch, else for the progress bar."""

    def __init__(self, fit: Fit, loop: GuardedLoop, step: KerasStep) -> None:
        self._fit, self._loop, self._step = fit, loop, step
        self._model = loop.setup.model
        self._is_keras3 = compat.is_keras3(loop.setup.keras)
        self._per_execution = compat.steps_per_execution(self._model)
        # Workers have to make the same calls, whatever their clocks say.
        self._paces = fit.shows_progress and loop.setup.replicas.workers == 1
        self._paced_steps = 1
        self._may_overflow = any(
            each.loss_scale.variable is not None for each in loop.setup.adapters.values()
        )

    def open_epoch(self, step: int) -> int:
        """Begins an epoch at `step`, unless one is under way. Returns the step at which it began."""
        state, callbacks = self._fit.state, self._fit.callbacks
        if state.began_at is None:
            self._model.reset_metrics()
            state.began_at, state.has_applied = step, False
            callbacks.hooks.on_epoch_begin(state.epoch)
            self._loop.position.passes.begin_epoch()
        elif not callbacks.has_begun_epoch:
            with callbacks.repeating():
                callbacks.hooks.on_epoch_begin(state.epoch)
        callbacks.has_begun_epoch = True
        return state.began_at

    def train(self, step: int, steps: int, *, is_new_loop: bool, pause: Pause | None) -> TrainResult:
        """Takes up to `steps` steps, and none beyond the end of the epoch."""
        state, compiles = self._fit.state, self._fit.callbacks.compiles
        end = step + steps
        began_at = self.open_epoch(step)
        if pause:  # The epoch may end first.
            pause.step = int(min(pause.step, step + self._left_in_epoch(step - began_at)))
        while True:
            done = step - began_at
            count = int(min(end - step, self._left_in_epoch(done), self._piece_size(done)))
            result, logs = self._take_piece(step, count, done, is_new_loop, pause)
            step, is_new_loop = result.step, False
            is_epoch_over = state.logs is not None or not state.has_data
            is_cut_short = result.interrupted or result.skipped_in_a_row >= SKIP_LIMIT or compiles.are_pending
            if is_epoch_over or is_cut_short or step >= end:
                output = result.output | (as_json(logs) if state.has_applied else {})
                return dataclasses.replace(result, output=output, has_data=state.has_data)

    def _take_piece(
        self, step: int, count: int, done: int, is_new_loop: bool, pause: Pause | None
    ) -> tuple[TrainResult, Output]:
        """Takes `count` steps between the batch hooks, `done` steps into the epoch. Returns their logs too."""
        state, callbacks = self._fit.state, self._fit.callbacks
        began = time.perf_counter()
        if count and not (callbacks.has_begun_batch or callbacks.compiles.are_pending):
            callbacks.hooks.on_train_batch_begin(done)
            callbacks.has_begun_batch = True
        # After a callback has compiled the model, the batch that has begun is left to the next loop.
        is_outdated = callbacks.compiles.are_pending
        callbacks.has_begun_batch &= is_outdated
        result = self._loop.train(step, 0 if is_outdated else count, is_new_loop=is_new_loop, pause=pause)
        logs = self._step.batch_logs("train", result.output.pop(LOGS))
        state.has_applied |= "training_loss" in result.output
        if taken := result.step - step:
            seconds = max(time.perf_counter() - began, 1e-6)
            self._paced_steps = max(1, int(taken * _SECONDS_BETWEEN_UPDATES / seconds))
            by_batch = callbacks.by_batch["train"]
            if by_batch:
                compat.count_steps(self._model, result.step)
            if result.skipped and not self._may_overflow:
                callbacks.tell_of_skips(done + taken - 1, are_all_of_the_epoch=False)
            callbacks.hooks.on_train_batch_end(self.last_batch(done, taken, by_batch), dict(logs))
        if state.logs is None and not is_outdated:
            self._end_steps_if_over(done + taken, result.has_data, logs)
        return result, logs

    def _left_in_epoch(self, done: int) -> float:
        if self._fit.state.logs is not None:
            return 0
        in_pass, steps = self._loop.position.passes.batches_left(), self._fit.epochs.steps
        if steps and self._is_keras3:  # It ends an execution that it has begun.
            steps += -steps % self._per_execution
        return min(math.inf if in_pass is None else in_pass, steps - done if steps else math.inf)

    def _piece_size(self, done: int) -> float:
        # Keras looks at `stop_training` only after a batch.
        if self._fit.callbacks.by_batch["train"] or self._model.stop_training:
            return self._per_execution - done % self._per_execution
        return max(self._paced_steps, self._per_execution) if self._paces else math.inf

    def last_batch(self, done: int, steps: int, by_batch: bool) -> int:
        """Returns the number that Keras gives a batch-end hook, when `steps` have followed `done` others."""
        if by_batch and not done % self._per_execution:
            return compat.number_at_batch_end(self._loop.setup.keras, done, steps, self._per_execution)
        return done + steps - 1

    def _end_steps_if_over(self, done: int, has_data: bool, logs: Output) -> None:
        """Sets the epoch's logs if it has had its steps, and begins the data's next pass where Keras would."""
        state, steps, position = self._fit.state, self._fit.epochs.steps, self._loop.position
        state.stops = bool(self._model.stop_training)
        is_full = state.stops or (steps is not None and done >= steps)
        is_pass_over = not has_data or position.passes.batches_left() == 0
        if not (is_full or is_pass_over):
            return
        is_empty = not position.passes.batch
        spans_passes = not done or (isinstance(position.source, ArraySource) and not self._is_keras3)
        if steps and spans_passes and not (is_full or is_empty):
            return position.passes.next_pass()
        if not is_full and (steps or is_empty):
            state.has_data = self._is_keras3 and not is_empty
            self._fit.warn(
                "The data ran out before `steps_per_epoch * epochs` batches, which ends "
                f"{'the epoch' if state.has_data else 'the training'}. Give more, for example with `.repeat()`."
            )
        if is_empty and not done:
            state.began_at = None
            return
        if done and not (state.has_applied or self._may_overflow):
            self._fit.callbacks.tell_of_skips(done - 1, are_all_of_the_epoch=True)
            state.stops = bool(self._model.stop_training)
        logs = self._step.epoch_logs("train", logs)
        state.logs = as_json(logs if state.has_applied else {name: logs[name] * math.nan for name in logs})
        restarts_each_epoch = isinstance(position.source, IndexedSource) and not self._is_keras3
        if is_pass_over or not steps or restarts_each_epoch:
            position.passes.next_pass()
