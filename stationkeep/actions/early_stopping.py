"""Ends a run that has stopped improving."""

from stationkeep import _checks
from stationkeep.actions.base import Action, Output
from stationkeep.actions.scoring import Criterion


class EarlyStopping(Action):
    """Stops the run after `patience` evaluations in a row with no gain. A NaN is no gain.

    The count is saved and rolled back with the model, and starts afresh if `metric` or `mode` changes. A run
    that is continued after the stop ends again at its next evaluation, unless that is a gain.

    ```python
    actions.EarlyStopping("validation_loss", mode="min", patience=3)
    ```

    Args:
        metric: A name in the evaluation's output.
        mode: "min" or "max": which way is better.
        patience: How many evaluations without a gain end the run. Several at the same step count as one.
        min_delta: A score is a gain only if it beats the best so far by more than this.
    """

    changes_training = True
    on = "eval"

    def __init__(self, metric: str, mode: str, patience: int, min_delta: float = 0) -> None:
        self._criterion = Criterion(metric, mode)
        self.metric, self.mode = metric, mode
        self.patience = _checks.integer("patience", patience, minimum=1)
        self.min_delta = _checks.number("min_delta", min_delta, 0, ends="[)")
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.state.update(metric=self.metric, mode=self.mode, best=None, waited=0, step=None)

    def __call__(self, output: Output) -> None:
        value = self._criterion.score(output)
        state = self.state
        if (state["metric"], state["mode"]) != (self.metric, self.mode):
            self._start_afresh()
        if state["step"] == self.run.step:
            return
        state["step"] = self.run.step
        if self._criterion.beats(value, state["best"], self.min_delta):
            state.update(best=value, waited=0)
            return
        state["waited"] += 1
        if state["waited"] >= self.patience:
            count = "1 evaluation" if state["waited"] == 1 else f"{state['waited']} evaluations"
            best = "" if state["best"] is None else f" on {state['best']:.4g}"
            self.run.request_stop(f"{self.metric} has not improved{best} in {count}")
