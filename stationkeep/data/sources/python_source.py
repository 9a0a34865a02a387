"""The sources whose batches come from Python code: a generator, a `PyDataset` or a `Sequence`."""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat.layers import keras_of
from stationkeep.data import randomness
from stationkeep.data.replay import Replay
from stationkeep.data.sources.source import Origin, Source, default_seed, prefetched
from stationkeep.data.sources.workers import Workers

_HOOKS_CALLED = "_stationkeep_hooks_called"
# This is the most batches that can have been read ahead of the step.
_BATCHES_REMEMBERED = 4


class PythonSource(Source):
    """The base class of `GeneratorSource` and `IndexedSource`.

    Args:
        first: One or two batches, which give the shapes. Sizes that they share are taken to be fixed.
        any_shape: Whether to treat every size as variable.
        prepare: Converts a batch to tensors.
    """

    def __init__(self, first: list[Any], prepare: Callable[[Any], Any], *, any_shape: bool) -> None:
        if not first:
            raise ValueError("The data is empty: it gave no batch.")
        self._first = list(map(prepare, first))
        self._opened: Iterable[Any] = ()

        def batches() -> Iterator[Any]:
            return map(prepare, self._opened)

        spec = compat.batch_spec(self._first, any_shape=any_shape)
        super().__init__(prefetched(tf.data.Dataset.from_generator(batches, output_signature=spec)))

    @property
    def generators(self) -> list[Any]:
        return list(randomness.GLOBALS)

    def first_batch(self) -> Any:
        return self._first[0]


class _Progress:
    """How far a generator has been read, and its last few batches."""

    def __init__(self) -> None:
        self.read = self.given = 0
        self.recent: collections.deque[Any] = collections.deque(maxlen=_BATCHES_REMEMBERED)

    @property
    def oldest(self) -> int:
        return self.read - len(self.recent)

    def batches(self, generator: Iterator[Any], start: int) -> Iterator[Any]:
        """Yields the generator's batches from the index `start` on, or from the oldest one that is remembered."""
        end = object()
        for index in itertools.count(max(start, self.oldest)):
            while self.read <= index:
                if (batch := next(generator, end)) is end:
                    return
                self.recent.append(batch)
                self.read += 1
            self.given = index + 1
            yield self.recent[index - self.oldest]


# Progress is kept for each generator and not for each run, since a second call may be given the same generator.
_PROGRESS: weakref.WeakKeyDictionary[Any, _Progress] = weakref.WeakKeyDictionary()


def progress_of(generator: Iterator[Any]) -> _Progress:
    try:
        return _PROGRESS.setdefault(generator, _Progress())
    except TypeError:  # Built-in iterators do not support weak references.
        return _Progress()


class GeneratorSource(PythonSource):
    """Reads a generator, which cannot be rewound. A resume reads a new generator up to the saved position."""

    can_seek = can_rewind = False

    def __init__(self, generator: Iterator[Any], prepare: Callable[[Any], Any], *, any_shape: bool) -> None:
        self._generator, self._progress = generator, progress_of(generator)
        given = self._progress.given
        first = list(itertools.islice(self._progress.batches(generator, given), 2))
        self._progress.given = given
        super().__init__(first, prepare, any_shape=any_shape)

    def origin(self, number: int) -> Origin:
        return {"index": self._progress.given}

    def can_reach(self, origin: Origin, start: int) -> bool:
        return origin.get("index", 0) + start >= self._progress.oldest

    def nearest(self, origin: Origin, start: int, *, has_drawn: bool) -> int:
        return 0 if self.can_reach(origin, 0) else start

    def open(self, number: int, start: int, origin: Origin, replay: Replay | None) -> tf.data.Dataset:
        self._opened = self._progress.batches(self._generator, origin["index"] + start)
        return self.dataset


