"""The one registry of a run's state. Checkpoints, rollbacks, replays and the save after an error all work from it."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from stationkeep.checkpoints.extras import Extras

PutBack = Callable[[], None]


class Saveable(Protocol):
    """A part of a run's state, which can write itself beside a checkpoint and read itself back."""

    def save_to(self, extras: Extras) -> None: ...

    def restore_from(self, extras: Extras) -> None:
        """Takes its state from `extras`, which is empty if another program wrote the checkpoint."""

    def snapshot(self) -> PutBack:
        """Keeps the present state in memory, and returns a function that goes back to it."""
        extras = Extras()
        self.save_to(extras)
        return lambda: self.restore_from(extras)

    def carried(self) -> Any:
        """Returns, as JSON, the state that a rollback must not undo. By default there is none."""
        return None

    def set_carried(self, carried: Any) -> None:
        return None


class Stage(enum.Flag):
    """The stages of a run that may change a part of its state."""

    NONE = 0
    STEPS = enum.auto()
    ACTIONS = enum.auto()
    EVALUATION = enum.auto()
    ANY = STEPS | ACTIONS | EVALUATION


class StateRegistry:
    """The parts of a run's state by name. They are restored in the order in which they were registered."""

    def __init__(self) -> None:
        self._parts: dict[str, tuple[Saveable, Stage]] = {}

    def register(self, name: str, part: Saveable, changed_by: Stage = Stage.ANY) -> None:
        """Adds a part, or replaces the one of that name.

        Args:
            name: It is stored with the part's carried state.
            changed_by: A snapshot that is taken ahead of another stage leaves the part out. So does the restore of a
                call that only evaluates, unless this includes `EVALUATION`.
        """
        self._parts[name] = part, changed_by

    def unregister(self, name: str) -> None:
        self._parts.pop(name, None)

    def _changed_by(self, stage: Stage) -> list[Saveable]:
        return [part for part, changed_by in self._parts.values() if changed_by & stage]

    def save_to(self, extras: Extras) -> None:
        for part, _ in self._parts.values():
            part.save_to(extras)

    def restore_from(self, extras: Extras, *, training: bool = True) -> None:
        """Restores every part. A call that is not `training` needs only those that an evaluation works with."""
        for part, changed_by in self._parts.values():
            if training or Stage.EVALUATION in changed_by:
                part.restore_from(extras)

    def snapshot(self, stage: Stage) -> PutBack:
        """Returns a function that undoes whatever `stage` does from now on."""
        snapshots = [part.snapshot() for part in self._changed_by(stage)]

        def put_back() -> None:
            for put_part_back in snapshots:
                put_part_back()

        return put_back

    def carried(self) -> dict[str, Any]:
        """Returns, by the name of each part, the state that a rollback must not undo."""
        carried = {name: part.carried() for name, (part, _) in self._parts.items()}
        return {name: value for name, value in carried.items() if value is not None}

    def set_carried(self, carried: dict[str, Any]) -> None:
        for name, (part, _) in self._parts.items():
            if carried.get(name) is not None:
                part.set_carried(carried[name])


@contextlib.contextmanager
def undone(put_back: PutBack) -> Iterator[None]:
    """Goes back to a snapshot when the block ends, however it ends."""
    try:
        yield
    finally:
        put_back()
