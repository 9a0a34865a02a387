"""Any kind of data, as the batches that a `for` loop in Python receives."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import runners as compat
from stationkeep._compat.layers import keras_of
from stationkeep.checkpoints.registry import undone
from stationkeep.data import randomness
from stationkeep.data.reader import Reader
from stationkeep.data.replay import Replay
from stationkeep.data.sources.dataset_source import dataset_source
from stationkeep.data.sources.python_source import IndexedSource, progress_of
from stationkeep.data.sources.source import Origin, Source
from stationkeep.data.stream import Data, Stream
from stationkeep.distribute.replicas import Replicas
from stationkeep.distribute.team import team_of

# What a draw gives at the end of a pass.
END: Any = object()


class HostStream(Stream):
    """Gives the batches that iterating over the data would. Python data is neither converted nor read ahead.

    Attributes:
        is_for_one_pass: Whether a further pass over the same object takes a new stream.
    """

    def __init__(self, name: str, data: Data, replicas: Replicas) -> None:
        self.name, self.replicas, self._team = name, replicas, team_of(replicas.strategy)
        if callable(data) and not (isinstance(data, Iterable) or is_indexed(data)):
            data = replicas.strategy.distribute_datasets_from_function(data)
        self._is_distributed = isinstance(data, tf.distribute.DistributedDataset)
        self._parts = len(replicas.ids) if self._is_distributed else 1
        self.is_per_replica = self._is_distributed and replicas.count > 1
        self._pads = self.is_per_replica and compat.takes_partial_steps(data)
        of_dataset = dataset_source(name, data, self._team.index)
        self.source = source = of_dataset or _python_source(name, data)
        self.is_from_function = bool(
            self._is_distributed and of_dataset and of_dataset.pipeline is source.dataset
        )
        self.is_for_one_pass = isinstance(source, _Iterated) and not isinstance(data, Iterator)
        counts = [replicas.workers, replicas.count] if self.is_per_replica else None
        self.readers = [(Reader if of_dataset else _PythonReader)(name, source, lambda: self._parts, counts)]

    def length(self) -> float | None:
        """Returns the steps in a pass, which may be infinite, or None if that shows only at its end."""
        pipeline = getattr(self.source, "pipeline", None)
        if pipeline is not None and int(pipeline.cardinality()) == tf.data.INFINITE_CARDINALITY:
            return float("inf")
        length = self.source.length() if self._team.size == 1 else None
        if length is None:
            return None
        return -(-length // self._parts) if self._pads else length // self._parts

    def draw(self) -> Any:
        """Returns the next step's batch, or `END`. All workers reach the end together."""
        iterator = self.iterator
        if not self._is_distributed:
            batch = next(iterator, END)
            return END if self._team.any(batch is END) else batch
        parts = list(itertools.islice(iterator, self._parts))
        counts = self._team.share(len(parts))
        if not (any(counts) if self._pads else min(counts) == self._parts):
            return END
        parts += [compat.empty_batch(iterator.element_spec) for _ in range(self._parts - len(parts))]
        return compat.per_replica(parts, self.replicas.strategy)

    def dropping(self, replay: Replay) -> Callable[[int], int]:
        return lambda count: sum(
            1 for _ in itertools.takewhile(lambda _: self.draw() is not END, range(count))
        )


def is_indexed(data: Any) -> bool:
    return bool(keras_of(data, "PyDataset") or keras_of(data, "Sequence"))


def _python_source(name: str, data: Any) -> Source:
    is_array = hasattr(data, "shape") or isinstance(data, tuple | dict | str)
    if is_indexed(data) or (isinstance(data, list | range) and len(data)):
        with randomness.undisturbed():  # It looks at its first batches, which nothing else needs here.
            return IndexedSource(
                data if is_indexed(data) else _Listed(data), lambda _: tf.zeros([0]), any_shape=True
            )
    if is_array or not isinstance(data, Iterable):
        raise TypeError(
            f"`{name}` must be a `tf.data.Dataset`, a distributed one, a function of an `InputContext`, a `PyDataset`, "
            f"a `Sequence`, or a generator or list of batches. Received a {type(data).__name__}. For arrays, use "
            "`tf.data.Dataset.from_tensor_slices((x, y)).batch(size)`."
        )
    return _Iterated(data if isinstance(data, Iterator) else _lazily(data))


def _lazily(data: Iterable[Any]) -> Iterator[Any]:
    """Puts off `iter(data)`, which may draw random numbers, until the pass has its random state."""
    yield from data


class _Listed:
    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Any:
        return self._batches[index]


class _Iterated(Source):
    """Reads an iterator, which cannot be rewound. Its next pass goes on where the last one has stopped."""

    can_seek = can_rewind = False

    def __init__(self, iterator: Iterator[Any]) -> None:
        super().__init__(None)
        self._iterator, self._progress = iterator, progress_of(iterator)
        self._first_random: randomness.States | None = None

    @property
    def generators(self) -> list[Any]:
        return [*randomness.GLOBALS, *self.other_generators]

    def length(self) -> None:
        return None

    def origin(self, number: int) -> Origin:
        random = randomness.read(self.generators)
        self._first_random = self._first_random or random
        return {"index": self._progress.given, "random": random, "first_random": self._first_random}

    def can_reach(self, origin: Origin, start: int) -> bool:
        return origin.get("index", 0) + start >= self._progress.oldest

    def batches(self, origin: Origin, start: int, replay: Replay) -> Iterator[Any]:
        """Returns the batches from `start` on. Those before it are read with the random numbers that they had."""
        progress, self._first_random = self._progress, origin["first_random"]
        stretches = [
            (0, origin["index"], "first_random"),
            (origin["index"], origin["index"] + start, "random"),
        ]
        with undone(functools.partial(randomness.write, self.generators, randomness.read(self.generators))):
            for first, end, random in stretches:
                if progress.read == first:
                    randomness.write(self.generators, origin[random])
                replay.read_python(progress.batches(self._iterator, progress.read), end - progress.read)
        return progress.batches(self._iterator, origin["index"] + start)


class _PythonReader(Reader):
    def close(self) -> None:
        self.source.close()
        self.is_open = False

    def open(self, batches: int, replay: Replay) -> None:
        source, start = self.source, self.elements(batches)
        if isinstance(source, IndexedSource):
            self.iterator, self.is_open = source.batches(self.number, start), True
            return
        assert isinstance(source, _Iterated)
        replays = bool(start or self._origin["index"])
        with replay.shown(self.name) if replays else contextlib.nullcontext():
            self.iterator = source.batches(self._origin, start, replay)
        self.is_open = not (replays and replay.is_interrupted)
