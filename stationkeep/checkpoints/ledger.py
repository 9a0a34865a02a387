"""The record of what a checkpoint directory holds. Reading it needs no TensorFlow.

Replacing this one file commits every change. The checkpoint files follow it, and whoever writes
next finishes what a kill interrupted.
"""

import dataclasses
import json
import os
from typing import Any

from stationkeep.checkpoints import files

FORMAT = 1


class UnreadableLedger(Exception):
    pass


@dataclasses.dataclass
class Entry:
    """One checkpoint."""

    name: str
    step: int
    time: float
    # This package saved state of its own beside it.
    has_extras: bool = False
    # Its files are in the private subdirectory, where only a rollback looks.
    shelved: bool = False
    # Retention never deletes it.
    preserved: bool = False
    # The last attempt to read it failed.
    damaged: bool = False
    # What an export is known by, such as its score.
    info: dict[str, Any] = dataclasses.field(default_factory=dict)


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
    # What the last rollback carried back with it.
    carried: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, directory: str) -> "Ledger":
        """The ledger of `directory`; an empty one if it has none."""
        try:
            fields = json.loads(files.read(ledger_path(directory)))
            version = int(fields.pop("format"))
            if version <= FORMAT:
                return cls(entries=[Entry(**entry) for entry in fields.pop("entries")], **fields)
        except FileNotFoundError:
            return cls()
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UnreadableLedger(f"{ledger_path(directory)} is damaged ({error})") from error
        raise newer_format(directory, version)

    def write(self, directory: str) -> None:
        content = json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1)
        files.write(ledger_path(directory), content.encode())


def newer_format(directory: str, version: int) -> ValueError:
    return ValueError(
        f"{directory} has run-directory format version {version}, and this release of stationkeep reads "
        f"up to version {FORMAT}. Upgrade stationkeep to open it. Nothing in it was changed."
    )


def ledger_path(directory: str) -> str:
    return os.path.join(directory, files.PRIVATE, "ledger.json")
