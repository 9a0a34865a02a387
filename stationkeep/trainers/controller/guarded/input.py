"""A runner's datasets, read through iterators whose position can be saved."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat import runners as compat
from stationkeep._compat.layers import replaced
from stationkeep._compat.variables import HOST, host_variable, is_on_tpu_core
from stationkeep.data.pulse import Pulse
from stationkeep.data.reader import Reader
from stationkeep.data.sources.dataset_source import dataset_source
from stationkeep.data.sources.python_source import python_source
from stationkeep.data.sources.source import Source
from stationkeep.data.stream import Stream, paths_in
from stationkeep.distribute.replicas import Replicas, Shards, on_host, rows_in
from stationkeep.distribute.team import team_of

_as_written = tf.autograph.experimental.do_not_convert


def _source_of(name: str, data: Any, worker: int) -> Source:
    if own := dataset_source(name, data, worker):
        return own
    if isinstance(data, Iterable) and (source := python_source(iter(data))):
        return source
    raise ValueError(f"`{name}` is not a dataset or a generator. Received: {data!r}")


class Batches(Reader):
    """Takes the place of one dataset's iterator in `train_step`. It gives the batches that TensorFlow's would.

    A step's batches are drawn ahead of it, so that it does not begin when the data has ended. That takes
    knowing their number, so those that it draws in a loop or a branch of the graph are not, and are counted instead.
    """

    def __init__(self, name: str, data: Any, replicas: Replicas) -> None:
        self.replicas, self._data = replicas, data
        self._is_distributed = isinstance(data, tf.distribute.DistributedDataset)
        self.is_per_replica = self._is_distributed and replicas.count > 1
        self._parts = len(replicas.ids) if self._is_distributed else 1
        source = _source_of(name, data, team_of(replicas.strategy).index)
        counts = [replicas.workers, replicas.count] if self.is_per_replica else None
        super().__init__(name, source, lambda: max(1, self.draws) * self._parts, counts)
        pipeline = getattr(source, "pipeline", source.dataset)
        self.is_from_function = self._is_distributed and pipeline is source.dataset
        # The elements that have been read, for where the steps do not tell.
        self._counted = host_variable(tf.constant(0, tf.int64), "elements")
        self._pads = self.is_per_replica and compat.takes_partial_steps(data)
        self._never_ends = int(pipeline.cardinality()) == tf.data.INFINITE_CARDINALITY
        # The draws of the step that was last traced or run, and whether they can be made ahead of it.
        self.draws, self.is_ahead = 0, True
        self._ready: collections.deque[list[Any]] = collections.deque()
        self._graph: tf.Graph | None = None
        self._is_dry_run = self.is_held = self._draws_on_demand = False

    @property
    def element_spec(self) -> Any:
        return getattr(self._data, "element_spec", self.source.dataset.element_spec)

    @property
    def _is_counted(self) -> bool:
        return not (self.draws > 0 and self.is_ahead) or self._draws_on_demand

    def elements(self, batches: int) -> int:
        if not self._is_counted:
            return super().elements(batches)
        return int(self._counted.numpy()) - len(self._ready) * self._parts

    def set_elements(self, elements: int, batches: int) -> None:
        super().set_elements(elements, batches)
        self._counted.assign(elements + len(self._ready) * self._parts)

    def close(self) -> None:
        super().close()
        self._counted.assign_sub(len(self._ready) * self._parts)
        self._ready.clear()

    def count(self, elements: int) -> None:
        """Counts the elements that have been read, unless the steps tell their number."""
        if elements and (self._is_counted or tf.executing_eagerly()):
            self._counted.assign_add(elements, read_value=False)

    def begin_step(self, drawn: list[list[Any]] | None) -> None:
        """Takes the batches that were drawn for a step. In a dry run there are none."""
        self._graph, self._is_dry_run = tf.compat.v1.get_default_graph(), drawn is None
        if drawn is None:
            self.draws = 0
        self._ready.extend(drawn or ())

    def end_step(self) -> None:
        self._is_dry_run = False
        self.is_ahead &= not self._ready  # An eager step may draw fewer at times.

    def __iter__(self) -> "Batches":
        if not tf.executing_eagerly():
            raise ValueError(f"`train_step` loops over `{self.name}`. Draw each batch with `next(iterator)`.")
        return self

    @_as_written
    def get_next(self, name: str | None = None) -> Any:
        if self._is_dry_run:
            self.draws += 1
            self.is_ahead &= tf.compat.v1.get_default_graph() is self._graph
        if self._is_dry_run and tf.executing_eagerly():
            parts = [self.source.first_batch()] * self._parts
        elif self._ready:
            parts = self._ready.popleft()
        elif self.is_held:
            raise ValueError(
                f"`train_step` draws from `{self.name}` in a loop or a branch, so its batches are gone."
            )
        else:
            self._draws_on_demand |= not self._is_dry_run
            parts = [self.iterator.get_next() for _ in range(self._parts)]
            self.count(0 if self._is_dry_run else self._parts)
        is_spread = self._is_distributed and not is_on_tpu_core()
        return compat.per_replica(parts, self.replicas.strategy) if is_spread else parts[0]

    @_as_written
    def __next__(self) -> Any:
        return self.get_next()

    @_as_written
    def get_next_as_optional(self) -> Any:
        """Returns the next batch as an optional that is never empty, since a step with no batch does not run."""
        return tf.experimental.Optional.from_value(self.get_next())

    @property
    def _always_has_data(self) -> bool:
        return self._never_ends and self.replicas.workers == 1

    def draw_ahead(self) -> list[list[Any]]:
        draw = self.iterator.get_next if self._always_has_data else self.iterator.get_next_as_optional
        drawn = [[draw() for _ in range(self._parts)] for _ in range(self.draws if self.is_ahead else 0)]
        self.count(len(drawn) * self._parts)
        return drawn

    def unpacked(
        self, drawn: list[list[Any]]
    ) -> tuple[list[tuple[tf.Tensor, int]], Callable[[], list[list[Any]]]]:
        """Returns each draw's count of batches with the fewest that the workers need, and a getter of the batches."""
        if self._always_has_data:
            return [], lambda: drawn
        needed = 1 if self._pads else self._parts * self.replicas.workers
        with tf.device(HOST):  # As for `on_host`.
            counts = [(tf.add_n(on_host(*(part.has_value() for part in draw))), needed) for draw in drawn]
        return counts, lambda: [list(map(self._value_of, draw)) for draw in drawn]

    def _value_of(self, optional: Any) -> Any:
        if not self._pads:
            return optional.get_value()
        with tf.device(HOST):
            return tf.cond(
                optional.has_value(), optional.get_value, lambda: compat.empty_batch(optional.element_spec)
            )


