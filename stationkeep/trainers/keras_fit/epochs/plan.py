"""The plan of a `fit` in epochs, whose length in steps may be unknown until they end."""

from collections.abc import Callable

from stationkeep._compat.keras_fit import steps_per_execution
from stationkeep.actions.base import Output
from stationkeep.actions.triggers import next_multiple
from stationkeep.checkpoints.extras import Extras
from stationkeep.session.state import STEPS_PER_LOOP, Plan, RunState
from stationkeep.trainers.keras_fit.epochs.engine import KerasEngine


class EpochPlan(Plan):
    """Counts in epochs. The end of one takes the place of the boundary's evaluation."""

    def __init__(self, engine: KerasEngine, *, saves_each_epoch: bool) -> None:
        self._engine, self._saves_each_epoch = engine, saves_each_epoch
        self._state, self._epochs = engine.fit.state, engine.fit.epochs
        self._loop = next_multiple(STEPS_PER_LOOP - 1, steps_per_execution(engine.model))
        self.target = self._epochs.end
        self.eval_steps = (self._epochs.validation_steps or -1) if engine.loop.setup.eval_stream else None
        steps = self._epochs.steps or engine.loop.position.source.length()
        self.last_step = steps and steps * max(0, self._epochs.end - self._epochs.first)

    def progress(self, step: int) -> int:
        """Counts the epochs. One that has begun is always finished, or the model would be ahead of its history."""
        epoch = self._state.epoch
        return epoch if self._state.began_at is None else min(epoch, self.target - 1)

    def saved_progress(self, step: int, extras: Extras) -> int:
        return max(extras.values.get("epoch", {}).get("epoch", 0), self._epochs.first)

    def loop_end(self, step: int) -> int:
        began_at = self._state.began_at
        began_at = step if began_at is None else began_at
        return began_at + next_multiple(step - began_at, self._loop)

    def owes_evaluation(self, state: RunState, has_data: bool | None) -> bool:
        return self._state.logs is not None and state.boundary.loop_start is None

    def evaluate(self, state: RunState, evaluate: Callable[[int], Output]) -> None:
        if not self._engine.is_outdated and self._engine.end_epoch(evaluate):
            state.boundary.evaluation_owed = False
            stops = self._engine.model.stop_training
            state.request(
                save=self._saves_each_epoch, stop="a callback set `stop_training`" if stops else None
            )
