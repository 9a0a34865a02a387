"""Allows one writer at a time where there is no `flock`, through a lease file that expires unless it is renewed.

A lease is called `<generation>-<holder>`. A newcomer takes the next generation, so a holder that was only
asleep finds itself replaced before it publishes. That needs no atomic create, which object stores lack.
"""

import contextlib
import json
import os
import random
import re
import threading
import time
import uuid
from collections.abc import Iterator

from stationkeep.storage import paths
from stationkeep.storage.storage import Storage

RENEW_SECONDS, EXPIRE_SECONDS = 3.0, 30.0
_NAME = re.compile(r"\d+-[0-9a-f]{32}")


class DirectoryInUse(RuntimeError):
    def __init__(self, directory: str) -> None:
        super().__init__(
            f"Another run is writing to {directory} and holds its lock. Wait for it to end, or use another "
            "directory."
        )


class LeaseLost(RuntimeError):
    """Another writer has taken over. This is not an `OSError`, so that the run ends instead of trying again."""


class Leases:
    """The leases on one directory."""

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
        renewer = threading.Thread(target=self._renew, args=(done,), name="stationkeep-lease", daemon=True)
        try:
            self._acquire(seconds)
            renewer.start()
            yield
        finally:
            done.set()
            if renewer.is_alive():
                renewer.join()
            if self._own is not None:
                # A lease that cannot be removed expires by itself.
                with contextlib.suppress(OSError):
                    self.revoke([self._own])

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

    def _renew(self, done: threading.Event) -> None:
        storage = self._storage.without_retries()
        while not done.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):
                if not self._is_newest(storage.names_in(self._folder)):
                    return
                self._write(storage)

    def _is_newest(self, names: list[str]) -> bool:
        generations = map(_generation, filter(_NAME.fullmatch, names))
        return self._own in names and max(generations) == _generation(self._own)

    def check(self) -> None:
        """Raises if this writer's lease has been taken over."""
        if not self._is_newest(self._names()):
            raise LeaseLost(
                f"Another run has taken over {self._directory}, after this one had not renewed its lease on "
                f"that storage for {EXPIRE_SECONDS:g} s. This one publishes nothing more there."
            )


def _generation(name: str) -> int:
    return int(name.partition("-")[0])
