"""S3 and Google Cloud Storage as a `FileSystem`, through obstore."""

import contextlib
import datetime
import errno
import functools
import io
import math
import os
import pathlib
import time
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO, TypeVar

from stationkeep.storage import bucket_errors, deadline, errors

T = TypeVar("T")
# An object's version, as a conditional write names it.
Version = dict[str, str]
# How long a request is tried again.
RETRY_SECONDS = 25.0
# A bucket that has answered nothing for this long is down.
SILENT_SECONDS = 3.0
# How long a small request, and a part of a transfer, may go without a byte of an answer.
REQUEST_SECONDS, TRANSFER_SECONDS = 10.0, 120.0
_SMALL_BYTES, _PART_BYTES = 1 << 20, 8 << 20
# S3 takes 10,000 parts at most.
_MOST_PARTS, _PARTS_AT_ONCE = 9000, 8


def bucket_of(path: str) -> "Bucket":
    # A user who corrects a key in a notebook gets a new client.
    settings = sorted(item for item in os.environ.copy().items() if item[0].startswith(("AWS_", "GOOGLE_")))
    return _opened("/".join(path.split("/")[:3]), hash(tuple(settings)))


@functools.lru_cache(maxsize=16)
def _opened(url: str, _settings: int) -> "Bucket":
    return Bucket(url)


