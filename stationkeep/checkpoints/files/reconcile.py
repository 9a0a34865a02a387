"""Moves and deletes the files of a checkpoint directory until they agree with its ledger."""

import contextlib
import os
from typing import NamedTuple

from stationkeep.checkpoints.files import bundles, state_file
from stationkeep.checkpoints.files.ledger import START, Ledger, ledger_path
from stationkeep.storage import paths
from stationkeep.storage.storage import Storage


class Reconciled(NamedTuple):
    """What a directory holds after `reconcile`."""

    visible: bundles.Listing
    hidden: bundles.Listing
    # The bytes of the ledger, if it had to be written again.
    new_ledger: bytes | None


def reconcile(path: str, ledger: Ledger, storage: Storage) -> Reconciled:
    """Carries out the moves and deletions that `ledger` has pending, and clears them from the ledger.

    The caller must hold the directory's lock. A call that was interrupted at any point can be repeated.
    """
    staging_folder = os.path.join(path, paths.STAGING)
    hidden_folder = os.path.join(path, paths.HIDDEN)
    extras_folder = os.path.join(path, paths.EXTRAS)
    hidden = {entry.name for entry in ledger.entries if entry.hidden}
    visible = {entry.name for entry in ledger.entries} - hidden
    folders = _Folders(storage)
    new_ledger = None

    if ledger.set_aside_in:
        _move_aside(path, ledger.setting_aside, ledger.set_aside_in, storage)
        ledger.setting_aside = []
        ledger.set_aside_in = None
        new_ledger = ledger.write(path, storage)

    if ledger.publishing:
        folders.move(staging_folder, extras_folder, set(folders[staging_folder]) - {ledger.publishing})
        home = hidden_folder if ledger.publishing in hidden else path
        folders.move(staging_folder, home, {ledger.publishing})
    folders.move(hidden_folder, path, visible)
    if ledger.listed:
        state_file.write(path, ledger.listed, ledger.last_preserved, storage)
    elif ledger.discarded:
        storage.remove(os.path.join(path, state_file.NAME))
    if not paths.is_bucket(path):  # A bucket cannot rename, so there the ledger alone hides a checkpoint.
        folders.move(path, hidden_folder, hidden - {START})

    folders.delete(path, set(ledger.discarded) - {START})  # A visible `start` is the user's own.
    folders.delete(hidden_folder, set(ledger.discarded))
    orphans = {name for name in folders[extras_folder] if name.partition(".")[2] not in hidden | visible}
    folders.delete(extras_folder, orphans)
    storage.remove_tree(staging_folder)

    if ledger.publishing or ledger.discarded:
        ledger.publishing = None
        ledger.discarded = []
        new_ledger = ledger.write(path, storage)
    return Reconciled(folders[path], folders[hidden_folder], new_ledger)


def _move_aside(path: str, files: list[str], folder: str, storage: Storage) -> None:
    """Moves the `files` of an old run into `folder`. Both are relative to `path`."""
    if any(os.path.isabs(name) or os.pardir in name.split(os.sep) for name in (*files, folder)):
        raise ValueError(f"{ledger_path(path)} is damaged: it names files outside {path}.")
    targets = {
        file: os.path.join(path, folder, paths.LEDGER if file == paths.OLD_LEDGER else file) for file in files
    }
    homes = sorted({os.path.dirname(target) for target in targets.values()})
    for home in homes:
        storage.make_directory(home)
    for file, target in targets.items():
        # An earlier try may have moved the file already. In a bucket, it may have only copied it.
        if paths.is_bucket(path) or not storage.exists(target):
            with contextlib.suppress(FileNotFoundError):
                storage.move(os.path.join(path, file), target)
    for home in homes:
        storage.sync(home)


class _Folders(dict[str, bundles.Listing]):
    """Moves and deletes bundles. It lists a folder once, since each listing may be a round trip."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __missing__(self, folder: str) -> bundles.Listing:
        return self.setdefault(folder, bundles.files_in(folder, self._storage))

    def move(self, source: str, target: str, names: set[str]) -> None:
        moving = sorted(names & self[source].keys())
        if moving and not self[target]:
            self._storage.make_directory(target)
        for name in moving:
            files = self[source].pop(name)
            for file in _other_shards(self[target].get(name, []), files):
                self._storage.remove(os.path.join(target, file))
                self[target][name].remove(file)
            for file in files:  # The index appears last.
                self._storage.move(os.path.join(source, file), os.path.join(target, file))
            self[target][name] = sorted({*self[target].get(name, ()), *files})
        if moving:
            self._storage.sync(target)

    def delete(self, folder: str, names: set[str]) -> None:
        for name in sorted(names & self[folder].keys()):
            for file in reversed(self[folder].pop(name)):
                self._storage.remove(os.path.join(folder, file))


def _other_shards(old: list[str], new: list[str]) -> list[str]:
    """Returns the data files in `old` that belong to another number of shards than `new` has."""
    counts = {_shard_count(file) for file in new if not file.endswith(".index")}
    if not counts:
        return []
    return [file for file in old if not file.endswith(".index") and _shard_count(file) not in counts]


def _shard_count(file: str) -> str:
    return file.rpartition("-of-")[2]
