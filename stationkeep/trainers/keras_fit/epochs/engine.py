"""How `fit` calls its loop: in epochs, between Keras's callbacks."""

import contextlib
from collections.abc import Callable
from typing import Any

from stationkeep._compat import keras_fit as compat
from stationkeep._compat.layers import keras_of, replaced
from stationkeep.actions.base import Output
from stationkeep.actions.run import Rollback
from stationkeep.optimization.adapters import adapters_in, showing
from stationkeep.optimization.ema_config import UNNAMED
from stationkeep.optimization.finishing import finishing, watching
from stationkeep.optimization.variables import distinct
from stationkeep.session.engine import LoopEngine, Watched
from stationkeep.step.loop import GuardedLoop
from stationkeep.step.protocol import Hooks, Pause, TrainResult
from stationkeep.trainers.keras_fit.epochs.steps import EpochSteps, Fit
from stationkeep.trainers.keras_fit.epochs.validation import Validation
from stationkeep.trainers.keras_fit.step import KerasOutput, KerasStep, as_json, as_logs


class KerasEngine(LoopEngine):
    """Trains the model as it is compiled now. A callback that compiles it again makes the engine outdated."""

    def __init__(self, fit: Fit, loop: GuardedLoop, step: KerasStep) -> None:
        super().__init__(loop)
        self.fit = fit
        self._steps = EpochSteps(fit, loop, step)
        self._validate = Validation(loop.variables, step, fit.callbacks, self._steps.last_batch, fit.warn)
        self._validation_logs: Output = {}
        self._swaps = [each for each in fit.callbacks.hooks.callbacks if keras_of(each, "SwapEMAWeights")]
        self.scored_average = UNNAMED if self._swaps else None
        fit.callbacks.use(loop.variables)
        fit.callbacks.compiles.are_pending = False

    @property
    def is_outdated(self) -> bool:
        return self.fit.callbacks.compiles.are_pending

    def obstacle_to_saving(self) -> str | None:
        return "a callback has compiled the model again" if self.is_outdated else None

    def prepare_training(self, hooks: Hooks, watched: Watched) -> None:
        # As in Keras, the step is traced after `on_train_begin`.
        if not self.fit.callbacks.has_begun:
            self._begin_training()
        if not self.is_outdated:
            # A check of the weights after each batch would cost more than it saves.
            super().prepare_training(hooks, list if self.fit.callbacks.by_batch["train"] else watched)

    def _begin_training(self) -> None:
        state, epochs = self.fit.state, self.fit.epochs
        if state.began_at is None:
            state.epoch = max(state.epoch, epochs.first)
        state.has_data = True
        self.model.stop_training = False
        with contextlib.ExitStack() as stack:
            # Keras builds them later, so that a file of weights which a callback loads now gives them no state.
            for adapter in self.loop.variables.optimizers.new:
                for optimizer in adapter.layers().values():
                    stack.enter_context(replaced(optimizer, load_own_variables=lambda store: None))
            self.fit.callbacks.begin(has_epochs_left=state.epoch < epochs.end)

    def train(self, step: int, steps: int, *, is_new_loop: bool, pause: Pause | None) -> TrainResult:
        return self._steps.train(step, steps, is_new_loop=is_new_loop, pause=pause)

    def recover_from_input(self) -> TrainResult | None:
        if result := super().recover_from_input():
            self.fit.state.has_applied |= "training_loss" in result.output
        return result

    def leave_out(self, request: Rollback, culprits: list[range]) -> None:
        super().leave_out(request, culprits)
        callbacks = self.fit.callbacks
        callbacks.has_begun_epoch = callbacks.has_begun_batch = self.model.stop_training = False

    def end_epoch(self, evaluate: Callable[[int], Output]) -> bool:
        """Validates with `evaluate`, and calls `on_epoch_end`. Returns False if a signal has cut that short."""
        state, epochs, position = self.fit.state, self.fit.epochs, self.loop.position
        assert state.logs is not None
        self._steps.open_epoch(0)
        logs = as_logs(state.logs)
        # This waits until the guards have run, since a rollback cannot undo the data's own hook.
        if compat.is_keras3(self.loop.setup.keras):
            position.passes.end_epoch()
        has_data = self.loop.setup.eval_stream is not None
        validates = has_data and compat.validates(self.model, state.epoch, epochs.validation_freq)
        with contextlib.ExitStack() as scored_weights:
            if validates:
                scored_weights.enter_context(self.averaged_weights())
                if not evaluate(epochs.validation_steps or -1):
                    return False
                logs |= {f"val_{name}": value for name, value in self._validation_logs.items()}
            if self._swaps and (validates or any(each.swap_on_epoch for each in self._swaps)):
                # A callback that acts on a score gets the weights behind it.
                averages = (adapter.averages.built_in for adapter in adapters_in(self.optimizer))
                scored_weights.enter_context(showing([each for each in averages if each is not None]))
            for each in self._swaps:  # Its own swap would outlast the epoch, and so reach the checkpoint.
                scored_weights.enter_context(replaced(each, swap_on_epoch=False))
            scores = dict(logs)
            self.fit.callbacks.hooks.on_epoch_end(state.epoch, logs)
        position.passes.end_epoch()
        state.last_logs = as_json(scores)
        state.epoch += 1
        state.began_at = state.logs = None
        self.model.stop_training |= state.stops
        return True

    def evaluate(self, steps: int, *, interruptible: bool) -> Output | None:
        if (logs := self._validate(steps, ends_epoch=interruptible)) is None:
            return None
        if interruptible:
            self._validation_logs = logs
        return KerasOutput({"validation_loss" if k == "loss" else k: v for k, v in as_json(logs).items()})

    def _wrappers(self) -> list[Any]:
        return [adapter.ema for adapter in adapters_in(self.optimizer) if adapter.ema is not None]

    def averaged_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Shows our wrapper's averages. Keras puts those of `use_ema=True` into the model only at the end."""
        return showing(self._wrappers())

    def end_training(self) -> bool:
        """Leaves the model with the weights that were scored: the averages, or what a callback chooses.

        Returns whether a callback has chosen.
        """
        last_logs = self.fit.state.last_logs
        with contextlib.ExitStack() as stack:
            if self.fit.epochs.end > 0:
                for wrapper in self._wrappers():
                    stack.enter_context(finishing(wrapper))
                if all(each.ema is None for each in adapters_in(self.model.optimizer)):
                    compat.finalize(self.model, self.loop.setup.keras)
            have_changed = watching(distinct(self.model.trainable_variables))
            self.fit.callbacks.hooks.on_train_end(last_logs and as_logs(last_logs))
            return have_changed()
