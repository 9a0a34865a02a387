"""Tells a run whose weights are ruined, though finite, from one whose loss only looks alarming.

A loss that is out of line with the run's own only raises the question. The answer is in the last healthy checkpoint:
ruined weights have grown since, and do far worse than its weights do on the same batch.
"""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from stationkeep.actions.run import Run
from stationkeep.checkpoints.objects.graph import read

_RECENT_LOOPS = 16
# A shorter run is a smoke test, which has to end as it does under `model.fit`.
_FEWEST_STEPS = 16
# A loss that has stayed out of line for this many loops, with nothing ruined, is the run's new level.
_LOOPS_IN_DOUBT = 10
# Far above a loss is this many times its size above it.
_FAR = 3.0
_GROWN, _BLOWN_UP = 1.5, 10.0
# Where no batch can be scored again, the loss has to be this many times the run's worst.
_BEYOND_DOUBT = 100.0


@dataclasses.dataclass(frozen=True)
class Ruin:
    fault: str
    healthy_step: int


def size_of(weights: Iterable[tf.Tensor]) -> list[float]:
    """Returns each weight's root mean square."""
    wide = (tf.cast(each, tf.float32) for each in weights)
    sizes = (float(tf.norm(each)) / math.sqrt(max(1, each.shape.num_elements())) for each in wide)
    return [math.inf if math.isnan(size) else size for size in sizes]


class Divergence:
    """Judges each loop's loss. Its `state` is JSON that is saved with the run, and goes back with the model."""

    def __init__(self, run: Run, state: dict[str, Any]) -> None:
        self._run, self._state = run, state
        # `boundaries` are the last two whose loss was in line. The first loop has only the `size` of the weights.
        new = {
            "losses": [],
            "worst": None,
            "boundaries": [run.step],
            "size": None,
            "doubts": 0,
            "examined": None,
        }
        state |= new | state

    def begin(self) -> None:
        if not (self._state["losses"] or self._state["size"]):
            self._state["size"] = self._largest_size()
        self._run.checkpoints.keep(self._state["boundaries"][-1] if self._state["doubts"] else None)

    def _largest_size(self) -> float | None:
        return max(size_of(map(read, self._run.checkpoints.trained_weights())), default=None)

    def look(self, loss: float, *, may_doubt: bool) -> Ruin | None:
        """Takes a loop's mean loss, and returns the ruin that it shows, if any."""
        state, ruin = self._state, None
        if may_doubt and self._is_suspect(loss):
            if self._run.step < _FEWEST_STEPS:  # The doubt stays open.
                state.update(doubts=1, examined=None)
                self._run.checkpoints.keep(state["boundaries"][-1])
                return None
            state["doubts"] += 1
            if state["doubts"] <= 2 or state["examined"] is None or loss > _above(state["examined"], 0.5):
                state["examined"], ruin = loss, self._examine(loss)
            if ruin or (state["losses"] and state["doubts"] < _LOOPS_IN_DOUBT):
                self._run.checkpoints.keep(ruin.healthy_step if ruin else state["boundaries"][-1])
                return ruin
            state["losses"] = []
        self._accept(loss)
        return None

    def _accept(self, loss: float) -> None:
        state = self._state
        state["losses"] = [*state["losses"][1 - _RECENT_LOOPS :], loss]
        state["worst"] = loss if state["worst"] is None else max(loss, state["worst"])
        state.update(boundaries=[state["boundaries"][-1], self._run.step], size=None, doubts=0, examined=None)
        self._run.checkpoints.keep(None)

    def _usual(self) -> tuple[float, float]:
        """Returns the recent loss, and the size that a rise is measured in. A loss near 0 has that of its jitter."""
        middle = statistics.median(losses := self._state["losses"])
        return middle, max(abs(middle), 2 * statistics.median(abs(loss - middle) for loss in losses))

    def _is_suspect(self, loss: float) -> bool:
        state = self._state
        if not state["losses"]:
            return state["size"] is not None and (self._largest_size() or 0) > _BLOWN_UP * state["size"]
        if state["doubts"] and state["examined"] is None:  # A network that has died has a mild loss.
            return True
        usual, scale = self._usual()
        return loss > usual + _FAR * scale or loss > max(usual + scale, state["worst"])

    def _examine(self, loss: float) -> Ruin | None:
        """Compares the weights with those of two boundaries, since an update shows only in the next loop's loss."""
        steps = self._run.checkpoint_steps
        candidates = {
            max((step for step in steps if step <= end), default=None) for end in self._state["boundaries"]
        }
        for candidate in sorted((step for step in candidates if step is not None), reverse=True):
            step, saved = self._run.checkpoints.saved_weights(candidate)
            if saved and self._is_ruined(loss, saved, growth := _growth(saved)):
                grown = f"grown {growth:.3g} times" if math.isfinite(growth) else "blown up"
                return Ruin(
                    f"the loss has leapt to {loss:.4g}, and weights have {grown} since step {step}", step
                )
            if saved and growth >= _BLOWN_UP:
                self._state["examined"] = None  # One batch has not settled it.
        return None

    def _is_ruined(self, loss: float, saved: list[tuple[tf.Variable, tf.Tensor]], growth: float) -> bool:
        # The losses of several optimizers, as in a GAN, rise and fall by design.
        if growth < (_BLOWN_UP if isinstance(self._run.optimizer, Mapping) else _GROWN):
            return False
        worst = self._state["worst"]
        if (losses := self._run.checkpoints.losses_on_last_batch(saved)) is None:
            return worst is not None and growth >= _BLOWN_UP and loss > _above(worst, _BEYOND_DOUBT)
        before, now = losses
        usual, scale = self._usual() if self._state["losses"] else (before, abs(before))
        worst = before if worst is None else worst
        is_far_worse = not now <= before + _FAR * max(abs(before), scale)
        if growth < _BLOWN_UP:
            return is_far_worse and not now <= _above(worst, 1)
        has_task_changed = before > usual + _FAR * scale
        return is_far_worse or (now > before and loss > _above(worst, 1) and not has_task_changed)


def _above(loss: float, times: float) -> float:
    return loss + times * abs(loss)


def _growth(saved: list[tuple[tf.Variable, tf.Tensor]]) -> float:
    """Returns the most that a variable has grown. One that was small, as a bias is, is measured against the rest."""
    before, now = size_of(value for _, value in saved), size_of(read(variable) for variable, _ in saved)
    counts = [value.shape.num_elements() for _, value in saved]
    overall = math.sqrt(
        sum(n * size**2 for n, size in zip(counts, before, strict=True)) / max(1, sum(counts))
    )
    return max(new / max(old, overall) if overall else math.inf for old, new in zip(before, now, strict=True))