class Bucket:
    """A bucket has no folders, no links, no rename and no append. An object appears whole, or not at all.

    Only one layer retries. A small request is tried once here, as on other file systems. A transfer has many parts,
    and obstore repeats the one that has failed, so a transfer that fails raises `Unreachable`.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._requests = _client(url, REQUEST_SECONDS, {"max_retries": 0})
        waits = {"max_backoff": datetime.timedelta(seconds=2)}
        retries = {"max_retries": 1000, "retry_timeout": datetime.timedelta(seconds=RETRY_SECONDS)}
        self._transfers = _client(url, TRANSFER_SECONDS, {**retries, "backoff": waits})
        # When the first small request was sent that came after the last answer.
        self._silent_since = math.inf

    @property
    def is_down(self) -> bool:
        """Returns whether requests are going unanswered. A writer's lease sends one every few seconds."""
        return time.monotonic() - self._silent_since >= SILENT_SECONDS

    def _ask(self, verb: str, path: str, request: Callable[[Any, str], T], *, is_transfer: bool = False) -> T:
        from obstore.exceptions import BaseError

        if deadline.has_passed() and self.is_down:
            raise errors.past_deadline(path)
        if not is_transfer:
            self._silent_since = min(self._silent_since, time.monotonic())
        try:
            result = request(self._transfers if is_transfer else self._requests, self._key(path))
        except (BaseError, OSError, ValueError) as error:
            if getattr(error, "errno", None):  # It comes from the local disk.
                raise
            failure = bucket_errors.translated(error, verb, path)
        else:
            self._silent_since = math.inf
            return result
        # These are raised outside the handler, so that no traceback leads to the library's message.
        if not errors.is_transient(failure):
            self._silent_since = math.inf
        elif is_transfer:
            raise errors.unreachable(path, f"in {RETRY_SECONDS:g} s", failure)
        raise failure

    def _key(self, path: str) -> str:
        return path.removeprefix(self._url).strip("/")

    def _head(self, path: str) -> Any:
        return self._ask("read", path, lambda store, key: store.head(key))

    def size(self, path: str) -> int:
        return int(self._head(path)["size"])

    def stamp(self, path: str) -> Hashable:
        found = self._head(path)
        return path, found["e_tag"], found["last_modified"]

    def exists(self, path: str) -> bool:
        if self._key(path):
            with contextlib.suppress(FileNotFoundError):
                return bool(self._head(path))
        return self.is_directory(path)

    def is_directory(self, path: str) -> bool:
        first = self._ask("list", path, lambda store, key: next(iter(store.list(key, chunk_size=1)), None))
        return bool(first) or not self._key(path)

    def names_in(self, directory: str) -> list[str]:
        found = self._ask("list", directory, lambda store, key: store.list_with_delimiter(key))
        keys = {*found["common_prefixes"], *(each["path"] for each in found["objects"])}
        # TensorFlow and the consoles mark a folder with an empty object of its name.
        return [key.rpartition("/")[2] for key in keys - {self._key(directory)}]

    def folders_in(self, directory: str) -> list[str]:
        found = self._ask("list", directory, lambda store, key: store.list_with_delimiter(key))
        return [key.rpartition("/")[2] for key in found["common_prefixes"]]

    def make_directory(self, path: str) -> None:
        """Does nothing, since a folder is only the start of its objects' names."""

    def read(self, path: str, start: int, count: int) -> bytes:
        if count == 0:
            return b""
        options = (
            {"range": (start, start + count)} if count > 0 else {"range": {"offset": start}} if start else {}
        )
        return bytes(self._ask("read", path, lambda store, key: store.get(key, options=options).bytes()))

    def read_with_version(self, path: str) -> tuple[bytes, Version]:
        def get(store: Any, key: str) -> tuple[bytes, Version]:
            found = store.get(key)
            version = {name: found.meta[name] for name in ("e_tag", "version") if found.meta[name]}
            return bytes(found.bytes()), version

        return self._ask("read", path, get)

    def open(self, path: str) -> BinaryIO:
        return io.BytesIO(self.read(path, 0, -1))

    def write(self, path: str, content: bytes) -> None:
        self._put(path, content, len(content))

    def write_if(self, path: str, content: bytes, version: Version | None) -> bool:
        """Writes an object if it still has that version, or with None if it is missing. Returns whether it did."""
        try:
            self._ask("write", path, lambda store, key: store.put(key, content, mode=version or "create"))
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def _put(self, path: str, content: bytes | pathlib.Path, size: int) -> None:
        parts = {"chunk_size": max(_PART_BYTES, size // _MOST_PARTS), "max_concurrency": _PARTS_AT_ONCE}
        self._ask(
            "write",
            path,
            lambda store, key: store.put(key, content, **parts),
            is_transfer=size > _SMALL_BYTES,
        )

    def copy(self, source: str, target: str) -> None:
        """Uploads a local file, or downloads an object to one."""
        if target.startswith(self._url):
            self._put(target, pathlib.Path(source), os.path.getsize(source))
            return

        def download(store: Any, key: str) -> None:
            parts = store.get(key).stream(min_chunk_size=_PART_BYTES)
            with open(target, "wb") as file:
                file.writelines(parts)

        self._ask("read", source, download, is_transfer=True)

    def sync(self, path: str) -> None:
        """Does nothing, since an object is durable once it has been written."""

    def append(self, path: str, content: bytes) -> int:
        raise OSError(errno.ENOTSUP, "An object cannot be appended to", path)

    def move(self, source: str, target: str) -> None:
        raise OSError(errno.ENOTSUP, "An object cannot be renamed", source)

    def link(self, source: str, target: str) -> None:
        raise errors.NoLinks(f"{target} cannot be a hard link")

    def remove(self, path: str) -> None:
        self._ask("delete", path, lambda store, key: store.delete(key))

    def remove_tree(self, path: str) -> None:
        found = self._ask("list", path, lambda store, key: store.list(key).collect())
        for key in filter(None, {self._key(path), *(each["path"] for each in found)}):
            with contextlib.suppress(FileNotFoundError):
                self.remove(f"{self._url}/{key}")


def _client(url: str, seconds: float, retries: Any) -> Any:
    """Returns a client, which finds its credentials and its endpoint by itself."""
    try:
        from obstore import exceptions, store
    except ModuleNotFoundError:
        raise errors.MissingExtra(
            f'{url} needs obstore. Install the extra: pip install "stationkeep[buckets]"'
        ) from None
    scheme, _, name = url.partition("://")
    # A whole request takes as long as its size asks. HTTP is used only with an endpoint that the user gives as such.
    options: Any = {
        "read_timeout": datetime.timedelta(seconds=seconds),
        "timeout": "1day",
        "allow_http": True,
    }
    kind = store.S3Store if scheme == "s3" else store.GCSStore
    with contextlib.suppress(exceptions.BaseError, OSError, ValueError):
        return kind(name, client_options=options, retry_config=retries)
    raise bucket_errors.unusable_settings(url)
