"""A log in a bucket, where nothing can be appended."""

import collections
from collections.abc import Callable
from typing import Generic, TypeVar

from stationkeep.storage.storage import Storage
from stationkeep.storage.uploads import Upload, uploads_around

T = TypeVar("T")
# A flush uploads no more than this again, however long the log is.
PART_BYTES = 256 << 10


class GrowingLog(Generic[T]):
    """Stores records in a row of objects. Only the last is written again, until it is full.

    Args:
        path: Where the log is, which decides the run whose queue it joins.
        begin_part: Returns the path and the first bytes of a new object, given its first record.
    """

    def __init__(
        self,
        path: str,
        storage: Storage,
        begin_part: Callable[[T], tuple[str, bytes]],
        encode: Callable[[T], bytes],
    ) -> None:
        self._path, self._storage, self._begin_part, self._encode = path, storage, begin_part, encode
        self._waiting: collections.deque[T] = collections.deque()
        self._part: str | None = None
        self._content = bytearray()
        self._is_stored = True
        self._uploads: list[Upload] = []

    def add(self, records: list[T]) -> None:
        """Stores the records: during a run in the background, and otherwise at once. It raises earlier failures."""
        self._waiting += records
        if not (uploads := uploads_around(self._path)):
            self._upload()
            return
        ended = [upload for upload in self._uploads if upload.has_ended]
        self._uploads = [upload for upload in self._uploads if upload not in ended]
        if self._waiting or not (self._is_stored or self._uploads):
            self._uploads = list({*self._uploads, uploads.submit(self._upload, key=self)})
        for upload in ended:
            if upload.error:
                raise upload.error

    def finish(self) -> None:
        """Waits until all records are stored, or raises."""
        if self._uploads and (uploads := uploads_around(self._path)) and (error := uploads.wait()):
            raise error
        for upload in self._uploads:
            if upload.error:
                raise upload.error

    def _upload(self) -> None:
        left = len(self._waiting)  # Records that come meanwhile must not keep a checkpoint waiting for ever.
        while left or not self._is_stored:
            if self._part is None or (self._is_stored and len(self._content) >= PART_BYTES):
                self._part, start = self._begin_part(self._waiting[0])
                self._content = bytearray(start)
            while left and (self._is_stored or len(self._content) < PART_BYTES):
                self._is_stored = False
                self._content += self._encode(self._waiting.popleft())
                left -= 1
            self._storage.write(self._part, bytes(self._content))
            self._is_stored = True
