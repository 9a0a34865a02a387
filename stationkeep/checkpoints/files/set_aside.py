"""Moves a run into a folder of its directory. Replacing the ledger commits the move, so a kill loses nothing."""

import itertools
import os

from stationkeep.checkpoints.files import bundles, state_file
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Ledger
from stationkeep.storage import paths


def of(directory: CheckpointDirectory) -> list[str]:
    """Returns the relative paths of a directory's checkpoint files, and of its private files except the lock."""
    storage, path = directory.storage, directory.path
    listing = bundles.files_in(path, storage)
    files = [file for entry in directory.entries for file in listing.get(entry.name, ())]
    if storage.exists(os.path.join(path, state_file.NAME)):
        files.append(state_file.NAME)
    for name in storage.names_in(os.path.join(path, paths.PRIVATE)):
        own = os.path.join(paths.PRIVATE, name)
        is_log_parts = name.endswith(paths.parts_of(".jsonl"))
        if is_log_parts or own in (paths.EXTRAS, paths.HIDDEN, paths.SHARED, paths.STAGING):
            files += [os.path.join(own, inner) for inner in storage.names_in(os.path.join(path, own))]
        elif name.endswith((".json", ".jsonl")) and own != paths.OLD_LEDGER:
            files.append(own)
    return files


def move(directory: CheckpointDirectory, others: list[str]) -> str:
    """Moves the checkpoints and the files in `others` into a new folder, and returns that folder. It needs the lock."""
    storage, path = directory.storage, directory.path
    taken = storage.names_in(os.path.join(path, paths.SET_ASIDE))
    target = os.path.join(paths.SET_ASIDE, next(str(n) for n in itertools.count(1) if str(n) not in taken))
    # The ledger that commits the move replaces the old ledger, so a copy of the old one goes with the files.
    storage.write(os.path.join(path, paths.OLD_LEDGER), directory.ledger.encoded())
    files = [file for file in dict.fromkeys([*of(directory), *others]) if file != paths.LEDGER]
    left_alone = directory.ledger.left_alone
    directory.replace_ledger(
        Ledger(left_alone=left_alone, setting_aside=[*files, paths.OLD_LEDGER], set_aside_in=target)
    )
    return os.path.join(path, target)
