"""Describes arrays by digests of their rows, from which no row can be recovered."""

import hashlib
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.variables import HOST
from stationkeep.checkpoints.description import Setting, Settings
from stationkeep.data.sources.array_source import InPlace
from stationkeep.session.experiment.digests import files
from stationkeep.session.experiment.digests.code import digest

# A piece of this size stays in the cache, and its memory is used again.
_BYTES_PER_READ = 1 << 20
_HASHES_PER_READ = _BYTES_PER_READ // 8
# Only this many bytes of a larger array on disk are read, in evenly spread rows.
_BYTES_FROM_DISK = 256 << 20
_ELEMENTS_SUMMARIZED, _LAST_BITS = 1 << 14, 8
_ODD = np.uint64(0x9E3779B97F4A7C15)


def is_array(value: Any) -> bool:
    """Returns whether `value` is a tensor with a value, or an array of NumPy or a similar library, such as h5py."""
    if tf.is_tensor(value):
        parts = tf.nest.flatten(value, expand_composites=True)
        return all(hasattr(part, "numpy") and part.dtype not in (tf.variant, tf.resource) for part in parts)
    return all(hasattr(type(value), name) for name in ("shape", "dtype", "__getitem__")) and bool(value.shape)


def digest_of(tensor: Any) -> str:
    """Returns a digest of a whole tensor or array in the host's memory."""
    with tf.device(HOST):
        flat = tf.reshape(tensor, [1, -1])
        content = tf.fingerprint(flat).numpy().tobytes() if flat.shape[1] else b""
    return digest(tuple(tensor.shape), content)


def of_columns(columns: Mapping[str, Any], *, any_order: bool, reads_files: bool | None = None) -> Settings:
    """Describes arrays whose rows belong together.

    Args:
        any_order: Whether the same rows in another order count as the same data.
        reads_files: None if strings are never paths, False if they may be local paths, True if also URLs.
    """
    described = {name: _of_column(column, reads_files) for name, column in columns.items()}
    hashes = [rows for _, rows in described.values()]
    if not any_order or any(rows is None for rows in hashes) or len({len(rows) for rows in hashes}) != 1:
        return {name: setting for name, (setting, _) in described.items()}
    sums = (
        _sum_of([rows[i : i + _HASHES_PER_READ] for rows in hashes])
        for i in range(0, len(hashes[0]), _HASHES_PER_READ)
    )
    unordered = digest(sum(sums) % 2**64, [setting.text for setting, _ in described.values()])
    return {
        name: Setting(each.text, (*each.digests, unordered), each.numbers, each.tolerance)
        for name, (each, _) in described.items()
    }


def _sum_of(hashes: list[np.ndarray]) -> int:
    """Combines the column hashes of each row, and returns their sum over the rows."""
    together = np.zeros_like(hashes[0])
    for rows in hashes:
        together ^= rows
        together *= _ODD
        together ^= together >> np.uint64(29)
    return int(together.sum())


def _of_column(column: Any, reads_files: bool | None) -> tuple[Setting, Any]:
    """Returns the column's setting and a hash of each row, or None for the hashes if it has no separate rows."""
    if hasattr(column, "tocoo"):  # A SciPy sparse matrix.
        entries = column.tocoo()
        parts = map(digest_of, (entries.row, entries.col, entries.data))
        return Setting(f"{column.dtype} {column.shape}", (digest(*parts),)), None
    if tf.is_tensor(column) and not isinstance(column, tf.Tensor):
        parts = map(digest_of, tf.nest.flatten(column, expand_composites=True))
        return Setting(f"{column.dtype.name} {column.shape}", (digest(*parts),)), None
    text = f"{column.dtype.name} {tuple(column.shape)}"
    if not (len(column.shape) and math.prod(column.shape)):
        return Setting(text, (digest_of(column),)), None
    salt = ""
    is_text = column.dtype == tf.string if isinstance(column.dtype, tf.DType) else column.dtype.kind in "OSU"
    if is_text:
        text, column, salt = _as_strings(column, reads_files)
    rows = _row_hashes(column)
    if salt:
        rows += np.uint64(int(salt, 16))
    pieces = (rows[i : i + _HASHES_PER_READ].view(np.int64) for i in range(0, len(rows), _HASHES_PER_READ))
    return Setting(text, (digest(text, *map(digest_of, pieces)),), *summary_of(column)), rows


