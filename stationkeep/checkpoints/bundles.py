"""TensorFlow's checkpoint files: named tensors in an index and a data file, each with a checksum."""

import hashlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import HOST
from stationkeep.checkpoints import files

# A tensor's key, or its key and slice specification where it is part of a sharded variable.
Key = str | tuple[str, str]
_BYTES_PER_READ = 32 << 20


class Damaged(Exception):
    """A checkpoint's files are missing or do not hold what was written."""


def write(prefix: str, tensors: Mapping[Key, tf.Tensor]) -> None:
    names, slices = zip(*((key, "") if isinstance(key, str) else key for key in tensors), strict=True)
    with tf.device(HOST):
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=list(tensors.values())
        )


def is_finite(tensor: tf.Tensor) -> bool:
    if not tensor.dtype.is_floating:
        return True
    if tensor.dtype in (tf.float32, tf.float64):
        # A finite sum of squares proves it in one pass, with no copy. The sum may overflow by itself, though.
        view = np.asarray(tensor)
        if math.isfinite(np.vdot(view, view)):
            return True
    return bool(tf.reduce_all(tf.math.is_finite(tensor)))


class Bundle:
    """Reads the files at one prefix. Whatever is wrong with them is raised as `Damaged`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        if not files.exists(f"{prefix}.index"):
            raise Damaged("its index file is missing")
        try:
            # Not `tf.train.load_checkpoint`, which takes a prefix on ram:// for a directory.
            reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            self.shapes: dict[str, list[int]] = reader.get_variable_to_shape_map()
            self.dtypes: dict[str, tf.DType] = reader.get_variable_to_dtype_map()
        except tf.errors.PermissionDeniedError:
            raise
        except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
            raise Damaged(f"its index file cannot be read ({_first_line(error)})") from error

    def read(self, keys: list[str]) -> list[tf.Tensor]:
        if not keys:
            return []
        try:
            with tf.device(HOST):
                return tf.raw_ops.RestoreV2(
                    prefix=self.prefix,
                    tensor_names=keys,
                    shape_and_slices=[""] * len(keys),
                    dtypes=[self.dtypes[key] for key in keys],
                )
        except (tf.errors.PermissionDeniedError, tf.errors.ResourceExhaustedError):
            raise  # These say nothing about the files.
        except tf.errors.OpError as error:
            raise Damaged(f"its data cannot be read ({_first_line(error)})") from error

    def items(self) -> Iterator[tuple[str, tf.Tensor]]:
        """Every tensor, a few at a time, so that reading needs little memory."""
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

    def fingerprint(self) -> str:
        """Identifies the content, since the index holds each tensor's checksum."""
        return hashlib.sha256(files.read(f"{self.prefix}.index")).hexdigest()


def _first_line(error: Exception) -> str:
    text = str(getattr(error, "message", error)).rpartition("}} ")[2]
    return text.partition("\n")[0].partition(" [Op:")[0]
