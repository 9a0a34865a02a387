"""What a call of a session is to do, and how far the run has got."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from stationkeep.actions.base import Output
from stationkeep.actions.run import Rollback
from stationkeep.actions.triggers import next_multiple
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.registry import PutBack, Saveable
from stationkeep.distribute.team import Team
from stationkeep.step.protocol import TrainResult

_REPLAY_LIMIT = 100
STEPS_PER_LOOP = 100


class EndedLoop(NamedTuple):
    result: TrainResult
    steps_per_second: float


class Plan(Protocol):
    """What a training call is to do.

    Attributes:
        target: Where it ends, in the unit of `progress`.
        last_step: The step at the target, if that is known.
        eval_steps: The batches in an evaluation, or None if it never evaluates.
    """

    target: int
    last_step: int | None
    eval_steps: int | None
    save_at_end: bool = True

    def progress(self, step: int) -> int:
        """Returns how far the run has come, in steps or in whatever else `target` counts."""
        return step

    def has_steps_left_at(self, step: int, extras: Extras) -> bool:
        """Returns whether the call would take a step from a checkpoint of that step and state."""
        state = RunState(step)
        state.restore_from(extras)
        is_stopped = (state.boundary.stopped_short_of or -1) >= self.target
        return self.saved_progress(step, extras) < self.target and not is_stopped

    def saved_progress(self, step: int, extras: Extras) -> int:
        return step

    def loop_end(self, step: int) -> int:
        """Returns the step of the next boundary, unless an action falls due before it."""

    def owes_evaluation(self, state: "RunState", has_data: bool | None) -> bool:
        """Returns whether an evaluation is due. `has_data` is the last loop's, or None after a restore."""

    def evaluate(self, state: "RunState", evaluate: Callable[[int], Output]) -> None:
        """Makes the evaluation that is owed, with the session's `evaluate`."""
        return None


@dataclasses.dataclass
class StepPlan(Plan):
    """A call that trains up to a step, and may evaluate at an interval."""

    target: int
    next_boundary: Callable[[int], int] = lambda step: next_multiple(step, STEPS_PER_LOOP)
    eval_steps: int | None = None
    eval_interval: int | None = None
    # Evaluations fall on multiples of the interval after this step.
    origin: int = 0
    save_at_end: bool = True
    # Whether a run that is at its target already gets the evaluation that it lacks.
    evaluates_if_finished: bool = True
    # Takes the place of the session's `evaluate`, which it need not call.
    own_evaluate: Callable[[int], Any] | None = None

    def __post_init__(self) -> None:
        self.last_step = self.target

    def _next_evaluation(self, step: int) -> int:
        if self.eval_steps is None or self.eval_interval is None:
            return self.target
        return min(self.target, self.origin + next_multiple(step - self.origin, self.eval_interval))

    def loop_end(self, step: int) -> int:
        return min(self.next_boundary(step), self._next_evaluation(step))

    def owes_evaluation(self, state: "RunState", has_data: bool | None) -> bool:
        boundary, step = state.boundary, state.step
        if has_data is None:
            is_finished = step == self.target and boundary.loop_start is boundary.stopped_short_of is None
            is_due = boundary.evaluation_owed or (is_finished and self.evaluates_if_finished)
        else:
            is_due = not has_data or step >= self._next_evaluation(step - 1)
        return is_due and self.eval_steps is not None and step > 0 and boundary.evaluated_at != step

    def evaluate(self, state: "RunState", evaluate: Callable[[int], Output]) -> None:
        assert self.eval_steps is not None
        (self.own_evaluate or evaluate)(self.eval_steps)
        state.boundary.evaluation_owed &= self.own_evaluate is None


@dataclasses.dataclass(frozen=True)
class Requests:
    """What actions and signals have asked for since the last boundary."""

    stop: str | None = None
    save: bool = False
    rollback: Rollback | None = None
    signalled: bool = False
    pause: str | None = None

    @property
    def interrupts(self) -> bool:
        return self.signalled or self.pause is not None

    def only_interruptions(self) -> "Requests":
        return Requests(signalled=self.signalled, pause=self.pause)

    def merged_with(self, other: "Requests") -> "Requests":
        both = self.rollback and other.rollback and self.rollback.merged_with(other.rollback)
        return Requests(
            other.stop if self.stop is None else self.stop,
            self.save or other.save,
            both or self.rollback or other.rollback,
            self.signalled or other.signalled,
            other.pause if self.pause is None else self.pause,
        )

    def agreed(self, team: Team) -> "Requests":
        """Returns all that any worker has asked for."""
        if team.size == 1:
            return self
        shared = [
            Requests(**{**fields, "rollback": fields["rollback"] and Rollback(**fields["rollback"])})
            for fields in team.share(dataclasses.asdict(self))
        ]
        return functools.reduce(Requests.merged_with, shared)


