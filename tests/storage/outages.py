"""Makes file operations fail: those of the package's file systems, and TensorFlow's reads and writes."""

import contextlib
import errno
import math
import threading

import pytest
import tensorflow as tf

from stationkeep.storage import file_systems, storage

METHODS = [name for name in vars(file_systems.FileSystem) if not name.startswith("_")]


class Outage:
    """Operations under `root` fail from number `first` on, `length` of them.

    Args:
        takes_effect: They are carried out, and only the answer is lost.
    """

    def __init__(self, root, first=math.inf, length=1, *, takes_effect=False):
        self.root, self.first, self.length, self.takes_effect = str(root), first, length, takes_effect
        self.count, self.failed = 0, []
        self._inside = threading.local()

    def _failing(self, function, path_in, error):
        def call(*args, **kwargs):
            if getattr(self._inside, "flag", False) or not str(path_in(*args, **kwargs)).startswith(
                self.root
            ):
                return function(*args, **kwargs)
            self._inside.flag, number, self.count = True, self.count, self.count + 1
            try:
                if not self.first <= number < self.first + self.length:
                    return function(*args, **kwargs)
                self.failed.append(function.__name__)
                if self.takes_effect:
                    with contextlib.suppress(OSError):
                        function(*args, **kwargs)
                raise error()
            finally:
                self._inside.flag = False

        return call

    @contextlib.contextmanager
    def injected(self):
        unavailable = lambda: tf.errors.UnavailableError(None, None, "the server is away")  # noqa: E731
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "FIRST_WAIT_SECONDS", 0)
            kind = type(file_systems.file_system_of(self.root))
            for name in METHODS:
                failing = self._failing(
                    getattr(kind, name), lambda _, path, *a: path, lambda: OSError(errno.EIO, "I/O error")
                )
                patch.setattr(kind, name, failing)
            for name in ("SaveV2", "RestoreV2"):
                patch.setattr(
                    tf.raw_ops,
                    name,
                    self._failing(getattr(tf.raw_ops, name), lambda prefix, **k: prefix, unavailable),
                )
            patch.setattr(
                tf.train.Checkpoint,
                "read",
                self._failing(tf.train.Checkpoint.read, lambda _, path: path, unavailable),
            )
            yield self
