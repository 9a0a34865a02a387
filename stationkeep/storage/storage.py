"""`Storage`: every file operation, with its retries."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterator
from typing import BinaryIO, TypeVar

import tenacity

from stationkeep.storage import buckets, errors, paths
from stationkeep.storage.file_systems import FileSystem, file_system_of
from stationkeep.storage.scratch import Scratch

T = TypeVar("T")
# Each wait is twice the last, so nine tries span 25 seconds.
TRIES, FIRST_WAIT_SECONDS = 9, 0.1


@dataclasses.dataclass(frozen=True)
class Storage:
    """Runs file operations, retries them after transient failures, and raises `Unreachable` if every try fails.

    Attributes:
        retries: False tries once, for work that must not hold training up or that is repeated anyway.
    """

    file_system_of: Callable[[str], FileSystem] = file_system_of
    retries: bool = True

    def without_retries(self) -> "Storage":
        return dataclasses.replace(self, retries=False)

    def retrying(self, path: str, operation: Callable[[], T]) -> T:
        """Runs an operation on `path` that is safe to repeat, such as one of TensorFlow's checkpoint ops."""
        if not self.retries:
            return operation()
        stop: tenacity.stop.stop_base = tenacity.stop_after_attempt(TRIES)
        wait, within = tenacity.wait_exponential(FIRST_WAIT_SECONDS), f"in {TRIES} tries"
        # A try may last until it times out, so the clock decides and not the count.
        if paths.is_bucket(path):
            stop, within = tenacity.stop_after_delay(buckets.RETRY_SECONDS), f"in {buckets.RETRY_SECONDS:g} s"
            wait = tenacity.wait_exponential(FIRST_WAIT_SECONDS, max=1)
        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(errors.is_transient), stop=stop, wait=wait
            )(operation)
        except tenacity.RetryError as error:
            cause = error.last_attempt.exception()
            assert cause is not None
            raise errors.unreachable(path, within, cause) from cause

    def _on(self, path: str, operation: Callable[[FileSystem], T]) -> T:
        return self.retrying(path, lambda: operation(self.file_system_of(path)))

    def exists(self, path: str) -> bool:
        return self._on(path, lambda files: files.exists(path))

    def is_directory(self, path: str) -> bool:
        return self._on(path, lambda files: files.is_directory(path))

    def size(self, path: str) -> int:
        return self._on(path, lambda files: files.size(path))

    def names_in(self, directory: str) -> list[str]:
        """Returns the sorted names in a directory, or an empty list if the directory does not exist."""
        try:
            return sorted(self._on(directory, lambda files: files.names_in(directory)))
        except FileNotFoundError:
            return []

    def names_if_directory(self, path: str) -> list[str]:
        """Returns the sorted names in `path`, or an empty list if `path` is missing or is a file."""
        try:
            return self.names_in(path)
        except NotADirectoryError:
            return []

    def possible_folders_in(self, directory: str) -> list[str]:
        """Returns the names in a directory. Those of files are left out in a bucket, where a look at each is slow."""
        if not paths.is_bucket(directory):
            return self.names_in(directory)
        return sorted(self.retrying(directory, lambda: buckets.bucket_of(directory).folders_in(directory)))

    def make_directory(self, path: str) -> None:
        self._on(path, lambda files: files.make_directory(path))

    def read(self, path: str, start: int = 0, count: int = -1) -> bytes:
        return self._on(path, lambda files: files.read(path, start, count))

    def read_if_present(self, path: str) -> bytes | None:
        try:
            return self.read(path)
        except FileNotFoundError:
            return None

    def open(self, path: str) -> BinaryIO:
        """Opens a file for reading. Use this for a file that may be too large to hold in memory."""
        return self._on(path, lambda files: files.open(path))

    def write(self, path: str, content: bytes, *, draft: str | None = None) -> None:
        """Replaces a file in one step, durably."""
        if paths.is_bucket(path):
            return self._on(path, lambda files: files.write(path, content))
        draft = draft or paths.draft_of(path)

        def replace(files: FileSystem) -> None:
            files.write(draft, content)
            files.sync(draft)
            files.move(draft, path)
            files.sync(os.path.dirname(path))

        self._on(path, replace)

    def append(self, path: str, content: bytes) -> int:
        """Appends to a file, and returns how many bytes were written. It never retries, which could add them twice."""
        return self.file_system_of(path).append(path, content)

    def sync(self, path: str) -> None:
        self._on(path, lambda files: files.sync(path))

    def move(self, source: str, target: str) -> None:
        """Renames a file. A bucket can only copy and then delete it, so a kill may leave it in both places."""
        if paths.is_bucket(source):
            self.copy(source, target)
            return self.remove(source)
        tries = 0

        def move(files: FileSystem) -> None:
            nonlocal tries
            tries += 1
            try:
                files.move(source, target)
            except FileNotFoundError:
                # An earlier try may have worked, and only its answer was lost.
                if tries == 1 or not files.exists(target):
                    raise

        self._on(source, move)

    def copy(self, source: str, target: str) -> None:
        """Copies a file and syncs the copy. Either path may be a URL."""
        if not (paths.is_local(source) or paths.is_local(target)):
            with self.local_copy(source) as local:
                return self.copy(local, target)
        self._on(target if paths.is_local(source) else source, lambda files: files.copy(source, target))
        self.sync(target)

    @contextlib.contextmanager
    def local_copy(self, path: str) -> Iterator[str]:
        """Yields the path of a local file with the same name and content, which is a temporary one for a URL."""
        if paths.is_local(path):
            yield path
            return
        with Scratch() as folder:
            local = os.path.join(folder, os.path.basename(path))
            self._on(path, lambda files: files.copy(path, local))
            yield local

    def link(self, source: str, target: str) -> None:
        """Makes `target` a hard link to `source`, replacing any file there, or raises `NoLinks`."""

        def link(files: FileSystem) -> None:
            with contextlib.suppress(FileNotFoundError):
                files.remove(target)
            files.link(source, target)

        self._on(source, link)

    def stamp(self, path: str) -> Hashable:
        return self._on(path, lambda files: files.stamp(path))

    def remove(self, path: str) -> None:
        """Removes a file, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            self._on(path, lambda files: files.remove(path))

    def remove_tree(self, path: str) -> None:
        """Removes a file or a whole directory, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            self._on(path, lambda files: files.remove_tree(path))


DEFAULT_STORAGE = Storage()