@dataclasses.dataclass
class BoundaryState:
    """How far the boundary at this step has got. Checkpoints hold it, by the names of these fields."""

    # The step at which the loop began that a signal cut short. Its actions have yet to run.
    loop_start: int | None = None
    evaluation_owed: bool = False
    evaluated_at: int | None = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The weights behind `metrics`: the name of an average, or "live".
    scored: str | None = None
    # An action stopped the run on its way to this step.
    stopped_short_of: int | None = None
    stop_reason: str | None = None


@dataclasses.dataclass
class RunState(Saveable):
    """Where a run is. Only `boundary` is saved; the step is in the checkpoint, and the rest lasts for one call."""

    step: int = 0
    boundary: BoundaryState = dataclasses.field(default_factory=BoundaryState)
    requests: Requests = dataclasses.field(default_factory=Requests)
    # Of the call that is under way.
    is_open: bool = False
    is_training: bool = False
    eval_steps: int | None = None
    last_step: int | None = None
    scores_averages: bool = True
    furthest_step: int = 0
    pause_reason: str | None = None
    replays: int = 0
    # The steps whose data the last rollback has found out of line.
    culprits: int = 0
    # Of the boundary that is under way.
    phase: str = "train"
    output: Output = dataclasses.field(default_factory=dict)
    loss: float | None = None
    skipped_in_a_row: int = 0
    # The variables that are not finite, where that is known without a look.
    non_finite: list[str] | None = None

    def save_to(self, extras: Extras) -> None:
        extras.values["marks"] = dataclasses.asdict(self.boundary)

    def restore_from(self, extras: Extras) -> None:
        self.boundary = BoundaryState(**extras.values.get("marks", {}))

    def snapshot(self) -> PutBack:
        boundary = dataclasses.replace(self.boundary)
        return lambda: setattr(self, "boundary", boundary)

    def begin_training(self, plan: Plan) -> None:
        self.eval_steps, self.last_step = plan.eval_steps, plan.last_step
        self.furthest_step = self.replays = 0

    def note_loop(self, result: TrainResult, start: int) -> None:
        """Takes the result of the steps after `start`. Their actions are then owed."""
        if result.step != start:
            self.boundary.evaluated_at = None  # A step that was set back by hand comes round again.
            if self.boundary.loop_start is None:
                self.boundary.loop_start = start
        self.step, self.output, self.loss = result.step, result.output, result.loss
        self.skipped_in_a_row = result.skipped_in_a_row
        self.non_finite = [] if result.known_finite else None

    def request(self, **fields: Any) -> None:
        self.requests = self.requests.merged_with(Requests(**fields))

    def adapt_to(self, plan: Plan) -> None:
        """Settles what an earlier call, with another plan, left open at the checkpoint that was restored."""
        boundary = self.boundary
        if boundary.stopped_short_of is not None and plan.target > boundary.stopped_short_of:
            boundary.stopped_short_of = boundary.stop_reason = None
        boundary.evaluation_owed = plan.owes_evaluation(self, None)

    def has_steps_left(self, plan: Plan) -> bool:
        is_stopped = self.boundary.stopped_short_of is not None
        return self.boundary.loop_start is not None or (
            plan.progress(self.step) < plan.target and not is_stopped
        )

    def outcome(self, plan: Plan, has_data: bool) -> str | None:
        """Returns how the call ends at this boundary, or None if it goes on."""
        if self.requests.interrupts and (self.boundary.evaluation_owed or self.has_steps_left(plan)):
            return "preempted" if self.requests.signalled else "paused"
        if self.boundary.stopped_short_of is not None:
            return "stopped"
        if plan.progress(self.step) >= plan.target:
            return "completed"
        return None if has_data else "data_exhausted"

    def count_rollback(self, request: Rollback | None) -> None:
        """Raises after too many rollbacks that replay the same batches and get no further."""
        is_replay = request is None or (request.replay and not request.skip_batches)
        self.replays = self.replays + 1 if is_replay and self.step <= self.furthest_step else 0
        self.furthest_step = max(self.furthest_step, self.step)
        if self.replays >= _REPLAY_LIMIT:
            raise RuntimeError(
                f"The run makes no progress: it has gone back {_REPLAY_LIMIT} times without getting past step "
                f"{self.furthest_step}{f' ({request.reason})' if request else ''}."
            )
