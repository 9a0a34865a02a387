"""Finds the first checkpoint that verifies."""

from collections.abc import Callable
from typing import TypeVar

from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Entry

T = TypeVar("T")


def newest_first(directory: CheckpointDirectory) -> list[Entry]:
    return [entry for entry in reversed(directory.entries) if not entry.hidden]


def choose(
    directory: CheckpointDirectory,
    candidates: Callable[[CheckpointDirectory], list[Entry]],
    load: Callable[[Entry], T],
    passed_over: Callable[[str, str], None],
) -> T | None:
    """Returns the result of `load` for the first candidate that is not damaged, or None if there are no candidates.

    `passed_over` is called with the path and the fault of each damaged candidate. Other errors propagate.
    """
    faults: list[str] = []
    entries = candidates(directory)
    for entry in entries:
        prefix = directory.prefix(entry)
        try:
            loaded = load(entry)
        except bundles.Damaged as error:
            if directory.changed_on_disk():  # A live run may have replaced or deleted the checkpoint.
                directory.refresh()
                return choose(directory, candidates, load, passed_over)
            entry.damaged = True
            passed_over(prefix, str(error))
            faults.append(f"\n  {entry.name}: {error}")
        else:
            entry.damaged = False
            return loaded
    if entries:
        raise RuntimeError(
            f"No readable checkpoint is left in {directory.path}:{''.join(faults)}\n"
            "Nothing was deleted. Restore the files from a backup, or use a new directory to start afresh."
        )
    return None
