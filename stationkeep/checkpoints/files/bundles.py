"""Reads and writes bundles, which are TensorFlow's checkpoint files: an index, and data with checksums."""

import hashlib
import math
import os
import re
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import HOST
from stationkeep.storage import errors, paths
from stationkeep.storage.scratch import Scratch
from stationkeep.storage.storage import DEFAULT_STORAGE, Storage

T = TypeVar("T")
# A tensor's key, or its key and slice specification where it is part of a sharded variable.
Key = str | tuple[str, str]
Tensors = dict[Key, tf.Tensor]
# The file names of each bundle in one folder, by the bundle's name.
Listing = dict[str, list[str]]
_BYTES_PER_READ = 32 << 20
_BYTES_WORTH_KEEPING = 8 << 20
_RESTORED_FROM = "_stationkeep_restored_from"
_FILE = re.compile(r"(?P<name>.+)\.(index|data-\d{5}-of-\d{5})")
_SIGNS_OF_DAMAGE = (
    tf.errors.DataLossError,
    tf.errors.InternalError,
    tf.errors.InvalidArgumentError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,
)


class Damaged(Exception):
    """A checkpoint's files are missing or do not hold what was written."""


def write(prefix: str, tensors: Mapping[Key, tf.Tensor]) -> None:
    if paths.is_bucket(prefix):
        with Scratch() as folder:
            write(local := os.path.join(folder, "bundle"), tensors)
            return copy(local, prefix, DEFAULT_STORAGE)
    names, slices = zip(*((key, "") if isinstance(key, str) else key for key in tensors), strict=True)
    with tf.device(HOST):
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=list(tensors.values())
        )


def write_verified(prefix: str, tensors: Tensors, storage: Storage) -> str:
    """Writes, syncs and verifies a bundle, and returns its fingerprint. It empties `tensors`."""

    def write_and_sync() -> None:
        write(prefix, tensors)
        # A sync that has failed may report success the next time, so it is repeated only with the write.
        for suffix in ("data-00000-of-00001", "index"):
            storage.without_retries().sync(f"{prefix}.{suffix}")

    storage.retrying(prefix, write_and_sync)
    tensors.clear()  # This frees memory for the verification, which reads the tensors again.
    bundle = Bundle(prefix, storage)
    bundle.verify()
    return bundle.fingerprint


def copy(source: str, target: str, storage: Storage) -> None:
    """Copies a bundle's files to another prefix, with the index last."""
    for suffix in _suffixes_of(source, storage):
        storage.copy(source + suffix, target + suffix)


def _suffixes_of(prefix: str, storage: Storage) -> list[str]:
    folder, name = os.path.split(prefix)
    return [file.removeprefix(name) for file in files_in(folder, storage).get(name, ())]


def merge(parts: list[str], prefix: str) -> None:
    """Merges several bundles into one. Their data files are renamed to become its shards."""
    with tf.device(HOST):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
        )


def files_in(directory: str, storage: Storage) -> Listing:
    """Returns the file names of each bundle in `directory`, by the bundle's name, with its index file last."""
    found: Listing = {}
    for file in storage.names_in(directory):
        if match := _FILE.fullmatch(file):
            found.setdefault(match["name"], []).append(file)
    return found


def is_finite(tensor: tf.Tensor) -> bool:
    if not tensor.dtype.is_floating:
        return True
    if tensor.dtype in (tf.float32, tf.float64):
        # A finite sum of squares settles it in one pass, with no copy. An infinite sum may be a mere overflow.
        view = np.asarray(tensor)
        if math.isfinite(np.vdot(view, view)):
            return True
    return bool(tf.reduce_all(tf.math.is_finite(tensor)))


def _parsed(index: bytes, prefix: str) -> tuple[dict[str, list[int]], dict[str, tf.DType]]:
    """Returns the shapes and the dtypes that an index lists.

    TensorFlow's reader reports an outage and damage alike, so it is given a copy of the index in memory.
    """
    copy = f"ram://stationkeep-index-{uuid.uuid4().hex}"
    with tf.io.gfile.GFile(f"{copy}.index", "wb") as file:
        file.write(index)
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(copy)
        return reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
        raise Damaged(
            f"its index file cannot be read ({errors.cause_of(error).replace(copy, prefix)})"
        ) from error
    finally:
        tf.io.gfile.remove(f"{copy}.index")


