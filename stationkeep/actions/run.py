"""The handle through which an action sees a run and steers it."""

import dataclasses
from typing import Any, Protocol

from stationkeep import _checks
from stationkeep.reporting.reporter import BUILT_IN_KINDS

# This many skipped steps in a row end the inner loop, and the run too unless a guard rolls back.
SKIP_LIMIT = 50


@dataclasses.dataclass(frozen=True)
class Rollback:
    reason: str
    min_steps_back: int = 0
    skip_batches: int = 0
    replay: bool = True

    def merged_with(self, other: "Rollback") -> "Rollback":
        """One rollback that satisfies both."""
        return Rollback(
            self.reason if other.reason in self.reason else f"{self.reason}; {other.reason}",
            max(self.min_steps_back, other.min_steps_back),
            max(self.skip_batches, other.skip_batches),
            self.replay and other.replay,
        )


class Loop(Protocol):
    """What stands behind a `Run`."""

    step: int
    phase: str
    model: Any
    optimizer: Any
    model_dir: str | None
    is_chief: bool
    is_training: bool
    evaluates: bool
    skipped_in_a_row: int

    def checkpoint_steps(self) -> list[int]: ...
    def rollbacks(self) -> list[int]: ...
    def non_finite(self) -> list[str]: ...
    def score(self) -> dict[str, Any]: ...
    def emit(self, kind: str, /, **fields: Any) -> None: ...
    def warn(self, message: str) -> None: ...
    def ask(
        self, *, stop: str | None = None, save: bool = False, rollback: Rollback | None = None
    ) -> None: ...


class Run:
    """What an action knows of the run. Requests take effect at the boundary, once all workers have agreed."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    @property
    def step(self) -> int:
        """The steps taken so far, skipped ones included."""
        return self._loop.step

    @property
    def phase(self) -> str:
        """Whose output the action is receiving: "train" or "eval"."""
        return self._loop.phase

    @property
    def model(self) -> Any:
        return self._loop.model

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the dict of them."""
        return self._loop.optimizer

    @property
    def model_dir(self) -> str | None:
        return self._loop.model_dir

    @property
    def is_chief(self) -> bool:
        """Whether this worker is the one that writes files. Actions run on every worker."""
        return self._loop.is_chief

    @property
    def is_training(self) -> bool:
        """False in a call that only evaluates, which holds no lock on the directory and writes no log."""
        return self._loop.is_training

    @property
    def evaluates(self) -> bool:
        """False in a call that trains and never evaluates."""
        return self._loop.evaluates or not self.is_training

    @property
    def skipped_in_a_row(self) -> int:
        """How many steps have been skipped since the last applied one."""
        return self._loop.skipped_in_a_row

    @property
    def checkpoint_steps(self) -> list[int]:
        """The steps that a rollback could return to, oldest first."""
        return self._loop.checkpoint_steps()

    @property
    def rollbacks(self) -> list[int]:
        """The step that each of the run's rollbacks returned to, across restarts."""
        return self._loop.rollbacks()

    def non_finite(self) -> list[str]:
        """Names the weights that have become NaN or infinite; after a refused save, slots and averages too."""
        return self._loop.non_finite()

    def evaluate(self) -> dict[str, Any]:
        """Scores the weights that are in the model now. It runs no action and logs nothing."""
        return self._loop.score()

    def log_event(self, kind: str, /, **fields: Any) -> None:
        """Adds a line to the event log. The kind "export", with a `path`, is also shown in reports."""
        if not isinstance(kind, str) or not kind or kind in BUILT_IN_KINDS - {"export"}:
            taken = ", ".join(sorted(BUILT_IN_KINDS - {"export"}))
            raise ValueError(f"`kind` must be a name other than the run's own ({taken}). Received: {kind!r}")
        self._loop.emit(kind, **fields)

    def warn(self, message: str) -> None:
        """Issues a Python warning and adds it to the event log. The same message is given only once."""
        self._loop.warn(message)

    def request_stop(self, reason: str) -> None:
        """Saves and ends the run, with the outcome "stopped"."""
        self._loop.ask(stop=str(reason))

    def request_checkpoint(self) -> None:
        self._loop.ask(save=True)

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
        self._loop.ask(rollback=Rollback(str(reason), min_steps_back, skip_batches, bool(replay)))
