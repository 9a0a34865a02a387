"""The source that reads a `tf.data.Dataset`.

The pass counts of the dataset's shuffles and the seeds that its maps start with determine the batches of a pass.
"""

import functools
from typing import Any

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat import runners, stages
from stationkeep.data import randomness
from stationkeep.data.release import release
from stationkeep.data.replay import Replay
from stationkeep.data.sources.shuffles import Shuffles, seeded
from stationkeep.data.sources.skipping import Skipping
from stationkeep.data.sources.source import Origin, Source
from stationkeep.data.sources.stage_state import StageState


class DatasetSource(Source):
    """Reads a dataset, or a function of an `InputContext`, which the stream calls to get the dataset.

    Attributes:
        pipeline: The dataset as the user built it. `dataset` may be TensorFlow's copy for one worker.
    """

    can_seek = False

    def __init__(self, dataset: Any, pipeline: Any = None) -> None:
        super().__init__(dataset)
        self.pipeline = dataset if pipeline is None else pipeline
        # The worker's index, if each worker reads its own data and so needs its own order.
        self.worker = 0
        self._seeded: tuple[int, Any, Shuffles] | None = None
        # The number of the last pass that was opened, and the counts of its shuffles.
        self._last: tuple[int, list[int]] | None = None
        self._opened = 0
        self._lengths: dict[int, int] = {}

    @functools.cached_property
    def _states(self) -> dict[int, StageState]:
        """Returns the state of each stage, by the id of its function, which copies of the stage share."""
        with_functions = (stage for stage in stages.below(self.pipeline) if compat.functions_of(stage))
        return {id(compat.functions_of(stage)[0]): StageState.of(stage) for stage in with_functions}

    @property
    def generators(self) -> list[Any]:
        runs_python = any(state.runs_python for state in self._states.values())
        return [*randomness.GLOBALS, *self.other_generators] if runs_python else []

    @property
    def can_save_buffers(self) -> bool:
        """Returns False if a stage reads a generator, which TensorFlow would restart after the buffered rows."""
        return not any(state.has_generator for state in self._states.values())

    def _current(self) -> tuple[Any, Shuffles]:
        """Returns the dataset, with `self.seed` in its unseeded shuffles, and its `Shuffles`."""
        if self._seeded is None or self._seeded[0] != self.seed:
            own = seeded(self.dataset, [self.seed, self.worker]) if self.dataset is self.pipeline else None
            dataset = self.dataset if own is None else own
            self._seeded = (self.seed, dataset, Shuffles(self.pipeline if own is None else own))
            self._lengths = {}
        return self._seeded[1:]

    def random_stages(self) -> list[Any]:
        dataset = self._current()[0] if self.dataset is self.pipeline else self.pipeline
        return [stage for stage in stages.below(dataset) if stages.is_random(stage)]

    def obstacle(self, *, replays: bool = True) -> str | None:
        """Returns why a resume cannot repeat the same batches and how to fix that, or None if it can.

        Stateful random ops repeat their numbers only in a resume that `replays` the pass.
        """
        if any(map(compat.is_unseeded, self.random_stages())):
            return "has an unseeded shuffle. Pass `seed=` to it, or call `tf.random.set_seed` first."
        if (
            any(map(compat.is_unordered, stages.below(self.pipeline)))
            or self.pipeline.options().deterministic is False
        ):
            return "has `deterministic=False`. Leave that option out for an exact resume."
        drawing = (state for state in self._states.values() if state.random_ops or state.seeds)
        return next((state.randomness() for state in drawing if not (replays and state.repeats)), None)

    @property
    def _seeds(self) -> list[tf.Variable]:
        return [seed for state in self._states.values() for seed in state.seeds]

    def first_batch(self) -> Any:
        dataset = self._current()[0]
        origin = self.origin(self._last[0] if self._last else 0)
        with randomness.undisturbed():
            iterator = iter(dataset)
            batch = next(iterator, None)
            release(iterator, dataset)
        self._return_to(origin, origin["counts"])
        return batch

    def origin(self, number: int) -> Origin:
        shuffles = self._current()[1]
        self._last = self._last or (0, shuffles.counts())
        last, counts = self._last
        counts = shuffles.after(counts, number - last, has_read=number == last + 1)
        return {"counts": counts, "seeds": [seed.numpy().tolist() for seed in self._seeds]}

    def _return_to(self, origin: Origin, counts: list[int]) -> None:
        self._current()[1].set(counts)
        for seed, value in zip(self._seeds, origin["seeds"], strict=False):
            seed.assign(tf.constant(value, seed.dtype))

    def nearest(self, origin: Origin, start: int, *, has_drawn: bool) -> int:
        return max(0, start - 1)  # A skip is lazy, and reading the last skipped batch makes it run.

    def open(self, number: int, start: int, origin: Origin, replay: Replay | None) -> tf.data.Dataset:
        dataset, shuffles = self._current()
        if len(origin["counts"]) != len(shuffles.stages):  # The script has been edited.
            origin |= self.origin(number)
        if replay and any(state.holds_datasets for state in self._states.values()):
            for _ in range(number - self._opened):  # Shuffles in nested datasets advance only when read.
                replay.count(dataset, 2**62)
        self._last = (number, origin["counts"])
        self._opened = max(self._opened, number + 1)
        counts = dict(zip(map(id, shuffles.stages), origin["counts"], strict=True))
        if start and not (compat.is_endless(dataset) and any(map(compat.is_unseeded, self.random_stages()))):
            assert replay is not None
            is_pure = functools.partial(self._is_pure, bool(self.obstacle()))
            skipping = Skipping(counts, is_pure, self._lengths, replay)
            dataset = skipping.ahead(stages.unwrapped(dataset), start).with_options(dataset.options())
        self._return_to(origin, list(counts.values()))
        return dataset

    def _is_pure(self, is_inexact_anyway: bool, stage: Any) -> bool:
        states = (self._states.get(id(function)) for function in compat.functions_of(stage)[:1])
        return is_inexact_anyway or all(state is not None and state.is_pure for state in states)


def dataset_source(name: str, data: Any, worker: int) -> DatasetSource | None:
    """Returns the source for a dataset or a distributed dataset, and None for any other data."""
    if not isinstance(data, tf.distribute.DistributedDataset):
        return DatasetSource(data) if isinstance(data, tf.data.Dataset) else None
    datasets, pipeline = runners.worker_datasets(data)
    if len(datasets) > 1:
        raise ValueError(f"`{name}` is read on {len(datasets)} hosts or devices, not by this process.")
    source = DatasetSource(datasets[0], pipeline)
    source.worker = worker
    return source