class IndexedSource(PythonSource):
    """Reads a `PyDataset` or a `Sequence` by index.

    `options` are the worker arguments of tf_keras's `fit`. Attributes of the data with the same names take
    precedence.
    """

    def __init__(self, data: Any, prepare: Callable[[Any], Any], *, any_shape: bool, **options: Any) -> None:
        self._data = data
        self._calls = -1 if keras_of(data, "PyDataset") else 0
        defaults: dict[str, Any] = {
            "workers": 1,
            "use_multiprocessing": False,
            "max_queue_size": 10,
            **options,
        }
        self._workers = Workers(
            data, **{name: getattr(data, name, value) for name, value in defaults.items()}
        )
        length = self.length()
        peeked = range(2 if length is None else min(2, length))
        super().__init__([data[index] for index in peeked], prepare, any_shape=any_shape)
        # The hooks seed NumPy from this. It is not random, so that a script that seeds only NumPy stays repeatable.
        self.seed = default_seed(otherwise=0)

    @property
    def generators(self) -> list[Any]:
        return [*super().generators, *randomness.held_by(self._data)]

    def length(self) -> int | None:
        return self._data.num_batches if keras_of(self._data, "PyDataset") else len(self._data)

    def batches(self, number: int, start: int) -> Iterator[Any]:
        """Returns the batches of the pass `number` from `start` on, as the data gives them."""
        length = self.length()
        indices = itertools.count(start) if length is None else self._order(number, length)[start:].tolist()
        return self._workers.batches(indices, [self.seed, number])

    def open(self, number: int, start: int, origin: Origin, replay: Replay | None) -> tf.data.Dataset:
        self._opened = self.batches(number, start)
        return self.dataset

    def call_hooks(self, count: int, *, is_restore: bool = False) -> None:
        """Calls `on_epoch_begin` and `on_epoch_end` in turn, until there have been `count` calls.

        A resumed run repeats the earlier calls. Keras 3 makes one extra call of `on_epoch_end` before all others.
        """
        if is_restore:  # This process may have made the calls already.
            self._calls = max(self._calls, vars(self._data).get(_HOOKS_CALLED, self._calls))
        while self._calls < count:
            with randomness.undisturbed():  # A hook that shuffles then does the same in every process.
                randomness.seed_globals([self.seed, self._calls + 1])
                hook = "on_epoch_end" if self._calls % 2 else "on_epoch_begin"
                getattr(self._data, hook, lambda: None)()
            self._calls = vars(self._data)[_HOOKS_CALLED] = self._calls + 1

    def close(self) -> None:
        self._workers.close()


def python_source(
    data: Any, prepare: Callable[[Any], Any] | None = None, *, any_shape: bool = False, **options: Any
) -> Source | None:
    """Returns the source for a `PyDataset`, a `Sequence` or a generator, and None for any other data."""
    prepare = prepare or as_tensors
    if keras_of(data, "PyDataset") or keras_of(data, "Sequence"):
        return IndexedSource(data, prepare, any_shape=any_shape, **options)
    is_generator = isinstance(data, Iterator) and not isinstance(data, tf.distribute.DistributedIterator)
    return GeneratorSource(data, prepare, any_shape=any_shape) if is_generator else None


def as_tensors(batch: Any, float64_as: str = "float32") -> Any:
    convert = functools.partial(as_tensors, float64_as=float64_as)
    if isinstance(batch, dict):
        return {name: convert(part) for name, part in batch.items()}
    if isinstance(batch, list | tuple):
        return tuple(map(convert, batch))
    if hasattr(batch, "tocoo"):  # A SciPy sparse matrix.
        entries = batch.tocoo()
        positions = np.stack([entries.row, entries.col], 1)
        return tf.sparse.reorder(tf.SparseTensor(positions, convert(entries.data), entries.shape))
    if batch is None or tf.is_tensor(batch):
        return batch
    array = np.asarray(batch)
    return tf.constant(array.astype(float64_as, copy=False) if array.dtype == np.float64 else array)
