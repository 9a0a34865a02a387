"""The writer's lock on a directory: `flock` where that keeps every other writer out, and a lease elsewhere."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator

from stationkeep.storage import mounts, paths
from stationkeep.storage.lease import DirectoryInUse, leases_on
from stationkeep.storage.storage import Storage

_NO_FLOCK = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP}


@contextlib.contextmanager
def locked(directory: str, storage: Storage, seconds: float) -> Iterator[Callable[[], None]]:
    """Holds the lock, after waiting up to `seconds` for it. Yields a function that raises if the lock is lost."""
    storage.make_directory(os.path.join(directory, paths.PRIVATE))
    leases = leases_on(directory, storage)
    with contextlib.ExitStack() as stack:
        may_flock = paths.is_local(directory) and not mounts.locks_only_this_machine(directory)
        if may_flock and storage.retrying(directory, lambda: _flock(directory, seconds, stack)):
            leases.revoke(leases.wait_until_free(seconds))  # Another machine may have no `flock` here.
            yield lambda: None
        else:
            stack.enter_context(leases.held(seconds))
            yield leases.check


def _flock(directory: str, seconds: float, stack: contextlib.ExitStack) -> bool:
    import filelock  # This import takes longer than all the others of `stationkeep inspect`.

    # The library's own fallback is a marker file, which a dead writer on another machine leaves for ever.
    lock = filelock.FileLock(os.path.join(directory, paths.LOCK), timeout=seconds, fallback_to_soft=False)
    try:
        stack.enter_context(lock)
    except filelock.Timeout:
        raise DirectoryInUse(directory) from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return False
    return True


def has_writer(directory: str, storage: Storage) -> bool | None:
    """Returns whether a run holds the lock, or None if that cannot be seen. It changes nothing."""
    if leases_on(directory, storage).is_held():
        return True
    if not paths.is_local(directory):
        return False
    if os.name != "posix":
        return None
    import fcntl

    # `filelock` would create the file. The lock is shared, so that readers do not mistake each other for writers.
    try:
        with open(os.path.join(directory, paths.LOCK), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        return False if error.errno in (errno.ENOENT, *_NO_FLOCK) else None
    return False