class _Download:
    """A local copy of a bundle in a bucket, for TensorFlow's ops to read."""

    # A resume opens its checkpoint more than once, so the last large copy is kept, with the stamps of its objects.
    _last: "tuple[Hashable, _Download] | None" = None

    def __init__(self) -> None:
        self._scratch = Scratch()
        self.prefix = os.path.join(self._scratch.path, "bundle")

    @classmethod
    def of(cls, prefix: str, index: bytes, storage: Storage) -> "_Download":
        suffixes = [suffix for suffix in _suffixes_of(prefix, storage) if suffix != ".index"]
        try:
            key = index, tuple(storage.stamp(prefix + suffix) for suffix in suffixes)
            if (last := cls._last) and last[0] == key:
                return last[1]
            download = cls()
            for suffix in suffixes:
                storage.copy(prefix + suffix, download.prefix + suffix)
        except FileNotFoundError as error:
            raise Damaged("its data file is missing") from error
        storage.write(f"{download.prefix}.index", index)
        if sum(storage.size(download.prefix + suffix) for suffix in suffixes) >= _BYTES_WORTH_KEEPING:
            cls._last = key, download
        return download


class Bundle:
    """Reads the checkpoint files at one prefix. Faulty files raise `Damaged`, and a failing storage never does.

    Attributes:
        fingerprint: Identifies the content, since the index holds each tensor's checksum.
    """

    def __init__(self, prefix: str, storage: Storage = DEFAULT_STORAGE) -> None:
        self.prefix = prefix
        self._storage = storage
        self._download: _Download | None = None
        self._index = index = self._read_index()
        self.fingerprint = hashlib.sha256(index).hexdigest()
        self.shapes, self.dtypes = storage.retrying(prefix, lambda: _parsed(index, prefix))

    def _read_index(self) -> bytes:
        index = self._storage.read_if_present(f"{self.prefix}.index")
        if index is None:
            raise Damaged("its index file is missing")
        return index

    def _reading(self, operation: Callable[[str], T]) -> T:
        """Runs one of TensorFlow's reads, with retries, on the prefix at which TensorFlow finds these files."""
        if paths.is_bucket(self.prefix):
            self._download = self._download or _Download.of(self.prefix, self._index, self._storage)
            return operation(self._download.prefix)

        def attempt() -> T:
            try:
                return operation(self.prefix)
            except _SIGNS_OF_DAMAGE as error:
                if errors.is_transient(error):
                    raise
            # TensorFlow mistakes a failed listing for a missing file, so check that the storage answers, and retry.
            self._read_index()
            return operation(self.prefix)

        return self._storage.retrying(self.prefix, attempt)

    def restore(self, checkpoint: tf.train.Checkpoint) -> None:
        """Restores whatever `checkpoint` has a match for."""
        self._reading(lambda prefix: checkpoint.read(prefix).expect_partial())
        # A variable that is built later reads its value then.
        vars(checkpoint)[_RESTORED_FROM] = self._download

    def read(self, keys: list[str]) -> list[tf.Tensor]:
        def restore(prefix: str) -> list[tf.Tensor]:
            with tf.device(HOST):
                return tf.raw_ops.RestoreV2(
                    prefix=prefix,
                    tensor_names=keys,
                    shape_and_slices=[""] * len(keys),
                    dtypes=[self.dtypes[key] for key in keys],
                )

        try:
            return self._reading(restore) if keys else []
        except _SIGNS_OF_DAMAGE as error:
            cause = errors.cause_of(error)
            if self._download:
                cause = cause.replace(self._download.prefix, self.prefix)
            raise Damaged(f"its data cannot be read ({cause})") from error

    def items(self) -> Iterator[tuple[str, tf.Tensor]]:
        """Yields every key and tensor. It reads a few tensors at a time, to need little memory."""
        batch, size = [], 0
        for key in sorted(self.shapes):
            batch.append(key)
            size += 4 * int(np.prod(self.shapes[key]))
            if size >= _BYTES_PER_READ:
                yield from zip(batch, self.read(batch), strict=True)
                batch, size = [], 0
        yield from zip(batch, self.read(batch), strict=True)

    def verify(self) -> None:
        """Reads every tensor, which checks its checksum."""
        for _ in self.items():
            pass
