"""A directory of checkpoints that stays consistent even if its writer is killed or its storage fails."""

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator

from stationkeep.checkpoints.files import bundles, foreign
from stationkeep.checkpoints.files.ledger import START, Entry, Ledger, UnreadableLedger, ledger_path, step_in
from stationkeep.checkpoints.files.reconcile import reconcile
from stationkeep.checkpoints.files.sharing import SharedTensors
from stationkeep.storage import lock, paths
from stationkeep.storage.errors import Unreachable
from stationkeep.storage.privacy import privately
from stationkeep.storage.scratch import Scratch
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage
from stationkeep.storage.uploads import Uploads

# Long enough to outlast a reader that only looks whether the lock is held.
_LOCK_SECONDS = 0.5


class CheckpointDirectory:
    """Lists, publishes and deletes checkpoints. Only the holder of `lock()` may change anything.

    On a disk, a checkpoint is staged in a private folder, committed, and then renamed into place. For a bucket it is
    staged on the local disk, uploaded under a name that no checkpoint has, and then committed.

    Args:
        name: What the checkpoints' names start with.
        managed: A `tf.train.CheckpointManager` may have kept this directory. The checkpoints that it listed
            are then rotated as usual, and a checkpoint need not hold `global_step` to count.

    Attributes:
        uploads: In a bucket, the queue of the last `lock()`.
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
        self.name = name
        self.storage = storage
        self._managed = managed
        self.is_in_bucket = paths.is_bucket(self.path)
        self.uploads: Uploads | None = None
        self._scratch: Scratch | None = None
        self._hidden = os.path.join(self.path, paths.HIDDEN)
        self._shared = SharedTensors(self.path, storage)
        self.ledger = Ledger()
        # Whether the last `lock()` found that somebody else had saved since this object last looked.
        self.was_overtaken = False
        # Raises if the lock has been lost. It is None unless the lock is held.
        self._check_lock: Callable[[], None] | None = None
        # Whether a commit is unfinished, so that the disk may hold either the old ledger or the new one.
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
        hidden = bundles.files_in(self._hidden, self.storage)
        if not ledger.set_aside_in:  # Otherwise the unlisted files belong to the old run.
            foreign.adopt(ledger, self.path, self.name, set(visible), self.storage, managed=self._managed)
        # A checkpoint with no files at all is a loss only if it is newer than all that remain.
        remaining = {*visible, *hidden, ledger.publishing}
        newest = max((i for i, entry in enumerate(ledger.entries) if entry.name in remaining), default=-1)
        ledger.entries = [e for i, e in enumerate(ledger.entries) if i > newest or e.name in remaining]
        if ledger.publishing and not self._check_lock and not _has_index(visible | hidden, ledger.publishing):
            # Until a writer has moved the new checkpoint into place, a reader sees the directory as it was before.
            ledger.entries = [
                *(Entry(name, step_in(name), 0.0) for name in ledger.discarded if _has_index(visible, name)),
                *(entry for entry in ledger.entries if entry.name != ledger.publishing),
            ]
        self.ledger = ledger
        self._seen = (visible, content)
        self._listings = (visible, hidden)

    def _signature(self) -> tuple[bundles.Listing, bytes | None]:
        return bundles.files_in(self.path, self.storage), self.storage.read_if_present(ledger_path(self.path))

    def changed_on_disk(self) -> bool:
        """Returns whether another writer has changed the directory since this object last read or wrote it."""
        return self._signature() != self._seen

    @property
    def entries(self) -> list[Entry]:
        return self.ledger.entries

    @property
    def listed(self) -> list[Entry]:
        return self.ledger.listed

    def prefix(self, entry: Entry) -> str:
        """Returns the prefix at which a checkpoint's files were last seen. After a kill, the ledger may disagree."""
        has_moved = entry.name != START and _has_index(self._listings[not entry.hidden], entry.name)
        return os.path.join(self._hidden if entry.hidden != has_moved else self.path, entry.name)

    def extras_prefix(self, entry: Entry, part: str) -> str:
        return os.path.join(self.path, paths.EXTRAS, f"{part}.{entry.name}")

    def free_name(self, name: str) -> str:
        """Returns `name`, with zeros before its number if files that cannot be replaced already have that name.

        Those are another program's, and in a bucket ours too, since no step replaces several objects at once.
        """
        ours = {entry.name for entry in self.entries if not entry.foreign}
        present = bundles.files_in(self.path, self.storage).keys() - set(self.ledger.discarded)
        return first_free(name, present | ours if self.is_in_bucket else present - ours)

    @contextlib.contextmanager
    def lock(self, seconds: float = _LOCK_SECONDS, *, queues_uploads: bool = True) -> Iterator[None]:
        """Takes the writer's lock, and finishes what the last writer left undone. A dead writer holds no lock.

        Args:
            queues_uploads: In a bucket, logs and exports inside the directory then go through `uploads`.
        """
        if self.uploads:
            self.uploads.join()
        self._scratch = None
        known = self.ledger
        self._is_commit_pending = False
        # The ledger is read first so that a newer format is refused before anything is touched.
        with contextlib.suppress(UnreadableLedger):
            Ledger.read(self.path, self.storage)
        with lock.locked(self.path, self.storage, seconds) as self._check_lock:
            try:
                self.refresh()
                self.was_overtaken = _history(self.ledger) != _history(known)
                if not self.was_overtaken:
                    self.ledger.entries = known.entries  # These record which checkpoints failed to read.
                self._apply_ledger()
                is_queued = self.is_in_bucket and queues_uploads
                self.uploads = Uploads(self.path, self._require_lock) if is_queued else None
                with self.uploads.opened() if self.uploads else contextlib.nullcontext():
                    yield
            finally:
                self._check_lock = None

    def stage(self, contents: dict[str, bundles.Tensors], private: str | None = None) -> dict[str, str]:
        """Writes, verifies and syncs bundles out of every reader's sight. Returns their fingerprints.

        Each dict of tensors is emptied. Only the files' owner can read the bundle named by `private`.
        """
        self._open_staging()
        fingerprints = {}
        for name, tensors in contents.items():
            with privately(self._staging) if name == private else contextlib.nullcontext():
                prefix = os.path.join(self._staging, name)
                fingerprints[name] = bundles.write_verified(prefix, tensors, self.storage)
        return fingerprints

    def stage_copy(self, name: str, prefix: str) -> None:
        """Stages a bundle that has been written and verified elsewhere."""
        self._open_staging()
        bundles.copy(prefix, os.path.join(self._staging, name), self.storage)

    def stage_sharing(
        self, name: str, tensors: bundles.Tensors, frozen: Collection[str], *, is_alone: bool
    ) -> str:
        """Stages a checkpoint that shares its unchanged tensors with earlier ones, and returns its fingerprint."""
        self._open_staging()
        prefix = os.path.join(self._staging, name)
        if self._shared.write(prefix, tensors, frozen, self._newest_files(), is_alone=is_alone):
            return bundles.Bundle(prefix, self.storage).fingerprint
        return bundles.write_verified(prefix, tensors, self.storage)

    @property
    def _staging(self) -> str:
        return self._scratch.path if self._scratch else os.path.join(self.path, paths.STAGING)

    def _open_staging(self) -> None:
        self.finish_commit()
        self._require_lock()
        if self.is_in_bucket:
            self._scratch = self._scratch or Scratch()
        self.storage.make_directory(self._staging)

    def _newest_files(self) -> list[str]:
        if not (intact := [entry for entry in self.entries if not entry.damaged]):
            return []
        folder, name = os.path.split(self.prefix(intact[-1]))
        return [os.path.join(folder, file) for file in self._listings[folder != self.path].get(name, ())]

    def unstage(self, error: Exception) -> None:
        """Deletes the staged files of a write that failed before its commit, if the storage can be reached."""
        if self.is_in_bucket:
            self._scratch = None
        elif not (self.ledger.publishing or isinstance(error, Unreachable)):
            with contextlib.suppress(OSError):
                self.storage.without_retries().remove_tree(self._staging)

    def commit(self, entries: list[Entry], *, publishing: str | None = None, **changes: object) -> None:
        """Makes `entries` the directory's checkpoints in one step, and deletes the rest unless they are foreign."""
        self.finish_commit()
        if publishing and self.is_in_bucket:
            self._upload(publishing)
            publishing = None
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

    def _upload(self, name: str) -> None:
        """Uploads the staged files of a checkpoint to their places, where they do not count until a commit."""
        scratch, self._scratch = self._scratch, None
        assert scratch is not None
        with scratch as folder:
            staged = bundles.files_in(folder, self.storage)
            if name in staged:
                # While the ledger calls them discarded, no reader adopts the files and the next writer deletes them.
                others = [entry for entry in self.entries if entry.name != name]
                self.ledger = dataclasses.replace(self.ledger, entries=others, discarded=[name])
                self._is_commit_pending = True
                self._require_lock()
                self.ledger.write(self.path, self.storage)
            for each in sorted(staged, key=lambda each: each == name):
                home = self._hidden if name == START else self.path
                target = os.path.join(home if each == name else os.path.join(self.path, paths.EXTRAS), each)
                # The checkpoint counts already, and an old index would not fit the new data.
                if name not in staged:
                    self.storage.remove(f"{target}.index")
                bundles.copy(os.path.join(folder, each), target, self.storage)

    def replace_ledger(self, ledger: Ledger) -> None:
        """Writes `ledger` in place of the current one, and makes the files agree with it."""
        self.ledger = ledger
        self._is_commit_pending = True
        self.finish_commit()

    def finish_commit(self) -> None:
        """Completes the pending commit, if there is one. A storage failure may have interrupted it."""
        if self._is_commit_pending and self._check_lock:
            self._require_lock()
            self._seen = self._seen[0], self.ledger.write(self.path, self.storage)
            self._apply_ledger()
            self._is_commit_pending = False

    def _require_lock(self) -> None:
        if (check := self._check_lock) is None:
            raise RuntimeError(f"The lock on {self.path} is no longer held.")
        check()

    def _apply_ledger(self) -> None:
        """Makes the files agree with the ledger, and remembers what the directory then holds."""
        visible, hidden, new_ledger = reconcile(self.path, self.ledger, self.storage)
        self._seen = (visible, new_ledger or self._seen[1])
        self._listings = (visible, hidden)


def first_free(name: str, taken: Collection[str]) -> str:
    while name != START and name in taken:
        name = "-0".join(name.rsplit("-", 1))
    return name


def is_replaced_by(old: Entry, new: Entry) -> bool:
    """Returns whether two entries have one name, or are both ours and differ only by the zeros of `first_free`."""
    first, second = (re.sub(r"-0+(?=\d+$)", "-", entry.name) for entry in (old, new))
    return old.name == new.name or (first == second and not old.foreign)


def _has_index(listing: bundles.Listing, name: str) -> bool:
    return f"{name}.index" in listing.get(name, ())


def _history(ledger: Ledger) -> object:
    return [(entry.name, entry.hidden) for entry in ledger.entries], ledger.rollbacks
