"""Puts a finished export in its place. It replaces only an earlier export, which it knows by a mark."""

import contextlib
import json
import os
import secrets
import zipfile
from collections.abc import Iterator

from stationkeep.storage import paths
from stationkeep.storage.storage import DEFAULT_STORAGE as STORAGE

# A file ends with this, as the comment of a zip archive. Keras's files are such archives, and LiteRT allows one
# after a model.
_MARK = b"Written by stationkeep.export"
# A folder lists its files here. TensorFlow sets `assets.extra` aside for other programs.
_LISTING = "assets.extra/stationkeep.json"
_GRAPH = "saved_model.pb"


class Destination:
    """The path of an export, which may be a URL. Constructing it raises if something else is there."""

    def __init__(self, path: paths.PathLike, *, is_folder: bool) -> None:
        self.path = paths.normalize(path)
        self._target = os.path.realpath(self.path) if paths.is_local(self.path) else self.path
        self._is_folder = is_folder
        self._require_replaceable()

    def _require_replaceable(self) -> None:
        if STORAGE.exists(self._target) and (obstacle := self._obstacle()):
            raise FileExistsError(
                f"{self.path} {obstacle}, so it was left as it is. Move it, or use another path."
            )

    def _obstacle(self) -> str | None:
        target = self._target
        if STORAGE.is_directory(target) != self._is_folder:
            return "is a file, and a SavedModel is a folder" if self._is_folder else "is a folder"
        if not self._is_folder:
            is_ours = STORAGE.read(target, max(0, STORAGE.size(target) - len(_MARK)), len(_MARK)) == _MARK
            return None if is_ours else "is not an earlier export"
        listing = STORAGE.read_if_present(os.path.join(target, _LISTING))
        if listing is None:
            return "is not an earlier export" if STORAGE.names_in(target) else None
        added = set(_files_in(target)) - {_LISTING, *json.loads(listing)}
        return f"holds {min(added)}, which no export has put there" if added else None

    def publish(self, local: str) -> int:
        """Marks the export at the local path `local`, and copies it into place. Returns its size in bytes."""
        size = _mark_folder(local) if self._is_folder else _mark_file(local)
        self._require_replaceable()
        STORAGE.make_directory(os.path.dirname(self._target))
        if self._is_folder and not paths.is_local(self._target):
            self._upload_folder(local)
            return size
        if paths.is_bucket(self._target):  # An object appears whole.
            STORAGE.copy(local, self._target)
            return size
        with self._draft() as draft:
            if self._is_folder:
                _copy_files(local, draft, list(_files_in(local)))
                self._exchange_for(draft)
            else:
                STORAGE.copy(local, draft)
                STORAGE.move(draft, self._target)
        STORAGE.sync(os.path.dirname(self._target))
        return size

    @contextlib.contextmanager
    def _draft(self) -> Iterator[str]:
        """Yields a free path beside the target, and removes whatever is there afterwards."""
        path = paths.draft_of(f"{self._target}.{secrets.token_hex(4)}")
        try:
            yield path
        finally:
            if STORAGE.exists(path):
                STORAGE.remove_tree(path)

    def _exchange_for(self, draft: str) -> None:
        """Renames a folder to the target. No system call replaces a folder everywhere, so the old one goes aside."""
        with self._draft() as aside:
            try:
                if STORAGE.exists(self._target):
                    STORAGE.move(self._target, aside)
                STORAGE.move(draft, self._target)
            finally:
                if STORAGE.exists(aside) and not STORAGE.exists(self._target):
                    STORAGE.move(aside, self._target)

    def _upload_folder(self, local: str) -> None:
        """Writes a folder where none can be renamed. It has no graph, and so does not load, until it is whole."""
        old = set(_files_in(self._target)) - {_LISTING}
        for name in sorted(old, key=lambda name: name != _GRAPH):
            STORAGE.remove(os.path.join(self._target, name))
        names = sorted(_files_in(local), key=lambda name: (name == _GRAPH, name != _LISTING))
        _copy_files(local, self._target, names)


def _files_in(folder: str) -> Iterator[str]:
    for name in STORAGE.names_in(folder):
        if STORAGE.is_directory(path := os.path.join(folder, name)):
            yield from (f"{name}/{inner}" for inner in _files_in(path))
        else:
            yield name


def _copy_files(source: str, target: str, names: list[str]) -> None:
    for name in names:
        STORAGE.make_directory(os.path.dirname(path := os.path.join(target, name)))
        STORAGE.copy(os.path.join(source, name), path)


def _mark_file(path: str) -> int:
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = _MARK
    return STORAGE.size(path)


def _mark_folder(path: str) -> int:
    listing, content = os.path.join(path, _LISTING), json.dumps(list(_files_in(path))).encode()
    STORAGE.make_directory(os.path.dirname(listing))
    STORAGE.write(listing, content)
    return sum(STORAGE.size(os.path.join(path, name)) for name in _files_in(path))
