"""Reads every checkpoint of a run, the state beside it, and its exports. This imports TensorFlow."""

import dataclasses
import warnings

from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Entry


@dataclasses.dataclass
class Verification:
    intact: int = 0
    # What is wrong, by path.
    damage: dict[str, str] = dataclasses.field(default_factory=dict)


def verify(paths: list[str]) -> Verification:
    found = Verification()
    with warnings.catch_warnings():
        # The caller reports an unreadable ledger itself.
        warnings.filterwarnings("ignore", ".*Going by the checkpoint files alone")
        for directory in map(CheckpointDirectory, paths):
            for name in [entry.name for entry in directory.entries]:
                _verify_one(directory, name, found)
    return found


def _verify_one(directory: CheckpointDirectory, name: str, found: Verification) -> None:
    while entry := next((entry for entry in directory.entries if entry.name == name), None):
        fault = _fault_of(directory, entry)
        if fault is None:
            found.intact += 1
        elif directory.changed_on_disk():  # A live run moved or deleted it under this reader.
            directory.refresh()
            continue
        else:
            found.damage[directory.prefix(entry)] = fault
        return


def _fault_of(directory: CheckpointDirectory, entry: Entry) -> str | None:
    try:
        bundle = bundles.Bundle(directory.prefix(entry))
        bundle.verify()
        Extras.read(directory, entry, bundle.fingerprint, with_input=True)
    except bundles.Damaged as error:
        return str(error)
    return None
