"""What a session does just before and just after each inner loop, whoever takes the loop's steps."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

from stationkeep.actions.run import Run
from stationkeep.checkpoints.registry import Stage
from stationkeep.session.monitor import Monitor
from stationkeep.session.parts import Parts
from stationkeep.session.rescue import Rescue
from stationkeep.session.state import EndedLoop, Plan
from stationkeep.step.protocol import Pause, TrainResult


@dataclasses.dataclass(frozen=True)
class NextLoop:
    """The steps that are due before the next boundary, as `Engine.train` takes them."""

    step: int
    steps: int
    is_new_loop: bool
    pause: Pause | None


class InnerLoops:
    """Begins and ends the inner loops of one training call."""

    def __init__(self, parts: Parts, run: Run, plan: Plan, rescue: Rescue, monitor: Monitor) -> None:
        self._parts, self._run, self._plan = parts, run, plan
        self._rescue, self._monitor = rescue, monitor
        self._stepping = contextlib.ExitStack()
        self._start = self._end = 0

    def begin(self) -> NextLoop | None:
        """Runs the `before_loop` hooks. Returns None if no step is due before the next boundary."""
        parts, state = self._parts, self._parts.state
        if state.boundary.evaluation_owed or not state.has_steps_left(self._plan):
            return None
        self._run_before_loop_hooks()
        self._start, self._end = state.step, self._next_boundary()
        due = parts.actions.hooks_due_at("before_due_step", self._end)
        pause = Pause(self._end, functools.partial(self._run_inside_the_loop, due)) if due else None
        parts.team.meet()
        self._rescue.way_back = self._rescue.to_the_last_step(self._start)
        self._monitor.begin_training_loop()
        self._stepping.enter_context(parts.phases("step"))
        return NextLoop(state.step, max(0, self._end - state.step), state.boundary.loop_start is None, pause)

    def end(self, result: TrainResult) -> EndedLoop:
        """Takes the result of the steps, and runs the `after_due_step` hooks."""
        self.stop_clock()
        self._rescue.way_back = None
        self._parts.state.note_loop(result, self._start)
        for after_due_step in self._parts.actions.hooks_due_at("after_due_step", self._end):
            after_due_step(self._run)
        return EndedLoop(result, self._monitor.end_loop(result.step - self._start))

    def stop_clock(self) -> None:
        """Ends the phase "step", if a loop is under way."""
        self._stepping.close()

    def _run_before_loop_hooks(self) -> None:
        parts = self._parts
        if actions := parts.actions.with_hook("before_loop"):
            self._rescue.way_back = self._rescue.to_here(Stage.ACTIONS)
        for action in actions:
            parts.team.meet()
            with parts.phases(f"action {type(action).__name__}"):
                action.before_loop(self._run)

    def _next_boundary(self) -> int:
        state = self._parts.state

        def first_after(step: int) -> int:
            return min(filter(None, (self._plan.loop_end(step), self._parts.actions.next_due(step))))

        # A loop that a signal cut short ends where it would have, which may be here, unless the plan has changed.
        end = first_after(state.step if state.boundary.loop_start is None else state.boundary.loop_start)
        return end if end >= state.step else first_after(state.step - 1)

    def _run_inside_the_loop(self, hooks: list[Callable[[Run], None]]) -> None:
        self._parts.read_step()
        for hook in hooks:
            hook(self._run)
