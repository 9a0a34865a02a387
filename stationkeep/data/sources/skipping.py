"""Rewrites a pipeline to skip its first batches as cheaply as possible, without changing the later batches."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat import stages
from stationkeep.data.replay import Replay
from stationkeep.data.sources.shuffles import uses_per_pass

_ROWS_PER_CHUNK = 64
_ONE_FOR_ONE = ("Map", "Prefetch", "Options")
_BATCHING = ("Batch", "PaddedBatch")
# For any order of their input, `_KEEPS_ROWS` stages give the same rows, and `_KEEPS_LENGTH` stages as many elements.
_KEEPS_ROWS = (*_ONE_FOR_ONE, "Shuffle", "Cache", "Filter", "FlatMap", "Interleave", "Concatenate", "Unbatch")
_KEEPS_LENGTH = (*_ONE_FOR_ONE, *_BATCHING, "Shuffle", "Cache", "Take", "Skip")


class Skipping:
    """Moves a skip ahead of maps and batches, and jumps over the whole passes of a `repeat`.

    Args:
        counts: The passes that each shuffle has made at the start, by its id. They are updated in place to what the
            new pipeline needs.
        is_pure: Returns whether a skipped element may bypass a stage.
        lengths: A cache of the lengths that had to be counted, by the id of the stage.
    """

    def __init__(
        self, counts: dict[int, int], is_pure: Callable[[Any], bool], lengths: dict[int, int], replay: Replay
    ) -> None:
        self._counts, self._is_pure, self._lengths, self._replay = counts, is_pure, lengths, replay

    def ahead(self, stage: Any, count: int, chunk: int = 1) -> tf.data.Dataset:
        """Returns a dataset with the same elements as `stage.skip(count)`."""
        kind = compat.stage_kind(stage)
        inputs = stages.inputs_of(stage)
        arguments = compat.stage_arguments(stage)
        if not count:
            return stage
        if kind == "Range":
            start, stop, step = (int(arguments[name]) for name in ("start", "stop", "step"))
            return tf.data.Dataset.range(
                start + count * step, stop, step, output_type=stage.element_spec.dtype
            )
        if self._passes_on(stage) or kind == "Zip":
            return stages.copied(stage, [self.ahead(each, count, chunk) for each in inputs])
        if kind in _BATCHING and stages.can_copy(stage):
            rows = count * int(arguments["batch_size"])
            return stages.copied(stage, [self.ahead(inputs[0], rows, _ROWS_PER_CHUNK)])
        if kind == "Repeat" and (length := self._pass_length(inputs[0], count, chunk)):
            return self._in_a_later_pass(inputs[0], *divmod(count, length), int(arguments["count"]), chunk)
        if kind == "Shuffle":
            source, maps = self._without_maps(inputs[0])
            if maps:
                return self._shuffled_first(stage, source, maps, count, chunk)
        return self._replay.skip(stage, count, chunk)

    def _passes_on(self, stage: Any) -> bool:
        return compat.stage_kind(stage) in _ONE_FOR_ONE and stages.can_copy(stage) and self._is_pure(stage)

    def _in_a_later_pass(
        self, stage: Any, passes: int, count: int, repeats: int, chunk: int
    ) -> tf.data.Dataset:
        if 0 <= repeats <= passes:
            return stage.take(0)
        for key, uses in uses_per_pass(stage).items():
            self._counts[key] += passes * int(uses)
        return self.ahead(stage, count, chunk).concatenate(stage.repeat(max(-1, repeats - passes - 1)))

    def _without_maps(self, stage: Any) -> tuple[Any, list[Any]]:
        """Returns the pipeline without its final maps, and those maps in their order."""
        if not (self._passes_on(stage) or compat.stage_kind(stage) == "Repeat"):
            return stage, []
        source, maps = self._without_maps(stages.inputs_of(stage)[0])
        if compat.stage_kind(stage) == "Repeat":
            return (source.repeat(compat.stage_arguments(stage)["count"]), maps) if maps else (stage, [])
        return source, [*maps, stage] if compat.stage_kind(stage) == "Map" else maps

    def _shuffled_first(
        self, stage: Any, source: Any, maps: list[Any], count: int, chunk: int
    ) -> tf.data.Dataset:
        """Shuffles `source`, skips, and only then applies `maps`. A shuffle's order does not depend on the values."""
        dataset = stages.copied(stage, [source])
        if id(stage) in self._counts:
            stages.set_passes(dataset, self._counts[id(stage)])
            self._counts[id(stage)] += 1
        dataset = self._replay.skip(dataset, count, chunk)
        for each in maps:
            dataset = stages.copied(each, [dataset])
        return dataset

    def _pass_length(self, stage: Any, limit: int, chunk: int) -> int | None:
        """Returns the length of every pass over `stage`, or None unless a replay can begin at any pass.

        Where the elements have to be counted, it counts only up to `limit`.
        """
        if not all(map(self._is_pure, stages.below(stage))):
            return None
        is_regular = set(uses_per_pass(stage).values()) <= {0, 1}
        if is_regular and (compat.length(stage) is not None or _has_one_length(stage)):
            return self._length(stage, limit, chunk)
        return None

    def _length(self, stage: Any, limit: int, chunk: int) -> int | None:
        kind = compat.stage_kind(stage)
        inputs = stages.inputs_of(stage)
        arguments = compat.stage_arguments(stage)
        if (known := self._lengths.get(id(stage), compat.length(stage))) is not None:
            return known
        if kind in (*_ONE_FOR_ONE, "Shuffle"):
            return self._length(inputs[0], limit, chunk)
        if kind in _BATCHING:
            size = int(arguments["batch_size"])
            rows = self._length(inputs[0], (limit + 1) * size, _ROWS_PER_CHUNK)
            return rows and (rows // size if arguments["drop_remainder"] else -(-rows // size))
        if (counted := self._replay.count(stage, limit, chunk)) is not None:
            self._lengths[id(stage)] = counted
        return counted


def _has_same_rows(stage: Any) -> bool:
    if not any(map(stages.reshuffles, stages.below(stage))):
        return True
    return compat.stage_kind(stage) in _KEEPS_ROWS and all(map(_has_same_rows, stages.inputs_of(stage)))


def _has_one_length(stage: Any) -> bool:
    return _has_same_rows(stage) or (
        compat.stage_kind(stage) in _KEEPS_LENGTH and _has_one_length(stages.inputs_of(stage)[0])
    )
