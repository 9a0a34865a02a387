"""The plan of a `fit` in epochs, whose length in steps may be unknown until they end."""

from collections.abc import Callable

from stationkeep.actions.base import Output
from stationkeep.actions.triggers import next_multiple
from stationkeep.checkpoints.extras import Extras
from stationkeep.session.state import Plan, RunState
from stationkeep.trainers.keras_fit.engine import KerasEngine

_STEPS_PER_LOOP = 100


class EpochPlan(Plan):
    """The end of an epoch takes the place of the boundary's evaluation."""

    def __init__(self, engine: KerasEngine, steps_per_execution: int, *, saves_each_epoch: bool) -> None:
        self._engine, self._saves_each_epoch, epochs = engine, saves_each_epoch, engine.epochs
        self._loop = next_multiple(_STEPS_PER_LOOP - 1, steps_per_execution)
        self.target, self.eval_steps = (
            epochs.end,
            (epochs.validation_steps or -1) if engine.evaluates else None,
        )
        self.last_step = engine.steps_per_epoch and engine.steps_per_epoch * max(0, epochs.end - epochs.first)

    def progress(self, step: int) -> int:
        """An epoch that has begun is always finished, or the model would be ahead of its history."""
        state = self._engine.state
        return state.epoch if state.began_at is None else min(state.epoch, self.target - 1)

    def saved_progress(self, step: int, extras: Extras) -> int:
        return max(extras.values.get("epoch", {}).get("epoch", 0), self._engine.epochs.first)

    def loop_end(self, step: int) -> int:
        began_at = self._engine.state.began_at
        began_at = step if began_at is None else began_at
        return began_at + next_multiple(step - began_at, self._loop)

    def owes_evaluation(self, state: RunState, has_data: bool | None) -> bool:
        return self._engine.state.logs is not None and state.boundary.loop_start is None

    def evaluate(self, state: RunState, evaluate: Callable[[int], Output]) -> None:
        if self._engine.end_epoch(evaluate):
            state.boundary.evaluation_owed = False
            stops = self._engine.model.stop_training
            state.request(
                save=self._saves_each_epoch, stop="a callback set `stop_training`" if stops else None
            )
