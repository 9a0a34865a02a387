"""Moves a run into a folder of its directory. Replacing the ledger commits that, so a kill loses nothing."""

import itertools
import os

from stationkeep.checkpoints.files import bundles, state_file
from stationkeep.checkpoints.files.directory import OLD_LEDGER, CheckpointDirectory
from stationkeep.checkpoints.files.ledger import Ledger
from stationkeep.storage import paths


def of(directory: CheckpointDirectory) -> list[str]:
    """Returns the files of its checkpoints and all its private ones but the lock, as relative paths."""
    storage, path = directory.storage, directory.path
    listing = bundles.files_in(path, storage)
    files = [file for entry in directory.entries for file in listing.get(entry.name, ())]
    files += [state_file.NAME] * storage.exists(os.path.join(path, state_file.NAME))
    for name in storage.names_in(os.path.join(path, paths.PRIVATE)):
        if (own := os.path.join(paths.PRIVATE, name)) in (
            paths.EXTRAS,
            paths.HIDDEN,
            paths.SHARED,
            paths.STAGING,
        ):
            files += [os.path.join(own, inner) for inner in storage.names_in(os.path.join(path, own))]
        elif name.endswith((".json", ".jsonl")) and own != OLD_LEDGER:
            files.append(own)
    return files


def move(directory: CheckpointDirectory, others: list[str]) -> str:
    """Sets aside its checkpoints and the `others` of its files, and returns their new folder. It needs the lock."""
    storage, path = directory.storage, directory.path
    taken = storage.names_in(os.path.join(path, paths.SET_ASIDE))
    target = os.path.join(paths.SET_ASIDE, next(str(n) for n in itertools.count(1) if str(n) not in taken))
    # The ledger that commits the move takes the place of the old one, so a copy of that goes with the files.
    storage.write(os.path.join(path, OLD_LEDGER), directory.ledger.encoded())
    files = [file for file in dict.fromkeys([*of(directory), *others]) if file != paths.LEDGER]
    left_alone = directory.ledger.left_alone
    directory.replace_ledger(
        Ledger(left_alone=left_alone, setting_aside=[*files, OLD_LEDGER], set_aside_in=target)
    )
    return os.path.join(path, target)
