"""The handle through which an action sees a run and steers it."""

import dataclasses
import itertools
from typing import Any, Protocol

from stationkeep import _checks
from stationkeep.reporting.reporter import BUILT_IN_KINDS
from stationkeep.reporting.run_log import RunLog

# This many skipped steps in a row end the inner loop, and the run too unless a guard rolls back.
SKIP_LIMIT = 50


@dataclasses.dataclass(frozen=True)
class Rollback:
    reason: str
    min_steps_back: int = 0
    skip_batches: int = 0
    replay: bool = True
    # Leaves out the batches that the restored weights find out of line. Where that cannot be told, `replay` holds.
    finds_culprits: bool = False

    def merged_with(self, other: "Rollback") -> "Rollback":
        """One rollback that satisfies both."""
        return Rollback(
            self.reason if other.reason in self.reason else f"{self.reason}; {other.reason}",
            max(self.min_steps_back, other.min_steps_back),
            max(self.skip_batches, other.skip_batches),
            self.replay and other.replay,
            self.finds_culprits or other.finds_culprits,
        )


@dataclasses.dataclass(frozen=True)
class Activity:
    """What a run is doing. Two are equal only if nothing has progressed in between."""

    # "input", "step", "evaluation", "save", "action <name>", "restore", "rollback" or "boundary". None between calls.
    phase: str | None
    progress: tuple[int, int]
    # Whether this call has begun a training step.
    has_stepped: bool
    # In a first step, which may compile, and in an evaluator's own loop.
    may_compute_unseen: bool


class RunOwner(Protocol):
    """The session behind a `Run`. Its parts are defined in the layers above this one."""

    state: Any
    engine: Any
    actions: Any
    checkpointer: Any
    team: Any
    log: RunLog
    monitor: Any

    def pause(self, reason: str) -> None: ...


