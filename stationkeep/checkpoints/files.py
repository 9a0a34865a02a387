"""File operations on local paths and `tf.io.gfile` URLs alike. Local ones do not import TensorFlow."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

PathLike = str | os.PathLike[str]
# The subdirectory that holds this package's own state, beside the checkpoints.
PRIVATE = "_stationkeep"
LOCK, SHELF, STAGING = (os.path.join(PRIVATE, name) for name in ("lock", "shelf", "staging"))
SWEEP_FILE, SWEEP_FORMAT = "posthoc_sweep.json", 1


def is_local(path: str) -> bool:
    return "://" not in path


def normalize(path: PathLike) -> str:
    """Expands `~` and makes a local path absolute, so that a later `chdir` cannot move a run."""
    text = os.fspath(path).removeprefix("file://")
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text.rstrip("/")


@contextlib.contextmanager
def _gfile() -> Iterator[Any]:
    """Yields `tf.io.gfile`, and turns its errors into those of local files."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from error
    except tf.errors.OpError as error:
        raise OSError(error.message) from error


def exists(path: str) -> bool:
    if is_local(path):
        return os.path.exists(path)
    with _gfile() as gfile:
        return bool(gfile.exists(path))


def size(path: str) -> int:
    if is_local(path):
        return os.path.getsize(path)
    with _gfile() as gfile:
        return int(gfile.stat(path).length)


def names_in(directory: str) -> list[str]:
    """The sorted names in `directory`; none if it does not exist."""
    try:
        if is_local(directory):
            return sorted(os.listdir(directory))
        with _gfile() as gfile:
            return sorted({name.rstrip("/") for name in gfile.listdir(directory)})
    except FileNotFoundError:
        return []


def make_directory(path: str) -> None:
    if is_local(path):
        os.makedirs(path, exist_ok=True)
        return
    with _gfile() as gfile:
        gfile.makedirs(path)


def read(path: str) -> bytes:
    if is_local(path):
        with open(path, "rb") as file:
            return file.read()
    with _gfile() as gfile, gfile.GFile(path, "rb") as file:
        return bytes(file.read())


def write(path: str, content: bytes) -> None:
    """Replaces a file in one step, durably."""
    if is_local(path):
        with open(f"{path}.tmp", "wb") as file:
            file.write(content)
    else:
        remove(f"{path}.tmp")  # ram:// appends to a file that exists.
        with _gfile() as gfile, gfile.GFile(f"{path}.tmp", "wb") as file:
            file.write(content)
    sync(f"{path}.tmp")
    move(f"{path}.tmp", path)
    sync(os.path.dirname(path))


def sync(path: str) -> None:
    """Forces a local file, or a directory's list of names, onto the disk."""
    if is_local(path) and os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def move(source: str, target: str) -> None:
    if is_local(source):
        os.replace(source, target)
        return
    with _gfile() as gfile:
        gfile.rename(source, target, overwrite=True)


def remove(path: str) -> None:
    """Removes a file or a whole directory, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if is_local(path):
            (shutil.rmtree if os.path.isdir(path) else os.remove)(path)
            return
        with _gfile() as gfile:
            (gfile.rmtree if gfile.isdir(path) else gfile.remove)(path)
