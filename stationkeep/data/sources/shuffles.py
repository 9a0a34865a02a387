"""Controls the order of a pipeline's shuffles, by seeding them and by setting how many passes each has made."""

import collections
from typing import Any

import numpy as np

from stationkeep._compat import data as compat
from stationkeep._compat import stages

# Setting a shuffle's pass count is instant, but reading it takes time for each slot of the buffer. For a larger
# buffer, the count that runs have recorded on the stage is used, which misses passes that other code has made.
_LARGEST_READ = 2048
_PASSES_LEFT = "_stationkeep_passes"
# The passes assumed for a large shuffle under a `repeat`, per pass of the pipeline. Any number gives a new order.
_MANY = 1 << 10


def seeded(dataset: Any, seed: list[int]) -> Any | None:
    """Returns the pipeline with every shuffle seeded, or None if a stage that follows one cannot be copied."""
    seeds = np.random.default_rng(seed)
    copies: dict[int, Any] = {}
    for stage in _inputs_first(stages.unwrapped(dataset)):
        inputs = [copies.get(id(each), each) for each in stages.inputs_of(stage)]
        is_unseeded = compat.is_unseeded(stage)
        if is_unseeded or any(id(each) in copies for each in stages.inputs_of(stage)):
            if not stages.can_copy(stage):
                return None
            own = tuple(seeds.integers(1, 2**31, 2).tolist()) if is_unseeded else None
            copies[id(stage)] = stages.copied(stage, inputs, own)
    return copies.get(id(stages.unwrapped(dataset)), dataset)


def _inputs_first(stage: Any) -> list[Any]:
    ordered = [*(each for own in stages.inputs_of(stage) for each in _inputs_first(own)), stage]
    return list({id(each): each for each in ordered}.values())


def uses_per_pass(stage: Any, *, is_cut: bool = False) -> dict[int, float]:
    """Returns, by the id of each shuffle below `stage`, the passes that it makes in one later pass of `stage`.

    The number is NaN under an endless `repeat`, and 0 under a cache that the first pass fills.
    """
    kind = compat.stage_kind(stage)
    uses = collections.Counter({id(stage): 1} if stages.reshuffles(stage) else {})
    factor: float = int(is_cut) if kind == "Cache" else 1
    if kind == "Repeat":
        repeats = int(compat.stage_arguments(stage)["count"])
        factor = np.nan if repeats < 0 else repeats
        # TensorFlow begins one pass more than it reads, unless it fuses the `repeat` with a shuffle.
        if repeats > 1 and compat.stage_kind(compat.input_of(stage)) != "Shuffle":
            factor += 1
    for source in stages.inputs_of(stage):
        own = uses_per_pass(source, is_cut=is_cut or kind in ("Take", "TakeWhile"))
        uses.update({key: count * factor if count and factor else 0 for key, count in own.items()})
    return dict(uses)


class Shuffles:
    """The stages of one pipeline that reshuffle in each pass. Lists of counts are in the order of `stages`."""

    def __init__(self, dataset: Any) -> None:
        self.stages = [stage for stage in stages.below(dataset) if stages.reshuffles(stage)]
        uses = uses_per_pass(stages.unwrapped(dataset))
        self._uses = [uses[id(stage)] for stage in self.stages]

    def counts(self) -> list[int]:
        """Returns how many passes each shuffle has made. Nothing may be reading the pipeline meanwhile."""
        return [self._count(stage, vars(stage).get(_PASSES_LEFT, 0)) for stage in self.stages]

    def _count(self, stage: Any, guess: int) -> int:
        if compat.stage_kind(stage) == "Shuffle" and not 0 < (compat.stage_size(stage) or 0) <= _LARGEST_READ:
            return guess
        probe = stages.probe(stage)
        count = stages.passes_seen_by(probe) - 1
        stages.set_passes(stage, count, probe)
        return count

    def after(self, counts: list[int], passes: int, *, has_read: bool) -> list[int]:
        """Returns the counts `passes` passes later. `has_read` says that the pipeline has just made those passes."""
        later = [
            c + passes * int(_MANY if np.isnan(n) else n) for c, n in zip(counts, self._uses, strict=True)
        ]
        each = zip(self.stages, later, self._uses, strict=True)
        return [
            self._count(stage, count) if has_read and np.isnan(uses) else count for stage, count, uses in each
        ]

    def set_between_passes(self, counts: list[int]) -> None:
        """Sets the counts of a pipeline that may not be read next."""
        for stage, count in zip(self.stages, counts, strict=False):
            stages.set_passes(stage, count)
            vars(stage)[_PASSES_LEFT] = count

    def set(self, counts: list[int]) -> None:
        after_the_pass = self.after(counts, 1, has_read=False)
        for stage, count, left in zip(self.stages, counts, after_the_pass, strict=True):
            stages.set_passes(stage, count)
            vars(stage)[_PASSES_LEFT] = left
