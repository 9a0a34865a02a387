"""The record of what a checkpoint directory holds. Reading it needs no TensorFlow.

Replacing this one file commits every change. The checkpoint files follow it, and whoever writes
next finishes what a kill interrupted.
"""

import dataclasses
import json
import os
import re
from typing import Any

from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage

FORMAT = 1
# The state before the first step. It is always hidden, so only a rollback returns to it, never a resume.
START = "start"
_HIDDEN_ON_DISK = "shelved"


class UnreadableLedger(Exception):
    pass


@dataclasses.dataclass
class Entry:
    """The ledger's record of one checkpoint."""

    name: str
    step: int
    time: float
    # Whether this package saved state of its own beside the checkpoint.
    has_extras: bool = False
    # Whether the files are in the private subdirectory, where only a rollback looks.
    hidden: bool = False
    # Retention never deletes a preserved checkpoint.
    preserved: bool = False
    # Whether the last attempt to read the checkpoint failed.
    damaged: bool = False
    # Facts about an export, such as its score.
    info: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Another program wrote a foreign checkpoint, so its files are never deleted or replaced.
    foreign: bool = False


@dataclasses.dataclass
class Ledger:
    entries: list[Entry] = dataclasses.field(default_factory=list)  # Oldest first.
    # The checkpoint whose verified files may still be in the staging directory.
    publishing: str | None = None
    # Checkpoints that are gone, though their files may not be yet.
    discarded: list[str] = dataclasses.field(default_factory=list)
    last_preserved: float = 0.0
    # The step that each rollback returned to.
    rollbacks: list[int] = dataclasses.field(default_factory=list)
    # The state that the last rollback kept instead of restoring.
    carried: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Foreign checkpoints that no longer count. Their files stay.
    left_alone: list[str] = dataclasses.field(default_factory=list)
    # The files of an old run that have yet to be moved, and the folder that they go to. All are relative paths.
    setting_aside: list[str] = dataclasses.field(default_factory=list)
    set_aside_in: str | None = None

    @property
    def listed(self) -> list[Entry]:
        """Returns the checkpoints that TensorFlow's `checkpoint` file names, which retention also counts."""
        return [entry for entry in self.entries if not (entry.hidden or entry.preserved or entry.damaged)]

    @classmethod
    def read(cls, directory: str, storage: Storage = DEFAULT_STORAGE) -> "Ledger":
        """Returns the ledger of `directory`, or an empty ledger if the directory has none."""
        return cls.parse(storage.read_if_present(ledger_path(directory)), directory)

    @classmethod
    def parse(cls, content: bytes | None, directory: str) -> "Ledger":
        if content is None:
            return cls()
        try:
            fields = json.loads(content)
            version = int(fields.pop("format"))
            if version <= FORMAT:
                entries = [
                    Entry(hidden=each.pop(_HIDDEN_ON_DISK, False), **each) for each in fields.pop("entries")
                ]
                return cls(entries=entries, **fields)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UnreadableLedger(f"{ledger_path(directory)} is damaged ({error})") from error
        raise newer_format(directory, version)

    def encoded(self) -> bytes:
        fields = dataclasses.asdict(self, dict_factory=_as_on_disk)
        return json.dumps({"format": FORMAT, **fields}, indent=1).encode()

    def write(self, directory: str, storage: Storage = DEFAULT_STORAGE) -> bytes:
        """Writes the list of checkpoints into the directory, and returns the bytes written."""
        content = self.encoded()
        storage.write(ledger_path(directory), content)
        return content


def _as_on_disk(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {_HIDDEN_ON_DISK if name == "hidden" else name: value for name, value in fields}


def step_in(name: str) -> int:
    match = re.search(r"-(\d+)$", name)
    return int(match[1]) if match else 0


def newer_format(directory: str, version: int) -> ValueError:
    return ValueError(
        f"{directory} has run-directory format version {version}, and this release of stationkeep reads "
        f"up to version {FORMAT}. Upgrade stationkeep to open it. Nothing in it was changed."
    )


def ledger_path(directory: str) -> str:
    return os.path.join(directory, paths.LEDGER)
