"""Files that only their owner may read."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from stationkeep.storage import paths


@contextlib.contextmanager
def privately(folder: str) -> Iterator[None]:
    """Lets only their owner open the files that the block writes into `folder`, then or later. URLs are left alone."""
    if not paths.is_local(folder):
        yield
        return
    mode = stat.S_IMODE(os.stat(folder).st_mode)
    before = set(os.listdir(folder))
    _set_mode(folder, mode & ~(stat.S_IRWXG | stat.S_IRWXO))
    try:
        yield
    finally:
        for name in set(os.listdir(folder)) - before:
            _set_mode(os.path.join(folder, name), stat.S_IRUSR | stat.S_IWUSR)
        _set_mode(folder, mode)


def _set_mode(path: str, mode: int) -> None:
    try:
        os.chmod(path, mode)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):  # A mount that has no modes.
            raise
