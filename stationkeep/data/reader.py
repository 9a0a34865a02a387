"""The iterator over one source, which can be moved to any element of the current pass."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat import stages
from stationkeep.checkpoints.extras import Extras
from stationkeep.data import outline, randomness
from stationkeep.data.release import nothing_like, release
from stationkeep.data.replay import Replay
from stationkeep.data.sources.buffers import Buffers
from stationkeep.data.sources.dataset_source import DatasetSource
from stationkeep.data.sources.source import Origin, Source


class Reader:
    """Moves an iterator in place, so that a graph that has captured the iterator needs no new trace.

    The `batches` argument of a method is the number of batches that training has taken from the pass.

    Args:
        per_batch: Returns how many of the iterator's elements make one training batch.
        replicas: The number of workers and the number of replicas, if each replica has batches of its own.
    """

    def __init__(
        self, name: str, source: Source, per_batch: Callable[[], int], replicas: list[int] | None
    ) -> None:
        self.name, self.source, self.per_batch, self._replicas = name, source, per_batch, replicas
        self.is_open = self.keeps_buffers = False
        self.number = 0
        self._known_origin: Origin | None = None
        self._buffers: Buffers | None = None
        self._probes: list[tf.data.Iterator] = []
        self._drop: Callable[[int], int] | None = None
        # The elements that have been read, besides `per_batch` for each batch.
        self._offset = 0

    @functools.cached_property
    def iterator(self) -> tf.data.Iterator:
        """Returns the iterator, which is exhausted unless the reader is open."""
        with tf.init_scope():
            return iter(nothing_like(self.source.dataset))

    @functools.cached_property
    def outline(self) -> outline.Outline | None:
        if not isinstance(self.source, DatasetSource):
            return None
        return {**outline.outline(self.source.pipeline), "replicas": self._replicas}

    @functools.cached_property
    def _paths(self) -> list[str]:
        return outline.paths_read(self.source.pipeline) if isinstance(self.source, DatasetSource) else []

    def elements(self, batches: int) -> int:
        return batches * self.per_batch() + self._offset

    def set_elements(self, elements: int, batches: int) -> None:
        self._offset = elements - batches * self.per_batch()

    def close(self) -> None:
        release(self.iterator, self.source.dataset)
        self.source.close()
        self.is_open = False

    def begin_pass(self, number: int) -> None:
        self.close()
        self._known_origin = self.source.origin(number)
        self.number = number
        self._buffers = None
        self.set_elements(0, 0)

    @property
    def _origin(self) -> Origin:
        if self._known_origin is None:
            self._known_origin = self.source.origin(self.number)
        return self._known_origin

    def open(self, batches: int, replay: Replay) -> None:
        """Moves the iterator to the position after `batches`. The reader stays closed if a signal interrupts this."""
        self.close()
        source = self.source
        start = self.elements(batches)
        origin = self._origin
        generators = source.generators
        present = randomness.read(generators)
        origin.setdefault("random", present)
        has_buffers = self.keeps_buffers or self._buffers is not None
        with replay.shown(self.name) if start else contextlib.nullcontext():
            first = self._load_buffers(replay) if has_buffers else None
            replays = first is None
            if first is None:
                if self.keeps_buffers:  # Buffers fit only the pipeline as the user built it, without a skip.
                    first = 0
                else:
                    first = source.nearest(origin, start, has_drawn=present != origin["random"])
                if first < start or not start:
                    randomness.write(generators, origin["random"])
                compat.restart(self.iterator, source.open(self.number, first, origin, replay))
            if first < start:
                self._drop = self._drop or replay.dropping(self._drop_one, is_watched=True)
                self._drop(start - first)
                # If the replay drew no random numbers, other code did, and that code gets its state back.
                if replays and randomness.read(generators) == origin["random"]:
                    randomness.write(generators, present)
        self.is_open = not (start and replay.is_interrupted)
        if self.is_open and not self.keeps_buffers:
            self._buffers = None

    def _drop_one(self) -> tf.Tensor:
        return self.iterator.get_next_as_optional().has_value()

    def _load_buffers(self, replay: Replay) -> int | None:
        """Loads the saved buffers and returns their position in elements, or None if there are none that fit."""
        source = self.source
        assert isinstance(source, DatasetSource)
        self._probes = [stages.probe(stage) for stage in source.random_stages()]
        if self._buffers is None:
            return None
        compat.restart(self.iterator, source.open(self.number, 0, self._origin, replay))
        return self._buffers.elements if self._buffers.load(self.iterator, source, self._probes) else None

    def _place(self, batches: int) -> dict[str, Any]:
        own = self.source.generators[len(randomness.GLOBALS) :]
        place = {"elements": self.elements(batches), "seed": self.source.seed, "origin": self._origin}
        return {**place, "random": randomness.read(own)}

    def save_to(self, extras: Extras, prefix: str, batches: int) -> None:
        extras.positions[f"{prefix}/place"] = tf.constant(json.dumps(self._place(batches)))
        if self.keeps_buffers and self.is_open:
            self._buffers = Buffers.read(self.iterator, self._probes, self.elements(batches), self._paths)
        # After an error in reading a batch, these are the last buffers that could be read.
        if self.keeps_buffers and self._buffers:
            self._buffers.save_to(extras, prefix)

    def saved_place(self, extras: Extras, prefix: str, batches: int) -> dict[str, Any]:
        """Returns the position that a checkpoint holds, or else the position that its count of batches implies."""
        if (saved := extras.positions.get(f"{prefix}/place")) is not None:
            return json.loads(saved.numpy())
        seed = extras.values.get("passes", {}).get("seed", self.source.seed)
        return {"elements": batches * self.per_batch(), "seed": seed, "origin": None, "random": []}

    def is_at(self, place: dict[str, Any], batches: int) -> bool:
        return self.is_open and all(
            place[key] == self._place(batches)[key] for key in ("elements", "seed", "origin")
        )

    def go_to(self, place: dict[str, Any], number: int, batches: int, buffers: Buffers | None) -> None:
        """Sets the position that the next `open` moves to. The reader has to be closed."""
        self.number, self._known_origin, self._buffers = number, place["origin"], buffers
        if not (isinstance(self.source, DatasetSource) and self.source.can_save_buffers):
            self._buffers = None
        self.set_elements(place["elements"], batches)
        randomness.write(self.source.generators[len(randomness.GLOBALS) :], place["random"])
