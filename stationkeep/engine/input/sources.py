"""Data that is read in passes. Where a source can seek, its position is the pass and the batch."""

import collections
import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat.layers import keras_of
from stationkeep.engine.input.workers import Workers

_HOOKS_CALLED = "_stationkeep_hooks_called"


class Source:
    """A `tf.data.Dataset`, or a function that makes one. Its position is the state of its iterator.

    Attributes:
        shuffle: As in `model.fit`.
        seed: With the number of a pass, it decides the order.
    """

    can_seek = False
    # Why a resume cannot be exact, where that is known beforehand.
    obstacle: str | None = None
    shuffle: bool | str = False
    seed = 0

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.first_batch: Any = None

    def length(self) -> int | None:
        """The batches in the present pass, if that is known."""
        return compat.length(self.dataset)

    def open(self, number: int, start: int) -> tf.data.Dataset:
        """The pass of that number, from the batch `start` on."""
        return self.dataset

    def call_hooks(self, count: int, *, is_restore: bool = False) -> None:
        """Calls `on_epoch_begin` and `on_epoch_end` in turn, until there have been `count` calls."""

    def close(self) -> None:
        """Ends the workers of the present pass."""

    def _order(self, number: int, size: int) -> np.ndarray:
        return (
            np.random.default_rng([self.seed, number]).permutation(size) if self.shuffle else np.arange(size)
        )


