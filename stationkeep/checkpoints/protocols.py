"""What a session needs of its checkpointer, and what that needs in turn."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from stationkeep.checkpoints.description import Description
from stationkeep.checkpoints.extras import Extras, Saveable
from stationkeep.checkpoints.files.bundles import Bundle
from stationkeep.checkpoints.files.directory import CheckpointDirectory


@dataclasses.dataclass(frozen=True)
class SaveResult:
    """Either the `name` of the checkpoint that is being written, or the variables that prevent it."""

    name: str | None = None
    non_finite: list[str] = dataclasses.field(default_factory=list)

    @property
    def refusal(self) -> str:
        return f"these are not finite: {'; '.join(self.non_finite[:8])}"


class StartOver(ValueError):
    """The directory holds another experiment, which is to be set aside."""


class Experiment:
    """What a checkpointer asks of the run's description. This one describes nothing, and so admits any checkpoint."""

    def expect(self, has_steps_left: Callable[[int, Extras], bool]) -> None:
        """Is told of a training call, and whether that would take a step from a checkpoint of some step and state."""

    def begin_call(self) -> None:
        """Reads what the variables hold, ahead of a restore."""

    def admit(self, step: int, bundle: Bundle, extras: Extras, *, trains: bool = True) -> None:
        """Raises `StartOver` or another ValueError, unless the call may go on from this checkpoint."""

    def mismatch(self, error: ValueError) -> ValueError:
        """Returns what to raise for an admitted checkpoint whose variables do not fit."""
        return error

    def confirm(self) -> None:
        """Precedes the training of a run that was restored earlier, when it may have had fewer actions."""

    def is_left_over(self, directory: CheckpointDirectory, start: Callable[[], Extras]) -> bool:
        """Returns whether another experiment, which never got to a checkpoint, has left results behind."""
        return False

    def start_over(self, directory: CheckpointDirectory) -> None:
        """Sets the run in the directory aside. The caller holds the lock."""

    def restoring(self, extras: Extras) -> contextlib.AbstractContextManager[Any]:
        """Frames any restore. It fills in `extras.changed`, and afterwards applies the code's values if asked to."""
        return contextlib.nullcontext()

    def recorded(self) -> Description | None:
        """Returns the description that the next checkpoint gets."""
        return None

    def save_to(self, extras: Extras) -> None:
        """Adds that description to a checkpoint's state."""

    def end_call(self) -> None:
        """Notes what a call that has restored or trained leaves in the variables, whether or not it has failed."""


class Checkpointer(Protocol):
    """Saves, restores and rolls back a run. Every worker calls the same methods. The defaults keep nothing."""

    # None if nothing outlasts the process.
    model_dir: str | None = None
    # What is saved beside each checkpoint: the session's own state, and the rest by name.
    run_state: Any = None
    saveables: dict[str, Saveable]
    experiment: Experiment = Experiment()
    # The step that each rollback returned to.
    rollbacks: list[int]
    # How long the last save took, from its snapshot to its publication; before one, the restore.
    seconds_to_save: float = 0.0

    def writing(self) -> contextlib.AbstractContextManager[Any]:
        """Holds the directory's lock. No write outlasts it."""
        return contextlib.nullcontext()

    def prepare(self, *, training: bool) -> bool:
        """Restores, if memory is behind the disk. False if the model holds weights that the user has loaded."""
        return True

    def save_start(self) -> None:
        """Saves what a rollback before the first checkpoint returns to."""
        return None

    def record_settings(self) -> None:
        """Stores those of a call that trains, for readers that have no TensorFlow."""
        return None

    def is_due(self, step: int) -> bool:
        return False

    def save(self) -> SaveResult:
        """Starts a write in the background, unless the state is not finite."""
        return SaveResult()

    def report_writes(self, *, wait: bool = False) -> None:
        """Logs the writes that have ended."""
        return None

    def note_change(self) -> None:
        """The state is no longer that of the last checkpoint."""
        return None

    def is_saved(self) -> bool:
        """Whether a published checkpoint holds the present state. It waits for a write in flight."""
        return True

    def require_saved(self) -> None:
        return None

    def checkpoint_steps(self) -> list[int]:
        return []

    def roll_back(self, reason: str, min_steps_back: int, adjust: Callable[[], None]) -> None:
        """Returns to an earlier checkpoint. `adjust` may then change the carried state, before that is stored."""
        raise RuntimeError(f"A rollback was requested ({reason}), which needs a `checkpoint_manager`.")

    def abandon_later(self, reason: str) -> None:
        """Makes a return to the present step permanent."""
        return None

    def saved_weights(self, step: int) -> tuple[int, list[tuple[tf.Variable, tf.Tensor]]]:
        """Returns the step of the newest sound checkpoint up to `step`, and each trained variable's value there."""
        return step, []

    def keep(self, step: int | None) -> None:
        """Spares the newest checkpoint up to `step` from rotation."""
        return None

    def watched_weights(self) -> list[tf.Variable]:
        """The model's variables that have to stay finite."""
        return []

    def non_finite_weights(self) -> list[str]:
        return []


class NullCheckpointer(Checkpointer):
    """For a `Controller` without a manager."""

    def __init__(self) -> None:
        self.saveables, self.rollbacks = {}, []


class Policy(Protocol):
    """When a run saves and restores, and what it calls its checkpoints."""

    saves_start: bool

    def prepare(self, *, training: bool) -> bool:
        """As `Checkpointer.prepare`."""

    def is_due(self, step: int) -> bool: ...
    def next_name(self, step: int) -> str: ...
    def restart_interval(self) -> None:
        """Follows a save or a rollback."""
        return None


class Events(Protocol):
    """The run's log."""

    def emit(self, kind: str, step: int | None = None, /, **fields: Any) -> None: ...
    def flush(self) -> None: ...
    def warn(self, message: str) -> None: ...
    def alert(self, message: str) -> None: ...
