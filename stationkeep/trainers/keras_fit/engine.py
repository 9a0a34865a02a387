"""The guarded engine in epochs, with Keras's callbacks around its batches."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat import keras_fit as compat
from stationkeep._compat.layers import keras_of, replaced
from stationkeep.actions.base import Output
from stationkeep.actions.run import SKIP_LIMIT, Rollback
from stationkeep.checkpoints.extras import Extras, Saveable
from stationkeep.data.position import Kept
from stationkeep.data.replay import only_a_warning
from stationkeep.data.sources.array_source import ArraySource
from stationkeep.data.sources.python_source import IndexedSource
from stationkeep.optimization.adapters import adapters_in, showing
from stationkeep.optimization.ema_config import UNNAMED
from stationkeep.optimization.finishing import finishing, watching
from stationkeep.optimization.variables import Undo, distinct
from stationkeep.step.guarded_engine import GuardedEngine
from stationkeep.step.protocol import Hooks, TrainResult
from stationkeep.step.setup import Setup
from stationkeep.step.step import TracedStep
from stationkeep.trainers.keras_fit.callbacks import Callbacks
from stationkeep.trainers.keras_fit.epochs import Epochs, EpochState
from stationkeep.trainers.keras_fit.step import LOGS, KerasOutput, KerasStep, as_logs

_SECONDS_BETWEEN_UPDATES = 0.25


class KerasEngine(GuardedEngine):
    """A loop is run in pieces: of `steps_per_execution` if a callback needs each batch, else for the progress bar.

    Args:
        make_callbacks: From the steps in an epoch.
        earlier: The engine that a callback has outdated. This one takes over its epoch, data and callbacks.
    """

    _step: KerasStep

    def __init__(
        self,
        setup: Setup,
        epochs: Epochs,
        make_callbacks: Callable[[int | None], Callbacks],
        warn: Callable[[str], None],
        *,
        is_resumable: bool,
        kept: Kept,
        shows_progress: bool,
        on_traced: Callable[[TracedStep], None],
        earlier: "KerasEngine | None",
    ) -> None:
        super().__init__(
            setup, KerasStep(setup), warn, is_resumable=is_resumable, kept=kept, on_traced=on_traced
        )
        self.epochs, self.state, self._is_keras3 = epochs, EpochState(), compat.is_keras3(setup.keras)
        self._per_execution = compat.steps_per_execution(self.model)
        # Whether `on_epoch_begin`, and `on_train_batch_begin`, have been called for what is under way.
        self._announced = self._has_begun_batch = False
        if earlier:
            self.state, self._position = earlier.state, earlier._position
            self._announced, self._has_begun_batch = earlier._announced, earlier._has_begun_batch
            self.state.compiled_at = int(self.global_step.numpy())
        self._position.leave_passes_to_the_caller()
        if not shows_progress:
            self._position.replay.display = only_a_warning
        self.steps_per_epoch = epochs.steps or self._position.source.length()
        self.callbacks: Callbacks = earlier.callbacks if earlier else make_callbacks(self.steps_per_epoch)
        self.callbacks.use(self._variables.all)
        self.callbacks.compiles.are_pending = False
        # Workers have to make the same calls, whatever their clocks say.
        self._paces = shows_progress and setup.replicas.workers == 1
        self._piece = 1
        self._may_overflow = any(each.dynamic_scale is not None for each in self.adapters.values())
        self._validation_logs: Output = {}
        self._swaps = [each for each in self.callbacks.hooks.callbacks if keras_of(each, "SwapEMAWeights")]
        self.scored_average = UNNAMED if self._swaps else None

    def saveables(self, *, training: bool) -> dict[str, Saveable]:
        return {"epoch": self.state, **super().saveables(training=training), "callbacks": self.callbacks}

    def prepare_training(self, hooks: Hooks, watched: Callable[[], list[tf.Variable]]) -> None:
        if not self.callbacks.has_begun:
            self._begin_training()
        if not self.outdated_by():
            # A check of the weights after each batch would cost more than it saves.
            super().prepare_training(hooks, list if self.callbacks.by_batch["train"] else watched)

    def _begin_training(self) -> None:
        if self.state.began_at is None:
            self.state.epoch = max(self.state.epoch, self.epochs.first)
        self.model.stop_training, self.state.has_data = False, True
        with contextlib.ExitStack() as stack:
            # Keras builds them later, so that a file of weights which a callback loads now gives them no state.
            for optimizer in (
                each for adapter in self.built.optimizers for each in adapter.layers().values()
            ):
                stack.enter_context(replaced(optimizer, load_own_variables=lambda store: None))
            self.callbacks.begin(has_epochs_left=self.state.epoch < self.epochs.end)
        self._trainable = self._setup.trainable_ids()  # As in Keras, the step is traced after this hook.

    def outdated_by(self) -> str | None:
        return "a callback has compiled the model again" if self.callbacks.compiles.are_pending else None

    def check_before_save(self) -> None:
        if reason := self.outdated_by():
            raise RuntimeError(f"This step cannot be saved, because {reason}.")
        super().check_before_save()

    def sound_state(self, *, of_evaluation: bool) -> Callable[[], None] | None:
        """The end of an epoch runs callbacks too."""
        variables, extras = super().sound_state(of_evaluation=of_evaluation), Extras()
        if not (variables and of_evaluation):
            return variables
        for part in (parts := (self.state, self.callbacks)):
            part.save_to(extras)

        def put_back() -> None:
            variables()
            for part in parts:
                part.restore_from(extras)

        return put_back

    def recover_from_input(self) -> TrainResult | None:
        if result := super().recover_from_input():
            self.state.has_applied |= "training_loss" in result.output
        return result

    def _open_epoch(self, step: int) -> int:
        """Returns the step at which it began."""
        state = self.state
        if state.began_at is None:
            self.model.reset_metrics()
            state.began_at, state.has_applied = step, False
            self.callbacks.hooks.on_epoch_begin(state.epoch)
            self._position.begin_epoch()
        elif not self._announced:
            with self.callbacks.repeating():
                self.callbacks.hooks.on_epoch_begin(state.epoch)
        self._announced = True
        return state.began_at

    def skip_batches(self, request: Rollback, culprits: list[range]) -> None:
        super().skip_batches(request, culprits)
        self._announced = self._has_begun_batch = self.model.stop_training = False

    def train(self, step: int, steps: int, *, is_new_loop: bool) -> TrainResult:
        state, hooks, end = self.state, self.callbacks.hooks, step + steps
        began_at, by_batch = self._open_epoch(step), self.callbacks.by_batch["train"]
        if self._pause:  # The epoch may end first.
            self._pause = (
                int(min(self._pause[0], step + self._left_in_epoch(step - began_at))),
                self._pause[1],
            )
        while True:
            done, began = step - began_at, time.perf_counter()
            count = int(min(end - step, self._left_in_epoch(done), self._piece_size(done, by_batch)))
            if count and not (self._has_begun_batch or self.outdated_by()):
                hooks.on_train_batch_begin(done)
                self._has_begun_batch = True
            if is_outdated := bool(self.outdated_by()):
                count = 0
            self._has_begun_batch &= is_outdated
            result = super().train(step, count, is_new_loop=is_new_loop)
            logs = self._step.batch_logs("train", result.output.pop(LOGS))
            state.has_applied |= "training_loss" in result.output
            if result.step > step:
                self._note_pace(result.step - step, time.perf_counter() - began)
                if by_batch:
                    compat.count_steps(self.model, result.step)
                if result.output["skipped_steps"] and not self._may_overflow:
                    self.callbacks.tell_of_skips(result.step - began_at - 1, are_all_of_the_epoch=False)
                hooks.on_train_batch_end(self._last_batch(done, result.step - step, by_batch), dict(logs))
            step, is_new_loop = result.step, False
            if state.logs is None and not is_outdated:
                self._end_steps_if_over(step - began_at, result.has_data, logs)
            if (
                state.logs is not None
                or self.outdated_by()
                or not state.has_data
                or step >= end
                or result.interrupted
                or result.skipped_in_a_row >= SKIP_LIMIT
            ):
                output = result.output | (
                    {k: _as_json(v) for k, v in logs.items()} if state.has_applied else {}
                )
                return dataclasses.replace(result, output=output, has_data=state.has_data)

    def _left_in_epoch(self, done: int) -> float:
        if self.state.logs is not None:
            return 0
        in_pass, steps = self._position.left_in_pass(), self.epochs.steps
        if steps and self._is_keras3:  # It ends an execution that it has begun.
            steps += -steps % self._per_execution
        return min(math.inf if in_pass is None else in_pass, steps - done if steps else math.inf)

    def _piece_size(self, done: int, by_batch: bool) -> float:
        if by_batch or self.model.stop_training:  # Keras looks at that only after a batch.
            return self._per_execution - done % self._per_execution
        return max(self._piece, self._per_execution) if self._paces else math.inf

    def _note_pace(self, steps: int, seconds: float) -> None:
        self._piece = max(1, int(steps * _SECONDS_BETWEEN_UPDATES / max(seconds, 1e-6)))

    def _last_batch(self, done: int, steps: int, by_batch: bool) -> int:
        if by_batch and not done % self._per_execution:
            return compat.number_at_batch_end(self._setup.keras, done, steps, self._per_execution)
        return done + steps - 1

    def _end_steps_if_over(self, done: int, has_data: bool, logs: Output) -> None:
        state, passes, steps, source = self.state, self._position, self.epochs.steps, self._position.source
        state.stops = bool(self.model.stop_training)
        is_full = state.stops or (steps is not None and done >= steps)
        is_pass_over = not has_data or passes.left_in_pass() == 0
        if not (is_full or is_pass_over):
            return
        is_empty = not passes.in_pass
        if (
            not is_full
            and steps
            and not is_empty
            and (not done or (isinstance(source, ArraySource) and not self._is_keras3))
        ):
            return passes.next_pass()  # The epoch goes on in the next.
        if not is_full and (steps or is_empty):
            state.has_data = self._is_keras3 and not is_empty
            self._warn(
                "The data ran out before `steps_per_epoch * epochs` batches, which ends "
                f"{'the epoch' if state.has_data else 'the training'}. Give more, for example with `.repeat()`."
            )
        if is_empty and not done:
            state.began_at = None
            return
        if done and not (state.has_applied or self._may_overflow):
            self.callbacks.tell_of_skips(done - 1, are_all_of_the_epoch=True)
            state.stops = bool(self.model.stop_training)
        logs = self._step.epoch_logs("train", logs)
        state.logs = {
            name: _as_json(value if state.has_applied else value * math.nan) for name, value in logs.items()
        }
        if is_pass_over or not steps or (isinstance(source, IndexedSource) and not self._is_keras3):
            passes.next_pass()

    def end_epoch(self, evaluate: Callable[[int], Output]) -> bool:
        """Validates with `evaluate`, and calls `on_epoch_end`. False if a signal cut it short."""
        state = self.state
        assert state.logs is not None
        self._open_epoch(0)
        logs = as_logs(state.logs)
        if self._is_keras3:  # Not before the guards have run: a rollback cannot undo the data's own hook.
            self._position.end_epoch()
        validates = self._setup.eval_stream is not None and compat.validates(
            self.model, state.epoch, self.epochs.validation_freq
        )
        with contextlib.ExitStack() as scored_weights:
            if validates:
                scored_weights.enter_context(self.averaged_weights())
                if not evaluate(self.epochs.validation_steps or -1):
                    return False
                logs |= {f"val_{name}": value for name, value in self._validation_logs.items()}
            if validates or any(each.swap_on_epoch for each in self._swaps):
                # A callback that acts on a score gets the weights behind it.
                scored_weights.enter_context(showing(self._swapped_averages()))
            for each in self._swaps:  # Its own swap would outlast the epoch, and so reach the checkpoint.
                scored_weights.enter_context(replaced(each, swap_on_epoch=False))
            scores = dict(logs)
            self.callbacks.hooks.on_epoch_end(state.epoch, logs)
        self._position.end_epoch()
        state.last_logs = {name: _as_json(value) for name, value in scores.items()}
        state.epoch, state.began_at, state.logs = state.epoch + 1, None, None
        self.model.stop_training |= state.stops
        return True

    def evaluate(self, steps: int, *, interruptible: bool) -> Output | None:
        """An epoch's validation leaves its traces in seeds and metrics, as in Keras. Any other leaves none."""
        undo = Undo(self._variables.train)
        before, logs = undo.read(), None
        try:
            logs = self._validate(steps, is_epochs=interruptible)
        finally:
            if logs is None or not interruptible:
                undo.restore(before)
        if logs is None:
            return None
        if interruptible:
            self._validation_logs = logs
        return KerasOutput({"validation_loss" if k == "loss" else k: _as_json(v) for k, v in logs.items()})

    def _validate(self, steps: int, *, is_epochs: bool) -> Output | None:
        stream, hooks = self._setup.required_eval_stream(steps), self.callbacks.hooks
        by_batch, done = is_epochs and self.callbacks.by_batch["test"], 0
        if is_epochs:
            self.model.stop_evaluating = False
            hooks.on_test_begin()
        self.model.reset_metrics()
        is_stopped = lambda: is_epochs and self._is_keras3 and self.model.stop_evaluating  # noqa: E731
        by_batch = by_batch or is_stopped()
        with stream.evaluation_pass(self._warn, is_whole=steps == -1) as iterator, self._scoring() as score:
            lengths = [n for n in (steps, stream.source.length()) if n is not None and n >= 0]
            end = min(lengths, default=None)
            while True:
                count = -1 if end is None else end - done
                if by_batch:
                    hooks.on_test_batch_begin(done)
                    count = self._per_execution if end is None else min(count, self._per_execution)
                scored = score(iterator, count, interruptible=is_epochs)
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
        if is_epochs:
            hooks.on_test_end(dict(logs))
        return logs

    def averaged_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Not those of `use_ema=True`, which Keras puts into the model only at the end."""
        return showing(adapter.ema for adapter in adapters_in(self.optimizer) if adapter.ema is not None)

    def _swapped_averages(self) -> list[Any]:
        """Returns the averages of `use_ema=True`, if a `SwapEMAWeights` has them scored."""
        averages = (adapter.built_in_average for adapter in adapters_in(self.optimizer))
        return [each for each in averages if each is not None] if self._swaps else []

    def end_training(self) -> bool:
        """Leaves the model with the weights that were scored: the averages, or what a callback chooses.

        Returns whether a callback has chosen.
        """
        wrappers = [adapter.ema for adapter in adapters_in(self.optimizer) if adapter.ema is not None]
        with contextlib.ExitStack() as stack:
            for wrapper in wrappers if self.epochs.end > 0 else ():
                stack.enter_context(finishing(wrapper))
            if self.epochs.end > 0 and all(each.ema is None for each in adapters_in(self.model.optimizer)):
                compat.finalize(self.model, self._setup.keras)
            have_changed = watching(distinct(self.model.trainable_variables))
            self.callbacks.hooks.on_train_end(self.state.last_logs and as_logs(self.state.last_logs))
            return have_changed()


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
