"""A directory of checkpoints that stays whole wherever its writer is killed."""

import contextlib
import dataclasses
import os
import re
import time
import warnings
from collections.abc import Iterator

import filelock
import tensorflow as tf

from stationkeep.checkpoints import bundles, files
from stationkeep.checkpoints.ledger import Entry, Ledger, UnreadableLedger, ledger_path

_BUNDLE_FILE = re.compile(r"(?P<name>.+)\.(index|data-\d{5}-of-\d{5})")
# What TensorFlow and `files.write` leave behind when they are killed.
_LITTER = re.compile(r"checkpoint\.tmp.*|.+-\d+(_temp.*|\.(index|data-\d{5}-of-\d{5})\.tempstate\d+)")
# Long enough to outlast a reader that only looks whether the lock is held.
_LOCK_SECONDS = 0.5


class CheckpointDirectory:
    """Lists, publishes and deletes checkpoints. Only the holder of `lock()` may change anything."""

    def __init__(self, path: files.PathLike, name: str = "ckpt") -> None:
        self.path = files.normalize(path)
        if found := re.search(r"[*?\[]", self.path):
            raise ValueError(
                f"TensorFlow reads the {found.group()!r} in {self.path!r} as a glob pattern, so it could not "
                "restore checkpoints from there. Rename the directory, or use a symlink with a plain name."
            )
        self.name = name
        self._private = os.path.join(self.path, files.PRIVATE)
        self._staging = os.path.join(self.path, files.STAGING)
        self._shelf = os.path.join(self.path, files.SHELF)
        self._extras = os.path.join(self._private, "extras")
        self.ledger = Ledger()
        # Whether the last `lock()` found that somebody else had saved since this object last looked.
        self.was_overtaken = False
        self.refresh()

    def refresh(self) -> None:
        """Reads the ledger, and adds the checkpoints that other programs wrote."""
        self._seen = self._signature()
        try:
            ledger = Ledger.read(self.path)
        except UnreadableLedger as error:
            warnings.warn(f"{error}. Going by the checkpoint files alone.", stacklevel=2)
            ledger = Ledger()
        present = _bundles_in(self.path).keys()
        ledger.entries += self._foreign_entries(ledger, set(present))
        # A checkpoint with no files at all is a loss only if it is newer than all that remain.
        remaining = present | _bundles_in(self._shelf).keys() | {ledger.publishing}
        newest = max((i for i, entry in enumerate(ledger.entries) if entry.name in remaining), default=-1)
        ledger.entries = [e for i, e in enumerate(ledger.entries) if i > newest or e.name in remaining]
        self.ledger = ledger

    def _signature(self) -> object:
        ledger = ledger_path(self.path)
        return _bundles_in(self.path), files.read(ledger) if files.exists(ledger) else None

    def changed_on_disk(self) -> bool:
        """Whether somebody else has written since this object last looked or wrote."""
        return self._signature() != self._seen

    def _foreign_entries(self, ledger: Ledger, present: set[str]) -> list[Entry]:
        try:
            state = tf.train.get_checkpoint_state(self.path)
        except ValueError:  # An empty file, or one that is not text.
            state = None
        listed = [*state.all_model_checkpoint_paths, state.model_checkpoint_path] if state else []
        order = {os.path.basename(path): rank for rank, path in enumerate(listed)}
        times = dict(zip(order, state.all_model_checkpoint_timestamps if state else (), strict=False))
        names = {name for name in present if re.fullmatch(rf"{re.escape(self.name)}-\d+", name)} | set(order)
        names -= {entry.name for entry in ledger.entries} | set(ledger.discarded)
        if state and not ledger.last_preserved:
            ledger.last_preserved = state.last_preserved_timestamp
        # An unlisted checkpoint was kept on purpose, or its writer died before listing it.
        newest_listed = _number(listed[-1]) if listed else -1
        ranks = {
            name: order.get(name, -1 if _number(name) < newest_listed else len(listed)) for name in names
        }
        return [
            Entry(name, _number(name), times.get(name, time.time()), preserved=ranks[name] < 0)
            for name in sorted(names, key=lambda name: (ranks[name], _number(name)))
        ]

    @property
    def entries(self) -> list[Entry]:
        return self.ledger.entries

    @property
    def listed(self) -> list[Entry]:
        """The checkpoints that TensorFlow's `checkpoint` file names, which retention also counts."""
        return [entry for entry in self.entries if not (entry.shelved or entry.preserved or entry.damaged)]

    def prefix(self, entry: Entry) -> str:
        """Where a checkpoint's files are, which after a kill may not yet be where the ledger says."""
        usual, other = (self._shelf, self.path) if entry.shelved else (self.path, self._shelf)
        moved = files.exists(os.path.join(other, f"{entry.name}.index"))
        return os.path.join(other if moved else usual, entry.name)

    def extras_prefix(self, entry: Entry, part: str) -> str:
        return os.path.join(self._extras, f"{part}.{entry.name}")

    @contextlib.contextmanager
    def lock(self, seconds: float = _LOCK_SECONDS) -> Iterator[None]:
        """Makes this the only writer, and finishes what the last one left. A dead writer holds nothing."""
        known = self.ledger
        self.refresh()  # A newer format is refused before anything is touched.
        files.make_directory(self._private)
        with contextlib.ExitStack() as stack:
            if files.is_local(self.path):
                try:
                    stack.enter_context(
                        filelock.FileLock(os.path.join(self.path, files.LOCK), timeout=seconds)
                    )
                except filelock.Timeout:
                    raise RuntimeError(
                        f"Another run is writing to {self.path} and holds its lock. Wait for it to end, or "
                        "use another directory."
                    ) from None
            self.refresh()
            self.was_overtaken = _course(self.ledger) != _course(known)
            if not self.was_overtaken:
                self.ledger.entries = known.entries  # They remember which ones failed to read.
            self._settle()
            yield

    def stage(self, name: str, tensors: dict[bundles.Key, tf.Tensor], part: str | None = None) -> str:
        """Writes, verifies and syncs a checkpoint, or a `part` of its extras, out of every reader's sight.

        It empties `tensors`.
        """
        if self.ledger.publishing:
            self._settle()
        files.make_directory(self._staging)
        staged = f"{part}.{name}" if part else name
        bundles.write(os.path.join(self._staging, staged), tensors)
        tensors.clear()  # Before verifying, which reads into memory too.
        bundle = bundles.Bundle(os.path.join(self._staging, staged))
        bundle.verify()
        for file in _bundles_in(self._staging)[staged]:
            files.sync(os.path.join(self._staging, file))
        return bundle.fingerprint()

    def unstage(self) -> None:
        """Gives back the space of a write that failed before its commit."""
        if not self.ledger.publishing:
            files.remove(self._staging)

    def commit(self, entries: list[Entry], *, publishing: str | None = None, **changes: object) -> None:
        """Makes `entries` the directory's checkpoints, in one step, and deletes the others."""
        kept = {entry.name for entry in entries}
        gone = [entry.name for entry in self.entries if entry.name not in kept]
        discarded = [name for name in self.ledger.discarded + gone if name not in kept]
        ledger = dataclasses.replace(
            self.ledger,
            entries=entries,
            publishing=publishing or self.ledger.publishing,
            discarded=discarded,
            **changes,  # type: ignore[arg-type]
        )
        if publishing:
            files.sync(self._staging)
        files.make_directory(self._private)
        ledger.write(self.path)
        self.ledger = ledger
        self._settle()

    def _settle(self) -> None:
        """Makes the files agree with the ledger. It can be repeated from any point."""
        ledger = self.ledger
        shelved = {entry.name for entry in ledger.entries if entry.shelved}
        visible = {entry.name for entry in ledger.entries} - shelved
        if ledger.publishing:
            self._move(self._staging, self._extras, set(_bundles_in(self._staging)) - {ledger.publishing})
            home = self._shelf if ledger.publishing in shelved else self.path
            self._move(self._staging, home, {ledger.publishing})
        self._move(self._shelf, self.path, visible)
        self._write_state_file()
        self._move(self.path, self._shelf, shelved)
        for directory in (self.path, self._shelf):
            self._delete(directory, set(ledger.discarded))
        owned = shelved | visible
        self._delete(self._extras, {n for n in _bundles_in(self._extras) if n.partition(".")[2] not in owned})
        files.remove(self._staging)
        for litter in filter(_LITTER.fullmatch, files.names_in(self.path)):
            files.remove(os.path.join(self.path, litter))
        if ledger.publishing or ledger.discarded:
            ledger.publishing, ledger.discarded = None, []
            ledger.write(self.path)
        self._seen = self._signature()

    def _move(self, source: str, target: str, names: set[str]) -> None:
        moving = [file for name, found in _bundles_in(source).items() if name in names for file in found]
        if moving:
            files.make_directory(target)
            for file in moving:  # An index sorts after its data, so it appears last.
                files.move(os.path.join(source, file), os.path.join(target, file))
            files.sync(target)

    def _delete(self, directory: str, names: set[str]) -> None:
        for name, found in _bundles_in(directory).items():
            for file in reversed(found) if name in names else ():
                files.remove(os.path.join(directory, file))

    def _write_state_file(self) -> None:
        path, listed = os.path.join(self.path, "checkpoint"), self.listed
        if not listed:
            if self.ledger.discarded:
                files.remove(path)
            return
        state = tf.compat.v1.train.generate_checkpoint_state_proto(
            os.sep,  # An absolute directory leaves the names relative, so that the run can be moved.
            listed[-1].name,
            [entry.name for entry in listed],
            [entry.time for entry in listed],
            min(self.ledger.last_preserved or listed[0].time, listed[0].time - 1),
        )
        content = str(state).encode()
        if not files.exists(path) or files.read(path) != content:
            files.write(path, content)


def _bundles_in(directory: str) -> dict[str, list[str]]:
    """The file names of each checkpoint in `directory`, by the checkpoint's name."""
    found: dict[str, list[str]] = {}
    for file in files.names_in(directory):
        if match := _BUNDLE_FILE.fullmatch(file):
            found.setdefault(match["name"], []).append(file)
    return found


def _course(ledger: Ledger) -> object:
    return [(entry.name, entry.shelved) for entry in ledger.entries], ledger.rollbacks


def _number(name: str) -> int:
    match = re.search(r"-(\d+)$", name)
    return int(match[1]) if match else 0