class Run:
    """What an action knows of the run. Requests take effect at the boundary, once all workers have agreed."""

    def __init__(self, loop: RunOwner) -> None:
        self._session = loop

    @property
    def step(self) -> int:
        """The steps taken so far, skipped ones included."""
        return self._session.state.step

    @property
    def last_step(self) -> int | None:
        """The step that this call trains up to. None if that is not known yet, or if it only evaluates."""
        return self._session.state.last_step if self.is_training else None

    @property
    def phase(self) -> str:
        """Whose output the action is receiving: "train" or "eval"."""
        return self._session.state.phase

    @property
    def model(self) -> Any:
        return self._session.engine.model

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the dict of them."""
        return self._session.engine.optimizer

    @property
    def model_dir(self) -> str | None:
        return self._session.checkpointer.model_dir

    @property
    def is_chief(self) -> bool:
        """Whether this worker is the one that writes files. Actions run on every worker."""
        return self._session.team.is_chief

    @property
    def is_training(self) -> bool:
        """False in a call that only evaluates, which holds no lock on the directory and writes no log."""
        return self._session.state.is_training

    @property
    def evaluates(self) -> bool:
        """False in a call that trains and never evaluates."""
        return self._session.state.eval_steps is not None or not self.is_training

    @property
    def skipped_in_a_row(self) -> int:
        """How many steps have been skipped since the last applied one."""
        return self._session.state.skipped_in_a_row

    @property
    def scored_average(self) -> str | None:
        """The average that a `GuardedController`'s evaluator has swapped in and out again, for this output."""
        return self._session.engine.scored_average if self.phase == "eval" else None

    @property
    def activity(self) -> Activity:
        """Its `phase`, such as "input" or "save", and a mark of its progress. Any thread may read it."""
        return self._session.monitor.activity()

    @property
    def seconds_to_pause(self) -> float:
        """How long a pause would take to be safe, by the steps and saves so far. Any thread may read it."""
        return self._session.monitor.seconds_to_pause(self._session.checkpointer.seconds_to_save)

    @property
    def checkpoint_steps(self) -> list[int]:
        """The steps that a rollback could return to, oldest first."""
        return self._session.checkpointer.checkpoint_steps()

    @property
    def rollbacks(self) -> list[int]:
        """The step that each of the run's rollbacks returned to, across restarts."""
        return list(self._session.checkpointer.rollbacks)

    def _actions_before(self, action: object) -> list[Any]:
        """Those that were added earlier, for the built-in actions that cannot share a directory."""
        return list(
            itertools.takewhile(lambda other: other is not action, self._session.actions.stateful.values())
        )

    def _loss(self) -> float | None:
        """Returns the last loop's mean loss as the guarded step saw it, whatever a runner calls it."""
        return self._session.state.loss

    def _from_chief(self, value: Any) -> Any:
        return self._session.team.from_chief(value)

    def _trained_weights(self) -> list[Any]:
        return [weight for weight in self._session.checkpointer.watched_weights() if weight.trainable]

    def _saved_weights(self, step: int) -> tuple[int, list[tuple[Any, Any]]]:
        """Returns the step of the newest sound checkpoint up to `step`, and each trained variable's value there."""
        return self._session.checkpointer.saved_weights(step)

    def _keep_checkpoint(self, step: int | None) -> None:
        """Spares the newest checkpoint up to `step` from rotation, in place of any earlier choice."""
        self._session.checkpointer.keep(step)

    def _keep_last_batch(self) -> None:
        self._session.engine.keep_last_batch()

    def _losses_on_last_batch(self, weights: list[tuple[Any, Any]]) -> tuple[float, float] | None:
        """Returns its loss with these values and with the present ones, or None if it cannot be scored again."""
        return self._session.engine.losses_on_last_batch(weights)

    def _request_rollback(self, request: Rollback) -> None:
        self._session.state.request(rollback=request)

    def _has_left_out_culprits(self) -> bool:
        return self._session.state.culprits > 0

    def non_finite(self) -> list[str]:
        """Names the weights that have become NaN or infinite; after a refused save, slots and averages too."""
        known = self._session.state.non_finite
        return self._session.checkpointer.non_finite_weights() if known is None else known

    def evaluate(self) -> dict[str, Any]:
        """Scores the weights that are in the model now. It runs no action and logs nothing."""
        self._session.team.meet()
        return self._session.engine.evaluate(self._session.state.eval_steps or -1, interruptible=False) or {}

    def log_event(self, kind: str, /, **fields: Any) -> None:
        """Adds a line to the event log. The kind "export", with a `path`, is also shown in reports."""
        self.log_event_at(self.step, kind, **fields)

    def log_event_at(self, step: int, kind: str, /, **fields: Any) -> None:
        """As `log_event`, for what happened at another step."""
        if not isinstance(kind, str) or not kind or kind in BUILT_IN_KINDS - {"export"}:
            taken = ", ".join(sorted(BUILT_IN_KINDS - {"export"}))
            raise ValueError(f"`kind` must be a name other than the run's own ({taken}). Received: {kind!r}")
        self._session.log.emit(kind, step, **fields)

    def warn(self, message: str) -> None:
        """Issues a Python warning and adds it to the event log. The same message is given only once."""
        self._session.log.warn(message)

    def request_stop(self, reason: str) -> None:
        """Saves and ends the run, with the outcome "stopped"."""
        self._session.state.request(stop=str(reason))

    def request_pause(self, reason: str) -> None:
        """Saves and ends the call, with the outcome "paused". The same call then goes on, exactly.

        From another thread, it ends a guarded loop after the present step.
        """
        self._session.pause(str(reason))

    def request_checkpoint(self) -> None:
        self._session.state.request(save=True)

    def request_rollback(
        self, reason: str, *, min_steps_back: int = 0, skip_batches: int = 0, replay: bool = True
    ) -> None:
        """Returns to the newest checkpoint before this step.

        Args:
            reason: For the event log.
            min_steps_back: Go back at least this far, or else to the oldest checkpoint.
            skip_batches: Leave out this many of the batches that followed the checkpoint.
            replay: False leaves out every batch from the checkpoint to now.
        """
        min_steps_back = _checks.integer("min_steps_back", min_steps_back, minimum=0)
        skip_batches = _checks.integer("skip_batches", skip_batches, minimum=0)
        self._session.state.request(
            rollback=Rollback(str(reason), min_steps_back, skip_batches, bool(replay))
        )