class ArraySource(Source):
    """`arrays` is a nest of tensors with the same number of `rows`."""

    can_seek = True

    def __init__(self, arrays: Any, rows: int, batch_size: int) -> None:
        self.arrays, self.rows, self.batch_size = arrays, rows, batch_size

        def batches(order: tf.Tensor) -> tf.data.Dataset:
            # A stateful RNN needs to know the size of its batches.
            indices = tf.data.Dataset.from_tensor_slices(order).batch(batch_size, rows % batch_size == 0)
            return _prefetched(indices.map(lambda i: tf.nest.map_structure(lambda a: _gather(a, i), arrays)))

        self._batches = tf.function(batches, autograph=False).get_concrete_function(
            tf.TensorSpec([None], tf.int64)
        )
        super().__init__(self.open(0, 0))

    def length(self) -> int:
        return -(-self.rows // self.batch_size)

    def open(self, number: int, start: int) -> tf.data.Dataset:
        return self._batches(tf.constant(self.rows_from(number, start), tf.int64))

    def rows_from(self, number: int, start: int) -> np.ndarray:
        """Returns the indices of the rows that a pass reads, from its batch `start` on."""
        order = self._order(number, self.rows)
        if self.shuffle == "batch":  # Each row stays in its batch.
            order = order[np.argsort(order // self.batch_size, kind="stable")]
        return order[start * self.batch_size :]


class _PythonSource(Source):
    """Batches that Python code makes.

    Args:
        first: One or two batches, which tell the shapes. Sizes that they share are taken to be fixed.
        any_shape: No size is taken to be fixed.
        prepare: Is given each batch, once that is made of tensors.
    """

    def __init__(self, first: list[Any], prepare: Callable[[Any], Any], *, any_shape: bool) -> None:
        if not first:
            raise ValueError("The data is empty: it gave no batch.")
        self._prepare = prepare
        first = [prepare(_as_tensors(batch)) for batch in first]
        spec = compat.batch_spec(first, any_shape=any_shape)
        super().__init__(tf.data.Dataset.from_generator(self._prepared, output_signature=spec))
        self.first_batch = first[0]

    def _prepared(self) -> Iterator[Any]:
        return (self._prepare(_as_tensors(batch)) for batch in self._batches())

    def _batches(self) -> Iterable[Any]:
        raise NotImplementedError


class GeneratorSource(_PythonSource):
    obstacle = (
        "is a generator, which cannot seek: a resumed run reads it from its first batch. For an exact resume, use "
        "arrays, a `PyDataset` or `Sequence`, or a `tf.data.Dataset`."
    )

    def __init__(self, generator: Iterator[Any], prepare: Callable[[Any], Any], *, any_shape: bool) -> None:
        self._generator, self._peeked = generator, collections.deque(itertools.islice(generator, 2))
        super().__init__(list(self._peeked), prepare, any_shape=any_shape)

    def _batches(self) -> Iterator[Any]:
        while self._peeked:
            yield self._peeked.popleft()
        for batch in self._generator:  # noqa: UP028  `yield from` would close it with each iterator.
            yield batch


class IndexedSource(_PythonSource):
    """A `PyDataset` or a `Sequence`. `options` are those of tf_keras's `fit`, where it has none of its own."""

    can_seek = True

    def __init__(self, data: Any, prepare: Callable[[Any], Any], *, any_shape: bool, **options: Any) -> None:
        self._data, self._calls = data, -1 if keras_of(data, "PyDataset") else 0
        self._opened: Iterable[Any] = ()
        defaults: dict[str, Any] = {
            "workers": 1,
            "use_multiprocessing": False,
            "max_queue_size": 10,
        } | options
        self._workers = Workers(
            data, **{name: getattr(data, name, value) for name, value in defaults.items()}
        )
        peeked = range(min(2, 2 if (length := self.length()) is None else length))
        super().__init__([data[index] for index in peeked], prepare, any_shape=any_shape)
        self.dataset = _prefetched(self.dataset)

    def length(self) -> int | None:
        return self._data.num_batches if keras_of(self._data, "PyDataset") else len(self._data)

    def open(self, number: int, start: int) -> tf.data.Dataset:
        length = self.length()
        indices = itertools.count(start) if length is None else self._order(number, length)[start:].tolist()
        self._opened = self._workers.batches(indices)
        return self.dataset

    def _batches(self) -> Iterable[Any]:
        return self._opened

    def call_hooks(self, count: int, *, is_restore: bool = False) -> None:
        """A resumed run repeats the earlier calls. Keras 3 makes one call of `on_epoch_end` before all others."""
        if is_restore:  # This process may have made them already.
            self._calls = max(self._calls, vars(self._data).get(_HOOKS_CALLED, self._calls))
        while self._calls < count:
            with _seeded([self.seed, self._calls + 1]):
                getattr(self._data, ("on_epoch_begin", "on_epoch_end")[self._calls % 2], lambda: None)()
            self._calls = vars(self._data)[_HOOKS_CALLED] = self._calls + 1

    def close(self) -> None:
        self._workers.close()


def python_source(
    data: Any, prepare: Callable[[Any], Any] = lambda batch: batch, *, any_shape: bool = False, **options: Any
) -> Source | None:
    """None unless `data` is a `PyDataset`, a `Sequence` or a generator."""
    if keras_of(data, "PyDataset") or keras_of(data, "Sequence"):
        return IndexedSource(data, prepare, any_shape=any_shape, **options)
    is_generator = isinstance(data, Iterator) and not isinstance(data, tf.distribute.DistributedIterator)
    return GeneratorSource(data, prepare, any_shape=any_shape) if is_generator else None


def _prefetched(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return compat.untuned(dataset.prefetch(2))


def _gather(array: Any, indices: tf.Tensor) -> Any:
    if not isinstance(array, tf.SparseTensor):
        return None if array is None else tf.gather(array, indices)
    array = tf.sparse.reorder(array)
    entries = tf.RaggedTensor.from_value_rowids(
        tf.range(tf.size(array.values)), array.indices[:, 0], nrows=array.dense_shape[0]
    )
    picked = tf.gather(entries, indices)
    positions = tf.concat([picked.value_rowids()[:, None], tf.gather(array.indices[:, 1:], picked.values)], 1)
    shape = tf.concat([[picked.nrows()], array.dense_shape[1:]], 0)
    batch = tf.SparseTensor(positions, tf.gather(array.values, picked.values), shape)
    batch.set_shape([None, *array.shape[1:]])
    return batch


def _as_tensors(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {name: _as_tensors(part) for name, part in batch.items()}
    if isinstance(batch, list | tuple):
        return tuple(map(_as_tensors, batch))
    if hasattr(batch, "tocoo"):  # A SciPy sparse matrix.
        entries = batch.tocoo()
        positions = np.stack([entries.row, entries.col], 1)
        return tf.sparse.reorder(tf.SparseTensor(positions, _as_tensors(entries.data), entries.shape))
    if batch is None or tf.is_tensor(batch):
        return batch
    array = np.asarray(batch)
    return tf.constant(array.astype(np.float32) if array.dtype == np.float64 else array)


@contextlib.contextmanager
def _seeded(seed: list[int]) -> Iterator[None]:
    """A hook that shuffles with the global generators then does the same in every process."""
    before = random.getstate(), np.random.get_state()
    np.random.seed(np.random.SeedSequence(seed).generate_state(2))
    random.seed(repr(seed))
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
