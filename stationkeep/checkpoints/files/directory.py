"""A directory of checkpoints that stays whole wherever its writer is killed, or its storage fails."""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator

from stationkeep.checkpoints.files import bundles, foreign, state_file
from stationkeep.checkpoints.files.ledger import START, Entry, Ledger, UnreadableLedger, ledger_path, step_in
from stationkeep.checkpoints.files.sharing import SharedTensors
from stationkeep.storage import lock, paths
from stationkeep.storage.errors import Unreachable
from stationkeep.storage.privacy import privately
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage

# Long enough to outlast a reader that only looks whether the lock is held.
_LOCK_SECONDS = 0.5
# A run's ledger, while the run is being set aside.
OLD_LEDGER = os.path.join(paths.PRIVATE, "ledger.old.json")
# The files of each bundle in one folder.
_Listing = dict[str, list[str]]


class CheckpointDirectory:
    """Lists, publishes and deletes checkpoints. Only the holder of `lock()` may change anything.

    Args:
        name: What the checkpoints' names start with.
        managed: A `tf.train.CheckpointManager` may have kept this directory. What it listed is then rotated as
            it would have been, and a checkpoint need not hold `global_step` to count.
    """

    def __init__(
        self,
        path: paths.PathLike,
        name: str = "ckpt",
        storage: Storage = DEFAULT_STORAGE,
        *,
        managed: bool = True,
    ) -> None:
        self.path = paths.normalize(path)
        if found := re.search(r"[*?\[]", self.path):
            raise ValueError(
                f"TensorFlow reads the {found.group()!r} in {self.path!r} as a glob pattern, so it could not "
                "restore checkpoints from there. Rename the directory, or use a symlink with a plain name."
            )
        self.name, self.storage, self._managed = name, storage, managed
        self._staging, self._hidden, self._extras = (
            os.path.join(self.path, folder) for folder in (paths.STAGING, paths.HIDDEN, paths.EXTRAS)
        )
        self._shared = SharedTensors(self.path, storage, self._stage)
        self.ledger = Ledger()
        # Whether the last `lock()` found that somebody else had saved since this object last looked.
        self.was_overtaken = False
        # None unless the lock is held.
        self._check_lock: Callable[[], None] | None = None
        # A commit failed on the way, so the disk may hold the ledger before it or after it.
        self._is_commit_pending = False
        self.refresh()

    def refresh(self) -> None:
        """Reads the ledger, and adds the run's checkpoints that other programs wrote."""
        if self._check_lock:
            self.finish_commit()
        visible, content = self._signature()
        try:
            ledger = Ledger.parse(content, self.path)
        except UnreadableLedger as error:
            warnings.warn(f"{error}. Going by the checkpoint files alone.", stacklevel=2)
            ledger = Ledger()
        hidden = self._list(self._hidden)
        if not ledger.set_aside_in:  # What still lies here is the old run's.
            foreign.adopt(ledger, self.path, self.name, set(visible), self.storage, managed=self._managed)
        # A checkpoint with no files at all is a loss only if it is newer than all that remain.
        remaining = {*visible, *hidden, ledger.publishing}
        newest = max((i for i, entry in enumerate(ledger.entries) if entry.name in remaining), default=-1)
        ledger.entries = [e for i, e in enumerate(ledger.entries) if i > newest or e.name in remaining]
        if ledger.publishing and not self._check_lock and not _has_index(visible | hidden, ledger.publishing):
            # Until a writer has moved it into place, a reader sees the directory as it was before.
            ledger.entries = [
                *(Entry(name, step_in(name), 0.0) for name in ledger.discarded if _has_index(visible, name)),
                *(entry for entry in ledger.entries if entry.name != ledger.publishing),
            ]
        self.ledger, self._seen, self._listings = ledger, (visible, content), (visible, hidden)

    def _list(self, folder: str) -> _Listing:
        return bundles.files_in(folder, self.storage)

    def _signature(self) -> tuple[_Listing, bytes | None]:
        return self._list(self.path), self.storage.read_if_present(ledger_path(self.path))

    def changed_on_disk(self) -> bool:
        """Whether somebody else has written since this object last looked or wrote."""
        return self._signature() != self._seen

    @property
    def entries(self) -> list[Entry]:
        return self.ledger.entries

    @property
    def listed(self) -> list[Entry]:
        """The checkpoints that TensorFlow's `checkpoint` file names, which retention also counts."""
        return [entry for entry in self.entries if not (entry.hidden or entry.preserved or entry.damaged)]

    def prefix(self, entry: Entry) -> str:
        """Where a checkpoint's files were last seen, which after a kill may not be where the ledger says."""
        has_moved = entry.name != START and _has_index(self._listings[not entry.hidden], entry.name)
        return os.path.join(self._hidden if entry.hidden != has_moved else self.path, entry.name)

    def extras_prefix(self, entry: Entry, part: str) -> str:
        return os.path.join(self._extras, f"{part}.{entry.name}")

    def free_name(self, name: str) -> str:
        """`name`, with zeros before its number if somebody else's files have that name."""
        ours = {entry.name for entry in self.entries if not entry.foreign}
        taken = self._list(self.path).keys() - ours - set(self.ledger.discarded)
        while name != START and name in taken:
            name = "-0".join(name.rsplit("-", 1))
        return name

    @contextlib.contextmanager
    def lock(self, seconds: float = _LOCK_SECONDS) -> Iterator[None]:
        """Makes this the only writer, and finishes what the last one left. A dead writer holds nothing."""
        known, self._is_commit_pending = self.ledger, False
        with contextlib.suppress(UnreadableLedger):  # A newer format is refused before anything is touched.
            Ledger.read(self.path, self.storage)
        with lock.locked(self.path, self.storage, seconds) as self._check_lock:
            try:
                self.refresh()
                self.was_overtaken = _history(self.ledger) != _history(known)
                if not self.was_overtaken:
                    self.ledger.entries = known.entries  # They remember which ones failed to read.
                self._apply_ledger()
                yield
            finally:
                self._check_lock = None

    def stage(self, contents: dict[str, bundles.Tensors], private: str | None = None) -> dict[str, str]:
        """Writes, verifies and syncs bundles out of every reader's sight. Returns their fingerprints.

        It empties each dict of tensors. The bundle called `private` is for its owner alone.
        """
        self._open_staging()
        fingerprints = {}
        for name, tensors in contents.items():
            with privately(self._staging) if name == private else contextlib.nullcontext():
                fingerprints[name] = self._stage(os.path.join(self._staging, name), tensors)
        return fingerprints

    def stage_sharing(
        self, name: str, tensors: bundles.Tensors, frozen: Collection[str], *, is_alone: bool
    ) -> str:
        """As `stage`, for a checkpoint that has its unchanged tensors in common with earlier ones."""
        self._open_staging()
        prefix = os.path.join(self._staging, name)
        if self._shared.write(prefix, tensors, frozen, self._newest_files(), is_alone=is_alone):
            return bundles.Bundle(prefix, self.storage).fingerprint
        return self._stage(prefix, tensors)

    def _open_staging(self) -> None:
        self.finish_commit()
        self._require_lock()
        self.storage.make_directory(self._staging)

    def _newest_files(self) -> list[str]:
        if not (intact := [entry for entry in self.entries if not entry.damaged]):
            return []
        folder, name = os.path.split(self.prefix(intact[-1]))
        return [os.path.join(folder, file) for file in self._listings[folder != self.path].get(name, ())]

    def _stage(self, prefix: str, tensors: bundles.Tensors) -> str:
        def write() -> None:
            bundles.write(prefix, tensors)
            # A sync that has failed may report success the next time, so it is repeated only with the write.
            for suffix in ("data-00000-of-00001", "index"):
                self.storage.without_retries().sync(f"{prefix}.{suffix}")

        self.storage.retrying(prefix, write)
        tensors.clear()  # Before verifying, which reads into memory too.
        bundle = bundles.Bundle(prefix, self.storage)
        bundle.verify()
        return bundle.fingerprint

    def unstage(self, error: Exception) -> None:
        """Gives back the space of a write that failed before its commit, if the storage answers."""
        if not (self.ledger.publishing or isinstance(error, Unreachable)):
            with contextlib.suppress(OSError):
                self.storage.without_retries().remove_tree(self._staging)

    def commit(self, entries: list[Entry], *, publishing: str | None = None, **changes: object) -> None:
        """Makes `entries` the directory's checkpoints, in one step, and deletes the others that are ours."""
        self.finish_commit()
        kept = {entry.name for entry in entries}
        gone = [entry for entry in self.entries if entry.name not in kept]
        if publishing:
            self.storage.sync(self._staging)
        ledger = dataclasses.replace(
            self.ledger,
            entries=entries,
            publishing=publishing,
            discarded=[entry.name for entry in gone if not entry.foreign],
            left_alone=[*self.ledger.left_alone, *(entry.name for entry in gone if entry.foreign)],
            **changes,  # type: ignore[arg-type]
        )
        self.replace_ledger(ledger)

    def replace_ledger(self, ledger: Ledger) -> None:
        """Commits it, and makes the files agree with it."""
        self.ledger, self._is_commit_pending = ledger, True
        self.finish_commit()

    def finish_commit(self) -> None:
        """Carries through a commit that the storage has interrupted, if there is one."""
        if self._is_commit_pending and self._check_lock:
            self._require_lock()
            self._seen = self._seen[0], self.ledger.write(self.path, self.storage)
            self._apply_ledger()
            self._is_commit_pending = False

    def _require_lock(self) -> None:
        assert self._check_lock is not None
        self._check_lock()

    def _apply_ledger(self) -> None:
        """Makes the files agree with the ledger. It can be repeated from any point."""
        ledger, content = self.ledger, self._seen[1]
        hidden = {entry.name for entry in ledger.entries if entry.hidden}
        visible = {entry.name for entry in ledger.entries} - hidden
        folders = _Folders(self.storage)
        if ledger.set_aside_in:
            self._move_aside(ledger.setting_aside, ledger.set_aside_in)
            ledger.setting_aside, ledger.set_aside_in = [], None
            content = ledger.write(self.path, self.storage)
        if ledger.publishing:
            folders.move(self._staging, self._extras, set(folders[self._staging]) - {ledger.publishing})
            home = self._hidden if ledger.publishing in hidden else self.path
            folders.move(self._staging, home, {ledger.publishing})
        folders.move(self._hidden, self.path, visible)
        if self.listed:
            state_file.write(self.path, self.listed, ledger.last_preserved, self.storage)
        elif ledger.discarded:
            self.storage.remove(os.path.join(self.path, state_file.NAME))
        folders.move(self.path, self._hidden, hidden - {START})
        folders.delete(self.path, set(ledger.discarded) - {START})  # A `start` there is the user's.
        folders.delete(self._hidden, set(ledger.discarded))
        orphans = {name for name in folders[self._extras] if name.partition(".")[2] not in hidden | visible}
        folders.delete(self._extras, orphans)
        self.storage.remove_tree(self._staging)
        if ledger.publishing or ledger.discarded:
            ledger.publishing, ledger.discarded = None, []
            content = ledger.write(self.path, self.storage)
        self._seen, self._listings = (
            (folders[self.path], content),
            (folders[self.path], folders[self._hidden]),
        )

    def _move_aside(self, files: list[str], folder: str) -> None:
        if any(os.path.isabs(name) or os.pardir in name.split(os.sep) for name in (*files, folder)):
            raise ValueError(f"{ledger_path(self.path)} is damaged: it names files outside {self.path}.")
        targets = {
            file: os.path.join(self.path, folder, paths.LEDGER if file == OLD_LEDGER else file)
            for file in files
        }
        homes = sorted({os.path.dirname(target) for target in targets.values()})
        for home in homes:
            self.storage.make_directory(home)
        for file, target in targets.items():
            if not self.storage.exists(target):  # An earlier try has got this far.
                with contextlib.suppress(FileNotFoundError):
                    self.storage.move(os.path.join(self.path, file), target)
        for home in homes:
            self.storage.sync(home)


class _Folders(dict[str, _Listing]):
    """Moves and deletes bundles. It lists a folder once, since each listing may be a round trip."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __missing__(self, folder: str) -> _Listing:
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
    """The data files of a bundle that is replaced by one with another number of them."""
    count_in = lambda file: file.rpartition("-of-")[2]  # noqa: E731
    counts = {count_in(file) for file in new if not file.endswith(".index")}
    return [file for file in old if counts and not file.endswith(".index") and count_in(file) not in counts]


def _has_index(listing: _Listing, name: str) -> bool:
    return f"{name}.index" in listing.get(name, ())


def _history(ledger: Ledger) -> object:
    return [(entry.name, entry.hidden) for entry in ledger.entries], ledger.rollbacks
