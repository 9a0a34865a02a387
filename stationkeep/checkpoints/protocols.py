"""What a session needs in order to save and restore. The classes here keep nothing, as a run with no directory does."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from stationkeep.checkpoints.description import Description
from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.files.bundles import Bundle
from stationkeep.checkpoints.files.directory import CheckpointDirectory

# Variables, each with a value that it had earlier.
SavedWeights = list[tuple[tf.Variable, tf.Tensor]]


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
    """Decides whether a call may go on from a checkpoint. This base class admits any."""

    def expect(self, has_steps_left: Callable[[int, Extras], bool]) -> None:
        """Notes a training call. The function tells whether it would take a step from a given checkpoint."""

    def begin_call(self) -> None:
        """Reads what the variables hold, ahead of a restore."""

    def admit(self, step: int, bundle: Bundle, extras: Extras, *, trains: bool = True) -> None:
        """Raises `StartOver` or another ValueError, unless the call may go on from this checkpoint."""

    def mismatch(self, error: ValueError) -> ValueError:
        """Returns what to raise for an admitted checkpoint whose variables do not fit."""
        return error

    def confirm(self) -> None:
        """Checks the actions that were added between the restore and the training."""

    def is_left_over(self, directory: CheckpointDirectory, start: Callable[[], Extras]) -> bool:
        """Returns whether another experiment, which never got to a checkpoint, has left results behind."""
        return False

    def start_over(self, directory: CheckpointDirectory) -> None:
        """Sets the run in the directory aside. The caller holds the lock."""

    def restoring(self, extras: Extras) -> contextlib.AbstractContextManager[Any]:
        """Returns a context for a restore, which fills in `extras.changed` and then applies the code's values."""
        return contextlib.nullcontext()

    def recorded(self) -> Description | None:
        """Returns the description that the next checkpoint gets."""
        return None

    def save_to(self, extras: Extras) -> None:
        """Adds that description to a checkpoint's state."""

    def end_call(self) -> None:
        """Notes what a call that has restored or trained leaves in the variables, whether or not it has failed."""


class Saver:
    """Writes a run's checkpoints. Every worker makes the same calls.

    Attributes:
        seconds_to_save: How long the last save took; before there is one, how long the restore took.
    """

    seconds_to_save = 0.0

    def writing(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context that holds the directory's lock. No write outlasts it."""
        return contextlib.nullcontext()

    def begin_training(self) -> None:
        """Stores the run's settings, and the state that a rollback before the first checkpoint returns to."""

    def is_due(self, step: int) -> bool:
        return False

    def save(self) -> SaveResult:
        """Starts a write in the background, unless the state is not finite."""
        return SaveResult()

    def report_writes(self, *, wait: bool = False) -> None:
        """Logs the writes that have ended."""

    def note_change(self) -> None:
        """Notes that the state is no longer that of the last checkpoint."""

    def is_saved(self) -> bool:
        """Waits for the write in flight, and returns whether a checkpoint holds the present state."""
        return True

    def require_saved(self) -> None:
        """Raises OSError unless a checkpoint holds the present state."""

    def checkpoint_steps(self) -> list[int]:
        return []

    def keep(self, step: int | None) -> None:
        """Spares the newest checkpoint up to `step` from rotation."""

    def watched_weights(self) -> list[tf.Variable]:
        """Returns the model's variables that have to stay finite."""
        return []

    def non_finite_weights(self) -> list[str]:
        return []


class Restorer:
    """Takes a run back to a checkpoint. Every worker makes the same calls.

    Attributes:
        rollbacks: The step that each of the run's rollbacks returned to.
    """

    def __init__(self) -> None:
        self.rollbacks: list[int] = []

    def prepare(self, *, training: bool) -> bool:
        """Restores if memory is behind the disk. Returns False if the model holds weights that the user has loaded."""
        return True

    def roll_back(self, reason: str, min_steps_back: int, adjust: Callable[[], None]) -> None:
        """Returns to an earlier checkpoint. `adjust` may then change the carried state, before that is stored."""
        raise RuntimeError(f"A rollback was requested ({reason}), which needs a `checkpoint_manager`.")

    def abandon_later(self, reason: str) -> None:
        """Deletes the checkpoints after the present step, and logs a rollback."""

    def saved_weights(self, step: int) -> tuple[int, SavedWeights]:
        """Returns the step of the newest sound checkpoint up to `step`, and each trained variable's value there."""
        return step, []


@dataclasses.dataclass
class Checkpointer:
    """What saves and restores a run. Without arguments, it keeps nothing.

    Attributes:
        model_dir: It is None if nothing outlasts the process.
    """

    saver: Saver = dataclasses.field(default_factory=Saver)
    restorer: Restorer = dataclasses.field(default_factory=Restorer)
    experiment: Experiment = dataclasses.field(default_factory=Experiment)
    model_dir: str | None = None


class Policy(Protocol):
    """Decides when a run saves and restores, and what it calls its checkpoints.

    Attributes:
        saves_start: Whether the state before the first step is saved, for an early rollback.
    """

    saves_start: bool

    def prepare(self, *, training: bool) -> bool:
        """Does the work of `Restorer.prepare`."""

    def is_due(self, step: int) -> bool: ...

    def next_name(self, step: int) -> str: ...

    def restart_interval(self) -> None:
        """Starts counting towards the next save, after a save or a rollback."""
        return None


class Events(Protocol):
    """The run's log."""

    def emit(self, kind: str, step: int | None = None, /, **fields: Any) -> None: ...
    def flush(self) -> None: ...
    def warn(self, message: str) -> None: ...
    def alert(self, message: str) -> None: ...
