"""Allows one writer at a time where there is no `flock`, through a lease that expires unless it is renewed."""

import contextlib
import json
import os
import random
import re
import threading
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from stationkeep.storage import buckets, paths
from stationkeep.storage.storage import Storage

RENEW_SECONDS, EXPIRE_SECONDS = 3.0, 30.0
_NAME = re.compile(r"\d+-[0-9a-f]{32}")
# What the lease of a bucket is called among the lease files. No file has this name.
_IN_BUCKET = "bucket"


class DirectoryInUse(RuntimeError):
    def __init__(self, directory: str) -> None:
        super().__init__(
            f"Another run is writing to {directory} and holds its lock. Wait for it to end, or use another "
            "directory."
        )


class LeaseLost(RuntimeError):
    """Another writer has taken over. This is not an `OSError`, so that the run ends instead of trying again."""


class Leases:
    """The leases on one directory, each a file called `<generation>-<holder>`.

    A newcomer takes the next generation, so a holder that was only asleep finds itself replaced before it publishes.
    That needs no atomic create.
    """

    def __init__(self, directory: str, storage: Storage) -> None:
        self._directory = directory
        self._storage = storage
        self._folder = os.path.join(directory, paths.LEASES)
        self._own: str | None = None

    def _names(self) -> list[str]:
        return list(filter(_NAME.fullmatch, self._storage.names_in(self._folder)))

    def _renewals(self) -> dict[str, float]:
        """Returns when each lease was last renewed, by its holder's clock."""
        found = {}
        for name in self._names():
            with contextlib.suppress(FileNotFoundError):
                try:
                    found[name] = float(json.loads(self._storage.read(os.path.join(self._folder, name))))
                except (ValueError, TypeError, RecursionError):
                    found[name] = 0.0
        return found

    def is_held(self) -> bool:
        """Returns whether any lease is unexpired. It trusts the machines' clocks, which is enough for a reader."""
        return any(time.time() - renewed < EXPIRE_SECONDS for renewed in self._renewals().values())

    def wait_until_free(self, seconds: float) -> list[str]:
        """Returns the leases that have expired. Raises if one is still being renewed after `seconds`."""
        began = time.monotonic()
        while seen := self._renewals():
            # Clocks differ between machines, so even a lease that looks old is watched for a while.
            left = EXPIRE_SECONDS - max(0.0, time.time() - max(seen.values()))
            expires = time.monotonic() + max(left, 2 * RENEW_SECONDS)
            while (now := self._renewals()) == seen:
                if time.monotonic() >= expires:
                    return list(seen)
                time.sleep(RENEW_SECONDS / 4)
            if now and time.monotonic() - began >= seconds:
                raise DirectoryInUse(self._directory)
        return []

    def revoke(self, names: list[str]) -> None:
        for name in names:
            self._storage.remove(os.path.join(self._folder, name))

    @contextlib.contextmanager
    def held(self, seconds: float) -> Iterator[None]:
        done = threading.Event()
        renewer = threading.Thread(target=self._keep, args=(done,), name="stationkeep-lease", daemon=True)
        try:
            self._acquire(seconds)
            renewer.start()
            yield
        finally:
            done.set()
            if self._own is not None:
                with contextlib.suppress(OSError):  # A lease that cannot be given up expires by itself.
                    self._release(renewer)

    def _release(self, renewer: threading.Thread) -> None:
        if renewer.is_alive():
            renewer.join()
        self.revoke([str(self._own)])

    def _acquire(self, seconds: float) -> None:
        while True:
            expired = self.wait_until_free(seconds)
            self._own = f"{max(map(_generation, expired), default=0) + 1}-{uuid.uuid4().hex}"
            self._storage.make_directory(self._folder)
            self._write(self._storage)
            if set(self._names()) <= {*expired, self._own}:
                self.revoke(expired)
                return
            self.revoke([self._own])  # Another writer came at the same moment.
            time.sleep(random.SystemRandom().uniform(0, RENEW_SECONDS))

    def _write(self, storage: Storage) -> None:
        storage.write(os.path.join(self._folder, str(self._own)), json.dumps(time.time()).encode())

    def _keep(self, done: threading.Event) -> None:
        storage = self._storage.without_retries()
        while not done.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):
                if not self._renew(storage):
                    return

    def _renew(self, storage: Storage) -> bool:
        """Renews the lease, and returns whether it is still this writer's."""
        if is_own := self._is_own(storage):
            self._write(storage)
        return is_own

    def _is_own(self, storage: Storage) -> bool:
        names = storage.names_in(self._folder)
        generations = map(_generation, filter(_NAME.fullmatch, names))
        return self._own in names and max(generations) == _generation(self._own)

    def check(self) -> None:
        """Raises if this writer's lease has been taken over."""
        if not self._is_own(self._storage):
            raise LeaseLost(
                f"Another run has taken over {self._directory}, after this one had not renewed its lease on "
                f"that storage for {EXPIRE_SECONDS:g} s. This one publishes nothing more there."
            )


