"""A `tf.data.Dataset`. A pass follows from the counts of its shuffles and the seeds that its maps start with."""

import functools
from typing import Any

import tensorflow as tf

from stationkeep._compat import data as compat
from stationkeep._compat import stages
from stationkeep.data import randomness
from stationkeep.data.release import release
from stationkeep.data.replay import Replay
from stationkeep.data.sources.shuffles import Shuffles, seeded
from stationkeep.data.sources.skipping import Skipping
from stationkeep.data.sources.source import Origin, Source
from stationkeep.data.sources.stage_state import StageState


class DatasetSource(Source):
    """The constructor takes a dataset, or a function of an `InputContext`, which its stream then calls.

    Attributes:
        pipeline: As the user built it, where `dataset` is TensorFlow's copy for one worker.
    """

    can_seek = False

    def __init__(self, dataset: Any, pipeline: Any = None) -> None:
        super().__init__(dataset)
        self.pipeline = dataset if pipeline is None else pipeline
        # The worker's index, where each reads data of its own, and so needs its own order.
        self.worker = 0
        self._seeded: tuple[int, Any, Shuffles] | None = None
        # The number of the last pass that was opened, and the counts of its shuffles.
        self._last: tuple[int, list[int]] | None = None
        self._opened = 0
        self._lengths: dict[int, int] = {}

    @functools.cached_property
    def _states(self) -> dict[int, StageState]:
        """By the id of each stage's function, which a copy of the stage shares."""
        with_functions = (stage for stage in stages.below(self.pipeline) if compat.functions_of(stage))
        return {id(compat.functions_of(stage)[0]): StageState.of(stage) for stage in with_functions}

    @property
    def generators(self) -> list[Any]:
        return list(randomness.GLOBALS) * any(state.runs_python for state in self._states.values())

    @property
    def can_save_buffers(self) -> bool:
        """TensorFlow would start a generator again behind them."""
        return not any(state.has_generator for state in self._states.values())

    def _current(self) -> tuple[Any, Shuffles]:
        """Returns the dataset with `seed` in the shuffles that have none, and its shuffles."""
        if self._seeded is None or self._seeded[0] != self.seed:
            own = seeded(self.dataset, [self.seed, self.worker]) if self.dataset is self.pipeline else None
            dataset = self.dataset if own is None else own
            self._seeded, self._lengths = (
                (self.seed, dataset, Shuffles(self.pipeline if own is None else own)),
                {},
            )
        return self._seeded[1:]

    def random_stages(self) -> list[Any]:
        dataset = self._current()[0] if self.dataset is self.pipeline else self.pipeline
        return [stage for stage in stages.below(dataset) if stages.is_random(stage)]

    def obstacle(self, *, replays: bool = True) -> str | None:
        """Returns why the same batches cannot come again, and the cure. Only one that `replays` repeats a random op."""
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
        dataset, origin = self._current()[0], self.origin(self._last[0] if self._last else 0)
        with randomness.undisturbed():
            batch = next(iterator := iter(dataset), None)
            release(iterator, dataset)
        self._return_to(origin, origin["counts"])
        return batch

    def origin(self, number: int) -> Origin:
        shuffles = self._current()[1]
        self._last = last, counts = self._last or (0, shuffles.counts())
        counts = shuffles.after(counts, number - last, has_read=number == last + 1)
        return {"counts": counts, "seeds": [seed.numpy().tolist() for seed in self._seeds]}

    def _return_to(self, origin: Origin, counts: list[int]) -> None:
        self._current()[1].set(counts)
        for seed, value in zip(self._seeds, origin["seeds"], strict=False):
            seed.assign(tf.constant(value, seed.dtype))

    def nearest(self, origin: Origin, start: int, *, has_drawn: bool) -> int:
        return max(0, start - 1)  # Drawing one carries out the skip.

    def open(self, number: int, start: int, origin: Origin, replay: Replay | None) -> tf.data.Dataset:
        dataset, shuffles = self._current()
        if len(origin["counts"]) != len(shuffles.stages):  # The script has been edited.
            origin |= self.origin(number)
        if replay and any(state.holds_datasets for state in self._states.values()):
            for _ in range(number - self._opened):  # Only reading moves their shuffles on.
                replay.count(dataset, 2**62)
        self._last, self._opened = (number, origin["counts"]), max(self._opened, number + 1)
        counts = dict(zip(map(id, shuffles.stages), origin["counts"], strict=True))
        if start and not (compat.is_endless(dataset) and any(map(compat.is_unseeded, self.random_stages()))):
            assert replay is not None
            skipping = Skipping(
                counts, functools.partial(self._is_pure, bool(self.obstacle())), self._lengths, replay
            )
            dataset = skipping.ahead(stages.unwrapped(dataset), start).with_options(dataset.options())
        self._return_to(origin, list(counts.values()))
        return dataset

    def _is_pure(self, is_inexact_anyway: bool, stage: Any) -> bool:
        states = (self._states.get(id(function)) for function in compat.functions_of(stage)[:1])
        return is_inexact_anyway or all(state is not None and state.is_pure for state in states)
