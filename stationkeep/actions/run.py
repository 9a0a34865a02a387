"""The handle through which an action sees a run and steers it."""

import dataclasses
from typing import Any

from stationkeep import _checks
from stationkeep.checkpoints.run_id import id_of
from stationkeep.reporting.reporter import BUILT_IN_KINDS


@dataclasses.dataclass(frozen=True)
class Rollback:
    """The arguments of `Run.request_rollback`."""

    reason: str
    min_steps_back: int = 0
    skip_batches: int = 0
    replay: bool = True
    find_culprits: bool = False

    def merged_with(self, other: "Rollback") -> "Rollback":
        """Returns one rollback that satisfies both."""
        return Rollback(
            self.reason if other.reason in self.reason else f"{self.reason}; {other.reason}",
            max(self.min_steps_back, other.min_steps_back),
            max(self.skip_batches, other.skip_batches),
            self.replay and other.replay,
            self.find_culprits or other.find_culprits,
        )


@dataclasses.dataclass(frozen=True)
class Activity:
    """What a run is doing. Two are equal only if nothing has progressed in between."""

    # "input", "step", "evaluation", "save", "action <name>", "restore", "rollback" or "boundary". None between calls.
    phase: str | None
    progress: tuple[int, int]
    # Whether this call has begun a training step.
    has_stepped: bool
    # Whether it may be busy with no sign of progress, as in a first step that compiles.
    may_compute_unseen: bool


class Checkpoints:
    """What a guard needs in order to compare the model with an earlier checkpoint. It is `run.checkpoints`."""

    def __init__(self, parts: Any) -> None:
        self._parts = parts

    @property
    def culprits(self) -> int:
        """How many steps' batches the last rollback has found out of line, and left out."""
        return self._parts.state.culprits

    def trained_weights(self) -> list[Any]:
        """Returns the trainable variables that checkpoints hold."""
        return [weight for weight in self._parts.checkpointer.saver.watched_weights() if weight.trainable]

    def saved_weights(self, step: int) -> tuple[int, list[tuple[Any, Any]]]:
        """Returns the step of the newest sound checkpoint up to `step`, and each trained variable's value there."""
        return self._parts.checkpointer.restorer.saved_weights(step)

    def keep(self, step: int | None) -> None:
        """Spares the newest checkpoint up to `step` from rotation, in place of any earlier choice."""
        self._parts.checkpointer.saver.keep(step)

    def keep_last_batch(self) -> None:
        """Has the loop hold on to each step's batch until the next. Call it from `build`."""
        self._parts.diagnoser.keeps_last_batch = True

    def losses_on_last_batch(self, weights: list[tuple[Any, Any]]) -> tuple[float, float] | None:
        """Returns that batch's loss with the saved `weights` and with the present ones, or None if it cannot."""
        return self._parts.diagnoser.losses_on_last_batch(weights)


