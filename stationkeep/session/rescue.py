"""The way back to the last sound state, for the save that follows an error of the input or of an action."""

import dataclasses
from collections.abc import Callable

from stationkeep.actions.base import UnknownMetric
from stationkeep.actions.registry import Registry
from stationkeep.checkpoints.extras import Extras
from stationkeep.session.state import RunState
from stationkeep.step.protocol import Engine

# Given the error, it goes back if it can, and says whether it has.
Way = Callable[[Exception], bool]


class Rescue:
    """The session tells it where it is. The state that it returns to is one that a signal could have saved."""

    def __init__(self, state: RunState, engine: Engine, actions: Registry) -> None:
        self._state, self._engine, self._actions = state, engine, actions
        self._way: Way | None = None
        # Whether the state that it went back to has steps which no guard has seen.
        self.needs_guards = False

    def use(self, way: Way | None) -> None:
        self._way = way

    def forget(self) -> None:
        """A snapshot that is still held would cost a copy at the next update."""
        self._way = None

    def go_back(self, error: Exception) -> bool:
        way, self._way, self.needs_guards = self._way, None, False
        return bool(way and way(error))

    def before_loop(self) -> None:
        if self._actions.with_hook("before_loop"):
            self._way = self._to_here(of_evaluation=False)

    def in_loop(self) -> None:
        self._way = self._after_the_last_step

    def _after_the_last_step(self, error: Exception) -> bool:
        state, start = self._state, self._state.step
        if (result := self._engine.recover_from_input()) is None:
            return False
        state.step, state.output, state.loss, state.non_finite = result.step, result.output, result.loss, None
        if state.step != start:
            state.boundary.evaluated_at, self.needs_guards = None, True
            state.boundary.loop_start = (
                start if state.boundary.loop_start is None else state.boundary.loop_start
            )
        return state.step > 0

    def at_boundary(self, *, of_evaluation: bool) -> Way | None:
        """The way back to this moment, ahead of the actions. A guard that raises has found nothing sound."""
        is_needed = of_evaluation or self._actions.group("train", guards=False)
        return self._to_here(of_evaluation=of_evaluation) if is_needed else None

    def _to_here(self, *, of_evaluation: bool) -> Way | None:
        variables = self._engine.sound_state(of_evaluation=of_evaluation)
        if not (variables or of_evaluation):
            return None
        self._actions.save_to(extras := Extras())
        boundary = dataclasses.replace(self._state.boundary)

        def go_back(error: Exception) -> bool:
            # A misspelt metric shows only now, which may be hours into the run, and changes no variable.
            if not (variables or isinstance(error, UnknownMetric)):
                return False
            if variables:
                variables()
            self._actions.restore_from(extras)
            self._state.boundary = boundary
            return self._state.step > 0

        return go_back
