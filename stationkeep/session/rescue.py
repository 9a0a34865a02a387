"""The way back to the last sound state, for the save that follows an error of the input or of an action."""

from collections.abc import Callable

from stationkeep.actions.base import UnknownMetric
from stationkeep.checkpoints.registry import Stage
from stationkeep.session.parts import Parts

# Given the error, it goes back if it can, and returns whether it has.
WayBack = Callable[[Exception], bool]


class Rescue:
    """Keeps one way back at a time. The state that it leads to is one that a signal could have saved.

    Attributes:
        way_back: The session sets it for each stage. A snapshot that is still held costs a copy at the next update.
        needs_guards: Whether the state that it has gone back to has steps which no guard has seen.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.way_back: WayBack | None = None
        self.needs_guards = False

    def go_back(self, error: Exception) -> bool:
        """Returns whether the run is now in a state that is worth saving."""
        way_back, self.way_back = self.way_back, None
        return bool(way_back and way_back(error)) and self._parts.state.step > 0

    def to_the_last_step(self, start: int) -> WayBack:
        """Returns a way back from an error of the input, in the loop that begins after the step `start`."""

        def go_back(error: Exception) -> bool:
            if (result := self._parts.engine.recover_from_input()) is None:
                return False
            self._parts.state.note_loop(result, start)
            self._parts.state.non_finite = None
            self.needs_guards = result.step != start
            return True

        return go_back

    def to_here(self, stage: Stage) -> WayBack | None:
        """Returns a way back to this moment, from an error in the `stage` that follows."""
        parts = self._parts
        if parts.engine.loop.can_snapshot:
            snapshots = [parts.registry.snapshot(stage)]
        elif stage is Stage.EVALUATION:
            snapshots = [parts.actions.states.snapshot(), parts.state.snapshot()]
        else:
            return None

        def go_back(error: Exception) -> bool:
            # A misspelt metric shows only now, which may be hours into the run, and changes no variable.
            if not (parts.engine.loop.can_snapshot or isinstance(error, UnknownMetric)):
                return False
            for put_back in snapshots:
                put_back()
            return True

        return go_back
