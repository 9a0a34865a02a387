"""The local and the `tf.io.gfile` file systems. Each method tries once, and raises `OSError` if it fails."""

import contextlib
import errno
import io
import os
import shutil
import sys
from collections.abc import Hashable, Iterator
from typing import Any, BinaryIO, Protocol

from stationkeep.storage import buckets, errors, paths

# A file system that cannot sync says so in one of these ways. Windows refuses to open a directory.
_CANNOT_SYNC = {errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP}
_CANNOT_LINK = {*_CANNOT_SYNC, errno.EMLINK, errno.EPERM, errno.EXDEV}


class FileSystem(Protocol):
    def size(self, path: str) -> int:
        """Returns a file's size in bytes, or raises `FileNotFoundError`."""

    def exists(self, path: str) -> bool: ...
    def is_directory(self, path: str) -> bool:
        """Returns whether a path that exists is a directory."""

    def names_in(self, directory: str) -> list[str]: ...
    def make_directory(self, path: str) -> None: ...
    def read(self, path: str, start: int, count: int) -> bytes:
        """Returns `count` bytes from the offset `start`. A `count` of -1 reads to the end."""

    def open(self, path: str) -> BinaryIO:
        """Opens a file for reading."""

    def write(self, path: str, content: bytes) -> None: ...
    def append(self, path: str, content: bytes) -> int:
        """Appends to a file, and returns how many of the bytes were written."""

    def sync(self, path: str) -> None:
        """Forces a file, or a directory's list of names, onto the disk, as far as the file system can."""

    def move(self, source: str, target: str) -> None: ...
    def copy(self, source: str, target: str) -> None: ...
    def link(self, source: str, target: str) -> None:
        """Gives a file a second name, or raises `NoLinks`."""

    def stamp(self, path: str) -> Hashable:
        """Returns a value that is the same for all hard links to a file, and changes when the file is written."""

    def remove(self, path: str) -> None: ...
    def remove_tree(self, path: str) -> None:
        """Removes a file or a whole directory."""


def file_system_of(path: str) -> FileSystem:
    return buckets.bucket_of(path) if paths.is_bucket(path) else tensorflows_file_system_of(path)


def tensorflows_file_system_of(path: str) -> FileSystem:
    """Returns the file system through which TensorFlow's own ops read `path`."""
    return _Local() if paths.is_local(path) else _GFile()


class _Local:
    """The local file system, which is reached without importing TensorFlow."""

    def size(self, path: str) -> int:
        return os.stat(path).st_size

    def exists(self, path: str) -> bool:
        # `os.path.exists` would answer False for a mount that is down.
        try:
            os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def names_in(self, directory: str) -> list[str]:
        return os.listdir(directory)

    def make_directory(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def read(self, path: str, start: int, count: int) -> bytes:
        with self.open(path) as file:
            file.seek(start)
            return file.read(count)

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def write(self, path: str, content: bytes) -> None:
        with open(path, "wb") as file:
            file.write(content)

    def append(self, path: str, content: bytes) -> int:
        with io.FileIO(path, "a") as file:
            return file.write(content)

    def sync(self, path: str) -> None:
        try:
            # Windows flushes only a file that is open for writing.
            descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
            try:
                _flush(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise

    def move(self, source: str, target: str) -> None:
        os.replace(source, target)

    def copy(self, source: str, target: str) -> None:
        shutil.copyfile(source, target)

    def link(self, source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno in _CANNOT_LINK:
                raise errors.NoLinks(f"{target} cannot be a hard link") from error
            raise

    def stamp(self, path: str) -> Hashable:
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def remove(self, path: str) -> None:
        os.remove(path)

    def remove_tree(self, path: str) -> None:
        if os.path.isdir(path):
            shutil.rmtree(path)
        else:
            os.remove(path)


def _flush(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, `fsync` leaves the bytes in the drive's cache. Not every file system has the stronger call.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (*_CANNOT_SYNC, errno.ENOTTY):
                raise
    os.fsync(descriptor)


@contextlib.contextmanager
def _gfile() -> Iterator[Any]:
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.OpError as error:
        if errors.is_retried_out(error):
            raise errors.Unreachable(error.message) from error
        kind = ConnectionError if errors.is_transient(error) else OSError
        raise kind(error.message) from error


class _GFile:
    """The file system of any URL that `tf.io.gfile` accepts."""

    def size(self, path: str) -> int:
        with _gfile() as gfile:
            return int(gfile.stat(path).length)

    def exists(self, path: str) -> bool:
        with _gfile() as gfile:
            return bool(gfile.exists(path))

    def is_directory(self, path: str) -> bool:
        with _gfile() as gfile:
            return bool(gfile.isdir(path))

    def names_in(self, directory: str) -> list[str]:
        try:
            with _gfile() as gfile:
                return list({name.rstrip("/") for name in gfile.listdir(directory)})
        except FileNotFoundError as error:
            # TensorFlow says "not found" whenever its directory check fails. `stat` tells absence from failure.
            with _gfile() as gfile:
                is_directory = gfile.stat(directory).is_directory
            raise ConnectionError(f"{directory} could not be listed") if is_directory else error from None

    def make_directory(self, path: str) -> None:
        with _gfile() as gfile:
            gfile.makedirs(path)

    def read(self, path: str, start: int, count: int) -> bytes:
        with _gfile() as gfile, gfile.GFile(path, "rb") as file:
            if start:
                file.seek(start)
            return bytes(file.read(count))

    def open(self, path: str) -> BinaryIO:
        return io.BytesIO(self.read(path, 0, -1))

    def write(self, path: str, content: bytes) -> None:
        if path.startswith("ram://"):  # This file system would append to an existing file.
            with contextlib.suppress(FileNotFoundError):
                self.remove(path)
        with _gfile() as gfile, gfile.GFile(path, "wb") as file:
            file.write(content)

    def append(self, path: str, content: bytes) -> int:
        with _gfile() as gfile, gfile.GFile(path, "ab") as file:
            file.write(content)
        return len(content)

    def sync(self, path: str) -> None:
        """Does nothing, since closing a file has already stored it."""

    def move(self, source: str, target: str) -> None:
        with _gfile() as gfile:
            gfile.rename(source, target, overwrite=True)

    def copy(self, source: str, target: str) -> None:
        with _gfile() as gfile:
            gfile.copy(source, target, overwrite=True)

    def link(self, source: str, target: str) -> None:
        raise errors.NoLinks(f"{target} cannot be a hard link")

    def stamp(self, path: str) -> Hashable:
        with _gfile() as gfile:
            return path, gfile.stat(path).mtime_nsec

    def remove(self, path: str) -> None:
        with _gfile() as gfile:
            gfile.remove(path)

    def remove_tree(self, path: str) -> None:
        with _gfile() as gfile:
            if gfile.isdir(path):
                gfile.rmtree(path)
            else:
                gfile.remove(path)