class Run:
    """What an action knows of the run. Requests take effect at the boundary, once all workers have agreed.

    Attributes:
        checkpoints: Compares the model with earlier checkpoints, as `Recovery` does.
    """

    def __init__(self, parts: Any, monitor: Any) -> None:
        # Both are the session's, and are defined in the layers above this one.
        self._parts, self._monitor = parts, monitor
        self.checkpoints = Checkpoints(parts)

    @property
    def step(self) -> int:
        """The steps taken so far, skipped ones included."""
        return self._parts.state.step

    @property
    def last_step(self) -> int | None:
        """The step that this call trains up to. None if that is not known yet, or if it only evaluates."""
        return self._parts.state.last_step if self.is_training else None

    @property
    def phase(self) -> str:
        """Whose output the action is receiving: "train" or "eval"."""
        return self._parts.state.phase

    @property
    def model(self) -> Any:
        """The model that is being trained."""
        return self._parts.engine.model

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the dict of them."""
        return self._parts.engine.optimizer

    @property
    def model_dir(self) -> str | None:
        """The run's directory, or None if it has none."""
        return self._parts.checkpointer.model_dir

    @property
    def id(self) -> str | None:
        """The run's id, as `run_id` gives it, or None with no `model_dir`. In `build` a restart may yet replace it."""
        return None if self.model_dir is None else id_of(self.model_dir)

    @property
    def is_chief(self) -> bool:
        """Whether this worker is the one that writes files. Actions run on every worker."""
        return self._parts.team.is_chief

    @property
    def is_training(self) -> bool:
        """Whether this call trains. One that only evaluates holds no lock on the directory, and writes no log."""
        return self._parts.state.is_training

    @property
    def evaluates(self) -> bool:
        """Whether this call evaluates at all."""
        return self._parts.state.eval_steps is not None or not self.is_training

    @property
    def skipped_in_a_row(self) -> int:
        """How many steps have been skipped since the last applied one."""
        return self._parts.state.skipped_in_a_row

    @property
    def scored_average(self) -> str | None:
        """The average that a `GuardedController`'s evaluator has swapped in and out again, for this output."""
        return self._parts.engine.scored_average if self.phase == "eval" else None

    @property
    def activity(self) -> Activity:
        """The run's `phase`, such as "input" or "save", and a mark of its progress. Any thread may read it."""
        return self._monitor.activity()

    @property
    def seconds_to_pause(self) -> float:
        """How long a pause would take to be safe, by the steps and saves so far. Any thread may read it."""
        return self._monitor.seconds_to_pause()

    @property
    def checkpoint_steps(self) -> list[int]:
        """The steps that a rollback could return to, oldest first."""
        return self._parts.checkpointer.saver.checkpoint_steps()

    @property
    def rollbacks(self) -> list[int]:
        """The step that each of the run's rollbacks returned to, across restarts."""
        return list(self._parts.checkpointer.restorer.rollbacks)

    @property
    def loss(self) -> float | None:
        """The last loop's mean loss as the guard saw it, whatever a runner calls it. None if it saw none."""
        return self._parts.state.loss

    @property
    def actions(self) -> list[Any]:
        """The run's `Action`s, nested ones included, in the order in which they were added."""
        return list(self._parts.actions.stateful.values())

    def from_chief(self, value: Any) -> Any:
        """Returns the chief's `value`, which must be JSON. Every worker has to call it."""
        return self._parts.team.from_chief(value)

    def non_finite(self) -> list[str]:
        """Names the weights that have become NaN or infinite; after a refused save, slots and averages too."""
        known = self._parts.state.non_finite
        return self._parts.checkpointer.saver.non_finite_weights() if known is None else known

    def evaluate(self) -> dict[str, Any]:
        """Scores the weights that are in the model now. It runs no action and logs nothing."""
        self._parts.team.meet()
        return self._parts.engine.evaluate(self._parts.state.eval_steps or -1, interruptible=False) or {}

    def log_event(self, kind: str, /, **fields: Any) -> None:
        """Adds a line to the event log. The kind "export", with a `path`, is also shown in reports."""
        self.log_event_at(self.step, kind, **fields)

    def log_event_at(self, step: int, kind: str, /, **fields: Any) -> None:
        """Adds a line to the event log for what happened at another step."""
        if not isinstance(kind, str) or not kind or kind in BUILT_IN_KINDS - {"export"}:
            taken = ", ".join(sorted(BUILT_IN_KINDS - {"export"}))
            raise ValueError(f"`kind` must be a name other than the run's own ({taken}). Received: {kind!r}")
        self._parts.log.emit(kind, step, **fields)

    def warn(self, message: str) -> None:
        """Issues a Python warning and adds it to the event log. The same message is given only once."""
        self._parts.log.warn(message)

    def request_stop(self, reason: str) -> None:
        """Saves and ends the run, with the outcome "stopped"."""
        self._parts.state.request(stop=str(reason))

    def request_pause(self, reason: str) -> None:
        """Saves and ends the call, with the outcome "paused". The same call then goes on, exactly.

        From another thread, it ends a guarded loop after the present step.
        """
        self._parts.pause(str(reason))

    def request_checkpoint(self) -> None:
        """Saves a checkpoint at this boundary, whether or not one is due."""
        self._parts.state.request(save=True)

    def request_rollback(
        self,
        reason: str,
        *,
        min_steps_back: int = 0,
        skip_batches: int = 0,
        replay: bool = True,
        find_culprits: bool = False,
    ) -> None:
        """Returns to the newest checkpoint before this step.

        Args:
            reason: For the event log.
            min_steps_back: Go back at least this far, or else to the oldest checkpoint.
            skip_batches: Leave out this many of the batches that followed the checkpoint.
            replay: False leaves out every batch from the checkpoint to now.
            find_culprits: Leaves out the batches that the restored weights find out of line. It needs
                `checkpoints.keep_last_batch()`; where they cannot be told, `replay` decides.
        """
        min_steps_back = _checks.integer("min_steps_back", min_steps_back, minimum=0)
        skip_batches = _checks.integer("skip_batches", skip_batches, minimum=0)
        self._parts.state.request(
            rollback=Rollback(str(reason), min_steps_back, skip_batches, bool(replay), bool(find_culprits))
        )
