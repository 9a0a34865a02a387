"""Follows a directory that another job writes checkpoints to."""

import contextlib
import time
from collections.abc import Callable, Iterator

from stationkeep.checkpoints.files import bundles
from stationkeep.checkpoints.files.choosing import newest_first
from stationkeep.checkpoints.files.directory import CheckpointDirectory

_POLL_SECONDS = 1.0


def new_checkpoints(
    directory: CheckpointDirectory,
    restores: Callable[[str], bool],
    timeout: float | None,
    timeout_fn: Callable[[], bool] | None,
) -> Iterator[None]:
    """Restores each new checkpoint that appears in `directory`, and yields after each.

    It takes the newest checkpoint for which `restores(prefix)` returns True, unless that one was yielded before.

    `tf.train.checkpoints_iterator` goes by the name in the state file. So it finds nothing without that file, offers
    nothing in place of a damaged checkpoint, and misses a checkpoint that is written again after a rollback.
    """
    verdicts: dict[tuple[str, str], bool] = {}
    waiting_since = time.monotonic()
    while True:
        if _restore_newest(directory, restores, verdicts):
            yield
            waiting_since = time.monotonic()
            continue
        left = _POLL_SECONDS if timeout is None else waiting_since + timeout - time.monotonic()
        if left > 0:
            time.sleep(min(left, _POLL_SECONDS))
        elif timeout_fn is None or timeout_fn():
            return
        else:
            waiting_since = time.monotonic()


def _restore_newest(
    directory: CheckpointDirectory, restores: Callable[[str], bool], verdicts: dict[tuple[str, str], bool]
) -> bool:
    directory.refresh()
    for prefix in [directory.prefix(entry) for entry in newest_first(directory)]:
        key = prefix, "unreadable"
        with contextlib.suppress(bundles.Damaged):
            key = prefix, bundles.Bundle(prefix, directory.storage).fingerprint
        if verdicts.get(key):
            return False
        if key not in verdicts:
            verdicts[key] = restores(prefix)
            if verdicts[key]:
                return True
    return False