def by_name(name: str, datasets: Any) -> dict[str, Any]:
    """Returns each of a runner's nest of datasets, under the name that messages have for it."""
    flat = tf.nest.flatten(datasets)
    return {name if len(flat) == 1 else f"{name}[{index}]": data for index, data in enumerate(flat)}


class RunnerStream(Stream):
    """The whole nest of a runner's datasets. A step's batch is a list of the draws from each."""

    name = "train_dataset"
    element_spec = ()
    iterator = None

    def __init__(self, datasets: Any, replicas: Replicas, pulse: Pulse) -> None:
        self._pulse = pulse
        self.datasets, self.replicas = datasets, replicas
        self.parts = [Batches(name, data, replicas) for name, data in by_name(self.name, datasets).items()]
        self.readers = list(self.parts)
        self.iterators = tf.nest.pack_sequence_as(datasets, self.parts)

    def first_batch(self) -> Any:
        return ()

    @property
    def is_drawn_ahead(self) -> bool:  # type: ignore[override]
        return all(part.is_ahead for part in self.parts)

    def by_replica(self, shards: Shards) -> list[Shards]:
        """Returns each replica's draws. A dataset that is not distributed gives each the same batch."""
        return [
            self.replicas.split(
                [[[draw[index % len(draw)]] for draw in draws] for draws in shards.batches[0]]
            )
            for index in range(len(self.replicas.ids))
        ]

    def pieces(self, shards: Shards) -> list[tuple[str, int, int, int, Any]]:
        if not self.is_drawn_ahead:
            raise ValueError("`train_step` draws its batches in a loop or a branch, so they are gone.")
        names = ["".join(f"{key}/" for key in path) for path in paths_in(self.datasets)]
        return [
            (name, index, replica, int(rows_in(batch)), batch)
            for name, draws in zip(names, shards.batches[0], strict=True)
            for index, draw in enumerate(draws)
            for replica, batch in zip(self.replicas.ids, draw, strict=False)
        ]

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(
                    replaced(part, is_held=True, is_ahead=part.is_ahead, _ready=collections.deque())
                )
            yield

    def with_next_batch(
        self, iterator: Any, stop: tf.Tensor, use: Callable[[Shards], Any], otherwise: Any
    ) -> tuple[Any, tf.Tensor, tf.Tensor]:
        raw, drawn = self._pulse.around(lambda: [part.draw_ahead() for part in self.parts])
        ahead = [part.unpacked(own) for part, own in zip(self.parts, raw, strict=True)]
        counts = [pair for own, _ in ahead for pair in own]
        stops, *totals = self.replicas.summed_over_workers(stop, *(count for count, _ in counts))

        def take(after: Any = ()) -> Any:
            return use(
                dataclasses.replace(self.replicas.split([values() for _, values in ahead]), drawn=after)
            )

        if not counts:
            return take(drawn), tf.constant(True), stops > 0
        has_data = tf.reduce_min(tf.stack(totals) - [needed for _, needed in counts]) >= 0
        return tf.cond(has_data, take, lambda: tf.convert_to_tensor(otherwise)), has_data, stops > 0

    def drop_batch(self) -> tf.Tensor:
        for part in self.parts:
            part.count(part.per_batch())
        return super().drop_batch()
