"""Runs a Keras callback as an action."""

import re
from typing import Any

import tensorflow as tf

from stationkeep._compat.callback_model import CallbackModel
from stationkeep._compat.keras_fit import needs_batch_hooks
from stationkeep._compat.layers import keras_of
from stationkeep.actions.base import Action, Output
from stationkeep.actions.callback_memory import CallbackMemory
from stationkeep.actions.run import Run
from stationkeep.checkpoints.objects.graph import read
from stationkeep.optimization.adapters import adapters_in, rate_holders_in
from stationkeep.reporting import values

_KERAS_NAMES = {"training_loss": "loss", "validation_loss": "loss"}
# Keras 3 asks the compiled metrics which way is better, and the model that callbacks see here has none.
_MODES = {
    "max": re.compile(r"(^|_)(acc|accuracy|auc|precision|recall|f1_score|iou)$"),
    "min": re.compile(r"(^|_)(loss|error|mae|mse|rmse|crossentropy)$"),
}


class KerasCallback(Action):
    """Runs a tf_keras or Keras 3 callback. An epoch ends with each evaluation, or each loop if there are none.

    ```python
    trainer.add_action(actions.KerasCallback(keras.callbacks.ReduceLROnPlateau(patience=2)))
    ```

    The logs have Keras's names, such as `loss` and `val_loss`. The train batch hooks fire once per inner loop,
    and the test batch hooks never. The attributes that the callback's hooks change are saved and rolled back
    with the run. With an averaging optimizer, `on_epoch_end` sees the averages that were scored.
    """

    on = ("train", "eval")

    def __init__(self, callback: Any) -> None:
        if not keras_of(callback, "Callback"):
            raise TypeError(f"`callback` must be an instance of a Keras `Callback`. Received: {callback!r}")
        self.callback = callback
        self.__name__ = f"KerasCallback({type(callback).__name__})"
        self.state = {
            "epoch": 0,
            # The steps taken in this epoch; None between two epochs.
            "steps": None,
            "loop_start": None,
            "sums": {},
        }
        self._memory = CallbackMemory(callback)
        self._logs: Output = {}
        self._has_begun = self._has_had_epoch_hook = False

    def build(self, run: Run) -> None:
        ours, theirs = keras_of(self.callback, "Callback"), keras_of(run.model, "Layer")
        if theirs not in (None, ours):
            raise ValueError(
                f"The model is from {theirs} and the callback from {ours}. Take both from one Keras."
            )
        self._model = CallbackModel(run.model, run.optimizer)
        models = [each for each in tf.nest.flatten(run.model) if getattr(each, "built", True)]
        variables = [variable for model in models for variable in getattr(model, "variables", ())]
        for adapter in adapters_in(run.optimizer):
            if adapter.is_built:
                variables.extend(adapter.variables())
        self._memory.run_variables = variables
        if ours == "keras" and getattr(self.callback, "mode", None) == "auto":
            monitor = getattr(self.callback, "monitor", "")
            self.callback.mode = next((mode for mode in _MODES if _MODES[mode].search(monitor)), "auto")

    def begin(self, run: Run) -> None:
        callback, state = self.callback, self.state
        callback.set_params({"epochs": None, "steps": None, "verbose": 0})
        callback.set_model(self._model)
        if run.is_training and (state["epoch"] or state["steps"] is not None):
            self._begin_again(run)
        else:
            with self._memory.beginning():
                if run.is_training:
                    callback.on_train_begin({})
        self._has_begun = run.is_training
        self._memory.recall(state)
        self._memory.record(state)

    def _begin_again(self, run: Run) -> None:
        """Repeats the begin hooks after a resume, so that the callback opens its files and starts its timers.

        Any change that they make to a learning rate is undone, since their first call has already made it.
        """
        callback, state = self.callback, self.state
        if keras_of(callback, "CSVLogger"):
            callback.append = True  # Otherwise it would erase the earlier epochs.
        rates = [adapter.learning_rate.variable for adapter in rate_holders_in(run.optimizer)]
        kept = [(rate, read(rate)) for rate in rates if rate is not None]
        with self._memory.beginning():
            callback.on_train_begin({})
        if state["steps"] is not None:
            callback.on_epoch_begin(state["epoch"], {})
        if state["loop_start"] is not None:
            callback.on_train_batch_begin(state["steps"], {})
        for variable, value in kept:
            variable.assign(value)

    def after_rollback(self, run: Run) -> None:
        self._memory.recall(self.state)

    def before_loop(self, run: Run) -> None:
        state = self.state
        self._open_epoch()
        if state["loop_start"] is None:
            state["loop_start"] = run.step
            self.callback.on_train_batch_begin(state["steps"], {})
        self._settle()

    def __call__(self, output: Output) -> None:
        run = self.run
        logs = {_KERAS_NAMES.get(name, name): value for name, value in values.scalars(values.plain(output))}
        self._model.count_steps(run.step)
        if run.phase == "eval":
            self.callback.on_test_begin({})
            self.callback.on_test_end(dict(logs))
        if not run.is_training:
            return
        self._open_epoch()
        if run.phase == "eval":
            scores = {f"val_{name.removeprefix('val_')}": logs[name] for name in logs}
            self._close_epoch(output, scores, "val_")
        else:
            self._close_loop(logs)
            if not run.evaluates:
                self._close_epoch(output, {}, "")
        self._settle()

    def end(self, outcome: str) -> None:
        if self._has_begun:
            self._has_begun = False
            self.callback.on_train_end(self._logs)

    def _open_epoch(self) -> None:
        if self.state["steps"] is None:
            self.state["steps"] = 0
            self._has_had_epoch_hook = True
            self.callback.on_epoch_begin(self.state["epoch"], {})

    def _close_loop(self, logs: Output) -> None:
        state = self.state
        steps = 0 if state["loop_start"] is None else self.run.step - state["loop_start"]
        state["steps"] += steps
        state["loop_start"] = None
        applied = steps - logs.pop("skipped_steps", 0)
        for name, value in logs.items():
            if name.startswith("learning_rate"):  # Keras logs the last rate, not the mean.
                state["sums"][name] = [value, 1]
            elif applied > 0:
                total, count = state["sums"].get(name, (0.0, 0))
                state["sums"][name] = [total + value * applied, count + applied]
        self.callback.on_train_batch_end(state["steps"] - 1, self._means())

    def _means(self) -> Output:
        return {name: total / count for name, (total, count) in self.state["sums"].items()}

    def _close_epoch(self, output: Output, scores: Output, prefix: str) -> None:
        given = self._means() | scores
        self._logs = logs = dict(given)
        self._has_had_epoch_hook = True
        self.callback.on_epoch_end(self.state["epoch"], logs)
        # A callback may compute a metric for the next one to monitor.
        output |= {
            name.removeprefix(prefix): logs[name]
            for name in logs
            if name not in given and name.startswith(prefix)
        }
        self.state.update(epoch=self.state["epoch"] + 1, steps=None, loop_start=None, sums={})

    def _settle(self) -> None:
        # Recording the callback's attributes reads their arrays, so it follows only hooks that may have changed them.
        if self._has_had_epoch_hook or needs_batch_hooks(self.callback, "train"):
            self._memory.record(self.state)
        self._has_had_epoch_hook = False
        if self._model.stop_training:
            self._model.stop_training = False
            self.run.request_stop(f"{type(self.callback).__name__} set `stop_training`")
