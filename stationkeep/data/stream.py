"""Any kind of data, as the batches that a step's replicas receive."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat.variables import HOST
from stationkeep.data.pulse import Pulse
from stationkeep.data.reader import Reader
from stationkeep.data.release import release
from stationkeep.data.replay import Replay
from stationkeep.data.sources.dataset_source import DatasetSource
from stationkeep.data.sources.python_source import python_source
from stationkeep.data.sources.shuffles import seeded
from stationkeep.data.sources.source import Source
from stationkeep.distribute.replicas import Replicas, Shards, rows_in
from stationkeep.distribute.team import team_of

# A dataset, a function from an `InputContext` to one, a `PyDataset` or `Sequence`, a generator, or a `Source`.
Data: TypeAlias = Any


class Stream:
    """Draws the batches of a step, and splits them between the replicas. A function's dataset gives each its own.

    Attributes:
        readers: What training draws from, and a `Position` moves.
    """

    # Whether every batch is drawn before its step begins, so that the steps taken tell how many were.
    is_drawn_ahead = True

    def __init__(self, name: str, data: Data, replicas: Replicas, pulse: Pulse) -> None:
        self.name, self.replicas, self._pulse = name, replicas, pulse
        source = data if isinstance(data, Source) else python_source(data) or DatasetSource(data)
        self.source = source
        self._evaluations = 0
        self.is_from_function = callable(source.dataset)
        self.is_per_replica = self.is_from_function and replicas.count > 1
        if isinstance(source, DatasetSource) and self.is_from_function:
            source.dataset = source.pipeline = source.dataset(replicas.input_context())
            source.worker = team_of(replicas.strategy).index
        self.dataset = source.dataset
        if not isinstance(self.dataset, tf.data.Dataset):
            raise TypeError(
                f"`{name}` must be a batched `tf.data.Dataset`, not a distributed one; a function of an "
                "`InputContext` that returns one; or a `PyDataset`, a `Sequence` or a generator. "
                f"Received a {type(self.dataset).__name__}. For arrays, use "
                "`tf.data.Dataset.from_tensor_slices((x, y)).batch(size)`."
            )
        _check_batched(name, self.dataset.element_spec)
        if source.length() == 0:
            raise self.empty_error()
        self._never_ends = (
            int(self.dataset.cardinality()) == tf.data.INFINITE_CARDINALITY and replicas.workers == 1
        )
        self._stand_in = self.first_batch() if self.is_per_replica and not self._never_ends else None
        parts = len(replicas.ids) if self.is_per_replica else 1
        counts = [replicas.workers, replicas.count] if self.is_per_replica else None
        self.readers = [Reader(name, source, lambda: parts, counts)]

    @property
    def element_spec(self) -> Any:
        return self.dataset.element_spec

    def empty_error(self) -> ValueError:
        return ValueError(
            f"`{self.name}` is empty: it gave no batch. With `drop_remainder=True`, it needs at least a full one."
        )

    @property
    def iterator(self) -> tf.data.Iterator:
        """The iterator that training reads."""
        return self.readers[0].iterator

    def first_batch(self) -> Any:
        if (batch := self.source.first_batch()) is None:
            raise self.empty_error()
        return batch

    @contextlib.contextmanager
    def evaluation_pass(self, warn: Callable[[str], None], *, is_whole: bool) -> Iterator[tf.data.Iterator]:
        source, self._evaluations = self.source, self._evaluations + 1
        source.call_hooks(2 * self._evaluations - 1)
        with contextlib.closing(source):
            is_dataset = isinstance(source, DatasetSource)
            dataset = (
                self._first_pass(warn, is_whole) if is_dataset else source.open(0, 0, source.origin(0), None)
            )
            yield (iterator := iter(dataset))
            release(iterator, dataset)
        source.call_hooks(2 * self._evaluations)

    @functools.cached_property
    def _seeded(self) -> tf.data.Dataset | None:
        return seeded(self.dataset, [0])

    def _first_pass(self, warn: Callable[[str], None], is_whole: bool) -> tf.data.Dataset:
        """Returns the dataset in the order of its first pass, so that every evaluation scores the same batches."""
        varies = f"Each evaluation scores other batches, also after a resume, because `{self.name}`"
        dataset = self.dataset if is_whole or self._seeded is None else self._seeded
        if not is_whole and self._seeded is None:
            warn(f"{varies} has an unseeded shuffle. Pass `seed=` to it, or remove it.")
        try:
            return compat.first_pass(dataset)
        except (tf.errors.OpError, ValueError):
            if not is_whole:
                warn(f"{varies} is shuffled and cannot be copied. Pass `reshuffle_each_iteration=False`.")
            return dataset

    def with_next_batch(
        self, iterator: tf.data.Iterator, stop: tf.Tensor, use: Callable[[Shards], Any], otherwise: Any
    ) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """Draws one step's data, in a graph or eagerly.

        Returns:
            `use(shards)`, or `otherwise` if the data has run out; whether it has not; and whether any worker
            passed a true `stop`. Workers agree on the last two together, so that none waits for one that left.
        """
        replicas = self.replicas
        if self._never_ends and not self.is_per_replica:
            batch, drawn = self._pulse.around(lambda: next(iterator))
            return use(dataclasses.replace(replicas.split(batch), drawn=drawn)), tf.constant(True), stop
        if self.is_per_replica:
            own, _ = self._pulse.around(lambda: [self._next_or_stand_in(iterator) for _ in replicas.ids])
            batches, rows = zip(*own, strict=True)
            total, stops = replicas.summed_over_workers(tf.add_n(rows), stop)
            has_data, shards = total > 0, lambda: Shards(list(batches), list(rows), total)
        else:
            optional, _ = self._pulse.around(iterator.get_next_as_optional)
            with tf.device(HOST):
                has_value = optional.has_value()
            present, stops = replicas.summed_over_workers(has_value, stop)
            has_data, shards = present == replicas.workers, lambda: replicas.split(optional.get_value())
        return (
            tf.cond(has_data, lambda: use(shards()), lambda: tf.convert_to_tensor(otherwise)),
            has_data,
            stops > 0,
        )

    def _next_or_stand_in(self, iterator: tf.data.Iterator) -> tuple[Any, tf.Tensor]:
        if self._never_ends:
            batch = next(iterator)
            return batch, rows_in(batch)
        optional = iterator.get_next_as_optional()
        batch = tf.cond(optional.has_value(), optional.get_value, lambda: self._stand_in)
        return batch, tf.where(optional.has_value(), rows_in(batch), 0)

    def pieces(self, shards: Shards) -> list[tuple[str, int, int, int, Any]]:
        """Lists each batch in `shards`, after its dataset's prefix, its draw, its replica and its rows."""
        own = zip(self.replicas.ids, shards.rows, shards.batches, strict=True)
        return [("", 0, replica, int(rows), batch) for replica, rows, batch in own]

    def by_replica(self, shards: Shards) -> list[Shards]:
        own = zip(shards.batches, shards.rows, strict=True)
        return [Shards([batch], [rows], shards.total_rows) for batch, rows in own]

    def held(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context for a step that is run again, and so must draw nothing."""
        return contextlib.nullcontext()

    def dropping(self, replay: Replay) -> Callable[[int], int]:
        """Returns a function that passes over the data of up to a number of steps, and returns of how many."""
        return replay.dropping(self.drop_batch, is_watched=False)

    def drop_batch(self) -> tf.Tensor:
        """Draws what a step would, and returns whether there was any."""
        drawn = [r.iterator.get_next_as_optional() for r in self.readers for _ in range(r.per_batch())]
        return drawn[0].has_value()


def _check_batched(name: str, spec: Any) -> None:
    parts = spec[:2] if isinstance(spec, tuple) else [spec]
    parts = [[leaf for leaf in tf.nest.flatten(part) if hasattr(leaf, "shape")] for part in parts]
    if any(all(leaf.shape.rank == 0 for leaf in part) for part in parts if part):
        raise ValueError(f"`{name}` is not batched: add `.batch(size)`. Its elements are {spec}.")
    # Not an error, since a batch of padded graphs has more nodes than labels.
    rows = {leaf.shape[0] for leaf in tf.nest.flatten(parts) if leaf.shape.rank}
    if len(rows) > 1 and None not in rows:
        warnings.warn(
            f"`{name}` does not look batched, since its parts differ in their first dimension. If it is not, add "
            f"`.batch(size)`. Its elements are {spec}.",
            stacklevel=5,
        )


def paths_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yields the keys that lead to each leaf, in the order of `tf.nest.flatten`."""
    if not tf.nest.is_nested(value):
        yield path
        return
    for key in sorted(value) if isinstance(value, Mapping) else range(len(value)):
        yield from paths_in(value[key], (*path, key))
