"""Temporary folders for files on their way to or from a bucket."""

import contextlib
import glob
import os
import shutil
import tempfile
import weakref
from typing import Any

_PREFIX = "stationkeep-scratch-"


class Scratch:
    """A local folder that only its owner can open. It goes when it is closed or freed.

    A killed process leaves its folders behind, each as large as a checkpoint, so making one removes those.
    """

    def __init__(self) -> None:
        _remove_abandoned()
        home = tempfile.mkdtemp(prefix=_PREFIX)
        lock = _lock_in(home)
        lock.acquire()
        self.close = weakref.finalize(self, _remove, home, lock, os.getpid())
        self.path = os.path.join(home, "files")
        os.mkdir(self.path)

    def __enter__(self) -> str:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def _lock_in(home: str) -> Any:
    import filelock

    return filelock.FileLock(os.path.join(home, "lock"), timeout=0, thread_local=False)


def _remove(home: str, lock: Any, owner: int) -> None:
    # A forked child, such as a worker of the input, frees its copy of the object too.
    if os.getpid() == owner:
        lock.release()
        shutil.rmtree(home, ignore_errors=True)


def _remove_abandoned() -> None:
    # A folder has `files` only once its owner holds the lock.
    for files in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*", "files")):
        home = os.path.dirname(files)
        with contextlib.suppress(OSError):
            if os.lstat(home).st_uid == os.getuid():
                with _lock_in(home):
                    shutil.rmtree(home)