def _as_strings(column: Any, reads_files: bool | None) -> tuple[str, tf.Tensor, str]:
    """Returns the text to show for a column, its strings, and a digest of the files that they name, if any."""
    shape = tuple(column.shape)
    if not tf.is_tensor(column):
        column = tf.reshape([_as_bytes(item) for item in np.ravel(column)], shape)
    flat = tf.reshape(column, [-1])
    if reads_files is None or not files.are_files([os.fsdecode(flat[0].numpy())], reads_urls=reads_files):
        return f"strings {shape}", column, ""
    names = [os.fsdecode(name) for name in flat.numpy()]
    relative = tf.reshape(list(map(os.fsencode, files.relative(names))), shape)
    noun = "files" if len(names) > 1 else "file"
    return f"{len(names)} {noun}", relative, files.content_of(names)


def _as_bytes(item: Any) -> bytes:
    if isinstance(item, str | bytes | os.PathLike):
        return os.fsencode(item)
    if isinstance(item, np.ndarray) and item.dtype.kind != "O":
        return hashlib.sha1(item.tobytes(), usedforsecurity=False).digest()
    if is_array(item):
        return _of_column(item, None)[0].digests[0].encode()
    if isinstance(item, list | tuple):
        return b",".join(map(_as_bytes, item))
    item = item.item() if isinstance(item, np.generic) else item
    return (repr(item) if isinstance(item, int | float) else type(item).__name__).encode()


def _row_hashes(column: Any) -> np.ndarray:
    count = column.shape[0]
    item_bytes = getattr(column.dtype, "itemsize", 8)
    row_bytes = max(1, math.prod(column.shape[1:]) * item_bytes)
    held = column.array if isinstance(column, InPlace) else column
    is_on_disk = isinstance(held, np.memmap) or not isinstance(held, np.ndarray | tf.Tensor)
    stride = -(-count * row_bytes // _BYTES_FROM_DISK) if is_on_disk else 1
    length = max(1, _BYTES_PER_READ // row_bytes) * stride
    hashes = np.empty(-(-count // stride), np.uint64)
    with tf.device(HOST):
        for start in range(0, count, length):
            own = np.asarray(tf.fingerprint(_as_tensor(column[start : start + length : stride])))
            hashes[start // stride :][: len(own)] = own.view(np.uint64)[:, 0]
    return hashes


def _as_tensor(piece: Any) -> tf.Tensor:
    if tf.is_tensor(piece):
        return piece
    array = np.ascontiguousarray(piece)
    return tf.constant(array.reshape(len(array), -1).view(np.uint8))


def summary_of(array: Any) -> tuple[tuple[float, ...], float]:
    """Returns a few weighted sums of a sample of floats, and how far they move if only the last bits differ.

    Another processor or library rounds differently when the script computes an array, such as in standardizing it.
    """
    if array.dtype.name not in ("float32", "float64") or not len(array.shape):
        return (), 0.0
    width = math.prod(array.shape[1:])
    rows = np.asarray(array[:: max(1, array.shape[0] * width // _ELEMENTS_SUMMARIZED)])
    sample = rows.reshape(len(rows), -1)[:, :: max(1, width // _ELEMENTS_SUMMARIZED)]
    sample = np.nan_to_num(sample.astype(np.float64), posinf=0, neginf=0)
    with np.errstate(all="ignore"):
        # Each feature counts alike, so that a large one cannot hide a change of a small one.
        norms = np.sqrt(np.sum(sample**2, axis=0)) + 1e-300
        terms = np.concatenate([(sample / norms).ravel(), np.log(norms)])
        sums = [float(terms @ np.sin(np.arange(1.0, terms.size + 1) ** 2 * rate)) for rate in (0.7, 1.3, 2.9)]
    tolerance = _LAST_BITS * float(np.finfo(array.dtype.name).eps) * math.sqrt(len(norms))
    return (tuple(sums), tolerance) if all(map(math.isfinite, sums)) else ((), 0.0)
