"""One step's data, with a name for each part and a position for each row."""

import collections
import copy
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep.data.stream import Stream, paths_in
from stationkeep.distribute.replicas import Shards
from stationkeep.distribute.team import Team

_LABEL_KEY = re.compile("label|target")


@dataclasses.dataclass(frozen=True)
class Part:
    # "input" or "label".
    kind: str
    # The part's key or index in the batch.
    where: str
    positions: np.ndarray


def values_in(tensor: Any) -> Any:
    """Returns the values of a dense, ragged or sparse tensor as an array, or None unless they are floats."""
    if not (tf.is_tensor(tensor) and getattr(tensor, "dtype", tf.int32).is_floating):
        return None
    values = getattr(tensor, "flat_values", tensor.values if isinstance(tensor, tf.SparseTensor) else tensor)
    return np.asarray(tf.cast(values, tf.float32) if values.dtype.size < 4 else values)


def non_finite_rows(tensor: Any) -> np.ndarray:
    """Returns whether each row has a non-finite value. A scalar counts as one row."""
    if isinstance(tensor, tf.SparseTensor):
        bad = tensor.indices.numpy()[~np.isfinite(values_in(tensor)), 0]
        return np.isin(np.arange(int(tensor.dense_shape[0])), bad)
    values = np.atleast_1d(values_in(tensor.to_tensor() if isinstance(tensor, tf.RaggedTensor) else tensor))
    return ~np.isfinite(values).all(axis=tuple(range(1, values.ndim)))


class Batch:
    """This worker's share of one step's data. Every worker has to call the same methods in the same order.

    Attributes:
        positions: For each of `shards`, the positions of each replica's rows in the whole batch, by replica id.
    """

    def __init__(self, shards: list[Shards], stream: Stream, team: Team) -> None:
        self.shards, self._team = shards, team
        pieces = [(index, *piece) for index, each in enumerate(shards) for piece in stream.pieces(each)]
        own: list[Any] = [
            [source, index, draw, replica, rows] for index, source, draw, replica, rows, _ in pieces
        ]
        starts: dict[Any, int] = {}
        sizes: collections.Counter[str] = collections.Counter()
        for source, *place, rows in sorted(piece for listed in team.share(own) for piece in listed):
            starts[source, *place] = sizes[source]
            sizes[source] += rows
        self.positions: list[dict[int, np.ndarray]] = [{} for _ in shards]
        first_source = pieces[0][1]
        self.size = sizes[first_source]
        self._parts: list[Part] = []
        for index, source, draw, replica, rows, batch in pieces:
            positions = starts[source, index, draw, replica] + np.arange(rows)
            self._parts += [Part(kind, f"{source}{where}", positions) for kind, where in _names(batch)]
            if source == first_source:
                earlier = self.positions[index].get(replica, positions[:0])
                self.positions[index][replica] = np.r_[earlier, positions]

    def _leaves(self) -> Iterator[tuple[Part, Any]]:
        leaves = tf.nest.flatten([each.batches for each in self.shards])
        return zip(self._parts, leaves, strict=True)

    def non_finite(self) -> dict[tuple[str, str], tuple[list[int], bool]]:
        """Returns the rows with non-finite values and whether any is NaN, by the kind and name of their part."""
        own: list[Any] = []
        for part, leaf in self._leaves():
            values = values_in(leaf) if len(part.positions) else None
            if values is not None and not np.isfinite(values).all():
                flags = non_finite_rows(leaf)
                rows = part.positions[flags].tolist() if len(flags) == len(part.positions) else []
                own.append([part.kind, part.where, rows, bool(np.isnan(values).any())])
        found: dict[tuple[str, str], tuple[list[int], bool]] = {}
        for kind, where, rows, has_nan in (entry for listed in self._team.share(own) for entry in listed):
            known, had_nan = found.get((kind, where), ([], False))
            found[kind, where] = sorted({*known, *rows}), had_nan or has_nan
        return dict(sorted(found.items()))

    def cleaned(self, keeping: tuple[str, str] | None = None, row: int | None = None) -> "Batch":
        """Returns a copy with non-finite values replaced, except in the part `keeping`, or in its one `row`."""

        def clean(part: Part, leaf: Any) -> Any:
            values = values_in(leaf)
            is_kept = (part.kind, part.where) == keeping
            if values is None or (finite := np.isfinite(values)).all():
                return leaf
            if is_kept and (
                row is None or not isinstance(leaf, tf.Tensor) or len(values) != len(part.positions)
            ):
                return leaf
            ordinary = np.where(finite, values, np.median(values[finite]) if finite.any() else 1)
            if is_kept:
                ordinary[part.positions == row] = values[part.positions == row]
            new = tf.cast(ordinary, leaf.dtype)
            if hasattr(leaf, "with_flat_values"):
                return leaf.with_flat_values(new)
            return leaf.with_values(new) if hasattr(leaf, "with_values") else new

        return self._mapped(clean)

    def _mapped(self, function: Callable[[Part, Any], Any]) -> "Batch":
        outline = [each.batches for each in self.shards]
        other = copy.copy(self)
        batches = tf.nest.pack_sequence_as(outline, [function(part, leaf) for part, leaf in self._leaves()])
        other.shards = [
            dataclasses.replace(each, batches=own) for each, own in zip(self.shards, batches, strict=True)
        ]
        return other

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns, on the chief, every worker's rows in order. Strings become bytes, which need no pickle."""
        own = {
            f"{part.kind}_{part.where}\0{part.positions[0]:012d}": _dense(leaf)
            for part, leaf in self._leaves()
            if leaf is not None and len(part.positions)
        }
        pieces: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        for key, tensor in sorted(self._team.share_tensors(own).items()):
            array = np.asarray(tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor)
            pieces[key.partition("\0")[0]].append(array.astype(bytes) if tensor.dtype == tf.string else array)
        return {name: _joined(arrays) for name, arrays in pieces.items()}


def _dense(leaf: Any) -> tf.Tensor:
    if isinstance(leaf, tf.SparseTensor):
        # A dense copy may be far too large, so each row of the result holds an index and its value.
        return tf.concat([tf.cast(part, tf.float64) for part in (leaf.indices, leaf.values[:, None])], 1)
    return leaf.to_tensor() if isinstance(leaf, tf.RaggedTensor) else leaf


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Concatenates arrays, padding them with zeros since batches may have different lengths."""
    arrays = [np.atleast_1d(array) for array in arrays]
    shape = np.max([array.shape for array in arrays], axis=0)
    padded = [np.zeros((len(array), *shape[1:]), array.dtype) for array in arrays]
    for target, array in zip(padded, arrays, strict=True):
        target[tuple(map(slice, array.shape))] = array
    return np.concatenate(padded)


def _names(batch: Any) -> Iterator[tuple[str, str]]:
    for path in paths_in(batch):
        is_tuple = isinstance(batch, tuple | list)
        is_label = path[0] > 0 if is_tuple else bool(path and _LABEL_KEY.search(str(path[0])))
        named = path[1:] if is_tuple and len(path) > 1 and isinstance(path[1], str) and path[0] < 2 else path
        yield "label" if is_label else "input", "/".join(map(str, named or (0,)))
