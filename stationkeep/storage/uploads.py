"""What a run has yet to write to its bucket: one queue, which a thread works off in order."""

import collections
import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from stationkeep.storage import buckets, deadline, errors

# How long a caller that cannot go on without the uploads waits for an outage to end.
PATIENCE_SECONDS = 300.0
_SECONDS_BETWEEN_TRIES, _SECONDS_BETWEEN_LOOKS = 1.0, 0.1
# The queue of each directory that this process holds the lock of, by the directory's path.
_OPEN: dict[str, "Uploads"] = {}


@dataclasses.dataclass(eq=False)
class Upload:
    """A piece of work that is safe to repeat.

    Attributes:
        work: It is None once the upload has ended, which frees what it holds.
        error: Why it has failed or was dropped.
        seconds: How long its last try took.
    """

    work: Callable[[], object] | None
    key: Hashable = None
    error: BaseException | None = None
    seconds: float = 0.0
    # What it ends with if its present try does not get through.
    _dropped_for: Exception | None = None

    @property
    def has_ended(self) -> bool:
        return self.work is None


class Uploads:
    """Tries each upload until the bucket takes or refuses it.

    The order means that a checkpoint is never published ahead of the exports and events that led up to it.

    Args:
        check: Raises if the directory's lock has been lost.

    Attributes:
        known: What each folder will hold once its uploads are done, so that training need not ask the bucket.
    """

    def __init__(self, directory: str, check: Callable[[], None]) -> None:
        self._directory, self._check = directory, check
        self.known: dict[str, Any] = {}
        self._changed = threading.Condition()
        self._queue: collections.deque[Upload] = collections.deque()
        self._running: Upload | None = None
        self._thread: threading.Thread | None = None
        # Since when tries have failed, and since when callers have waited for this outage to end.
        self._failing_since = self._waited_since = math.inf
        self._cause = "no answer came"

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Lets `uploads_around` find this queue during the block, and waits for the uploads at its end."""
        _OPEN[self._directory] = self
        try:
            yield
        finally:
            del _OPEN[self._directory]
            if reason := self.wait():
                self.give_up(list(self._queue), reason)

    @property
    def is_held_up(self) -> bool:
        is_failing = time.monotonic() - self._failing_since >= buckets.SILENT_SECONDS
        return is_failing or buckets.bucket_of(self._directory).is_down

    def submit(self, work: Callable[[], object], key: Hashable = None) -> Upload:
        """Queues `work`, unless an upload with the same `key` is still waiting for its turn."""
        with self._changed:
            for upload in self._queue if key is not None else ():
                if upload.key == key and upload is not self._running:
                    return upload
            self._queue.append(upload := Upload(work, key))
            if self._thread is None:
                # A request that hangs must not keep the process from ending. Whoever needs an upload waits for it.
                self._thread = threading.Thread(
                    target=self._work_off, name="stationkeep-uploads", daemon=True
                )
                self._thread.start()
            return upload

    def drop(self, upload: Upload, reason: Exception) -> None:
        """Ends an upload with `reason`. A try that is under way may still succeed."""
        with self._changed:
            if upload is self._running:
                upload._dropped_for = reason
            else:
                self._end(upload, reason)

    def wait_unless_held_up(self, upload: Upload) -> None:
        with self._changed:
            while not (upload.has_ended or self.is_held_up):
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)

    def wait(self) -> errors.Unreachable | None:
        """Waits for the uploads so far. Returns an error if an outage outlasts the patience, or a signal's deadline."""
        with self._changed:
            awaited = list(self._queue)
            while awaited := [upload for upload in awaited if not upload.has_ended]:
                now = time.monotonic()
                self._waited_since = min(self._waited_since, now) if self.is_held_up else math.inf
                # A try that follows failed ones may be getting through, and only a silent bucket shows that it is not.
                is_hopeless = self._running is None or buckets.bucket_of(self._directory).is_down
                if self._waited_since <= now and is_hopeless and deadline.has_passed():
                    return errors.past_deadline(self._directory)
                if now - self._waited_since >= PATIENCE_SECONDS:
                    return errors.unreachable(
                        self._directory, f"in {PATIENCE_SECONDS:g} s", OSError(self._cause)
                    )
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
        return None

    def give_up(self, uploads: list[Upload], reason: Exception) -> None:
        """Drops the uploads, and waits for the end of a try that is under way, unless a signal's deadline passes."""
        with self._changed:
            for upload in uploads:
                self.drop(upload, reason)
            for upload in uploads:
                while not (upload.has_ended or deadline.has_passed()):
                    self._changed.wait(_SECONDS_BETWEEN_LOOKS)
                self._end(upload, reason)

    def join(self) -> None:
        """Waits for a try that a signal's deadline has left running."""
        if thread := self._thread:
            thread.join()

    def _end(self, upload: Upload, error: BaseException | None) -> None:
        if not upload.has_ended:
            upload.error, upload.work = error, None
            self._queue.remove(upload)
            self._changed.notify_all()

    def _work_off(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._thread = None
                    return
                upload = self._running = self._queue[0]
            error = self._try(upload)
            with self._changed:
                self._running = None
                if error is None or not (isinstance(error, errors.Unreachable) or errors.is_transient(error)):
                    self._failing_since = self._waited_since = math.inf
                    self._end(upload, error)
                    continue
                self._failing_since = min(self._failing_since, time.monotonic())
                self._cause = errors.cause_of(error.__cause__ or error)
                if upload._dropped_for:
                    self._end(upload, upload._dropped_for)
                self._changed.wait(_SECONDS_BETWEEN_TRIES)

    def _try(self, upload: Upload) -> BaseException | None:
        began, work = time.perf_counter(), upload.work
        try:
            self._check()
            if work:
                work()
        except BaseException as error:
            return error.with_traceback(None)  # Its frames would hold on to a snapshot.
        finally:
            upload.seconds = time.perf_counter() - began
        return None


def uploads_around(path: str) -> Uploads | None:
    """Returns the queue of the run that this process is training in a bucket, if `path` is inside its directory."""
    around = [
        (directory, found) for directory, found in list(_OPEN.items()) if path.startswith(f"{directory}/")
    ]
    return max(around, key=lambda each: len(each[0]))[1] if around else None