class _Record(NamedTuple):
    holder: str | None = None
    renewed: float = 0.0
    version: buckets.Version | None = None


class BucketLease(Leases):
    """The lease on a directory in a bucket: one object, which only a write on condition of its version replaces."""

    def __init__(self, directory: str, storage: Storage) -> None:
        super().__init__(directory, storage)
        self._path = os.path.join(self._folder, "current")
        # What the last look found, which is the only version that a newcomer may replace.
        self._watched = _Record()

    @property
    def _bucket(self) -> buckets.Bucket:
        return buckets.bucket_of(self._directory)

    def _read(self, storage: Storage) -> _Record:
        try:
            content, version = storage.retrying(
                self._path, lambda: self._bucket.read_with_version(self._path)
            )
        except FileNotFoundError:
            return _Record()
        try:
            fields = json.loads(content)
            return _Record(fields["holder"] and str(fields["holder"]), float(fields["renewed"]), version)
        except (ValueError, TypeError, KeyError, RecursionError):
            return _Record(version=version)

    def _replace(self, found: _Record, holder: str | None, storage: Storage) -> bool:
        content = json.dumps({"holder": holder, "renewed": time.time()}).encode()
        return storage.retrying(self._path, lambda: self._bucket.write_if(self._path, content, found.version))

    def _renewals(self) -> dict[str, float]:
        self._watched = found = self._read(self._storage)
        # A writer that reaches this bucket through a mount has a lease file.
        return super()._renewals() | ({_IN_BUCKET: found.renewed} if found.holder else {})

    def _acquire(self, seconds: float) -> None:
        self._own = uuid.uuid4().hex
        while True:
            expired = self.wait_until_free(seconds)
            # A write that is refused may be the repeat of one whose answer was lost.
            if self._replace(self._watched, self._own, self._storage) or self._is_own(self._storage):
                break
        # Deleting a name that is not there shows a missing permission now, and not when a checkpoint expires.
        self.revoke([*expired, self._own])

    def _renew(self, storage: Storage) -> bool:
        found = self._read(storage)
        if found.holder == self._own:
            self._replace(found, self._own, storage)
        return found.holder == self._own

    def _is_own(self, storage: Storage) -> bool:
        return self._read(storage).holder == self._own

    def _release(self, renewer: threading.Thread) -> None:
        # A renewal that is under way needs no waiting for, since only one write can replace a version.
        while not self._bucket.is_down and (found := self._read(self._storage)).holder == self._own:
            if self._replace(found, None, self._storage):
                return


def leases_on(directory: str, storage: Storage) -> Leases:
    return (BucketLease if paths.is_bucket(directory) else Leases)(directory, storage)


def _generation(name: str) -> int:
    return int(name.partition("-")[0])
