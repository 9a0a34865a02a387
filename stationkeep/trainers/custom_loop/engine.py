"""A custom loop as its session sees it: its plan, and the scores that it reports."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from stationkeep._compat.layers import keras_of
from stationkeep.actions.base import Output
from stationkeep.actions.run import Rollback
from stationkeep.actions.triggers import next_multiple
from stationkeep.checkpoints.extras import Extras
from stationkeep.optimization.adapters import emas_in, showing
from stationkeep.optimization.ema import shown_average
from stationkeep.optimization.ema_config import LIVE
from stationkeep.session.engine import Engine, Watched
from stationkeep.session.state import STEPS_PER_LOOP, Plan, RunState
from stationkeep.step.protocol import Hooks
from stationkeep.trainers.custom_loop.host_loop import HostLoop
from stationkeep.trainers.custom_loop.state import PLACE, Place
from stationkeep.trainers.swaps import following_swaps

# By name, a score or a function that computes it. Under None, a dict of scores or a function that computes that.
Scores = dict[str | None, Any]


@dataclasses.dataclass
class LoopPlan(Plan):
    """Counts in epochs or in steps. The loop evaluates when it likes.

    Attributes:
        pass_end: The step at which the present pass ends, if that is known.
    """

    target: int
    place: Place
    in_epochs: bool
    pass_end: float = math.inf
    eval_steps: int | None = -1

    @property
    def last_step(self) -> int | None:  # type: ignore[override]
        return (self.place.length and self.place.length * self.target) if self.in_epochs else self.target

    def progress(self, step: int) -> int:
        return self.place.epoch if self.in_epochs else step

    def saved_progress(self, step: int, extras: Extras) -> int:
        return extras.values.get(PLACE, {}).get("epoch", 0) if self.in_epochs else step

    def loop_end(self, step: int) -> int:
        began_at = self.place.began_at or 0
        ends = (self.pass_end, math.inf if self.in_epochs else self.target)
        return int(
            min(began_at + next_multiple(step - began_at, STEPS_PER_LOOP), *(e for e in ends if e > step))
        )

    def owes_evaluation(self, state: RunState, has_data: bool | None) -> bool:
        return False


class CustomEngine(Engine):
    """Gives the eval actions what the loop has reported, and tells them which weights it has scored.

    Attributes:
        may_save: Whether a resumed run could go on exactly from the present state.
        swaps_seen: The averages that the user's code has put into the model since the last step.
    """

    interruptible = ("step",)
    loop: HostLoop

    def __init__(self, loop: HostLoop, cleanup: contextlib.ExitStack) -> None:
        self.loop, self.model, self.optimizer = loop, loop.setup.model, loop.setup.optimizer
        self.strategy, self.global_step = loop.setup.replicas.strategy, loop.setup.global_step
        self.may_save = False
        self.swaps_seen: list[str] = []
        self._scores: Scores = {}
        self._emas: list[Any] = []
        self._following = cleanup.enter_context(contextlib.ExitStack())

    def prepare_training(self, hooks: Hooks, watched: Watched) -> None:
        self.loop.prepare(hooks)
        self._emas = [each for each in emas_in(self.optimizer) if getattr(each, "has_shadow_copy", True)]
        self._following.close()
        self.swaps_seen = self._following.enter_context(following_swaps(self.optimizer))

    def obstacle_to_saving(self) -> str | None:
        return None if self.may_save else "an error has left the loop, which goes on from its last checkpoint"

    def leave_out(self, request: Rollback, culprits: list[range]) -> None:
        self.loop.position.leave_out(request.skip_batches, culprits, replay=request.replay)

    def shown_averages(self) -> list[Any]:
        return [ema for ema in self._emas if shown_average(ema) not in (None, LIVE)]

    def live_weights(self) -> contextlib.AbstractContextManager[Any]:
        return showing(self.shown_averages(), LIVE)

    def take(self, scores: Scores) -> None:
        """Takes what the next evaluation gives. Scores that are numbers are of the weights that were last shown."""
        self._scores = {
            name: value if _is_function(value) else _numbers(name, value) for name, value in scores.items()
        }
        is_known = any(map(_is_function, scores.values())) or any(map(shown_average, self._emas))
        self.scored_average = None if is_known else next(reversed(self.swaps_seen), None)

    def averaged_weights(self) -> contextlib.AbstractContextManager[Any]:
        return showing(self._emas if any(map(_is_function, self._scores.values())) else ())

    def evaluate(self, steps: int, *, interruptible: bool) -> Output:
        if not (interruptible or any(map(_is_function, self._scores.values()))):
            raise ValueError(
                "An action has to score other weights, so `loop.report` needs the function that computes a score, "
                "and not its result: `loop.report(val_loss=validate)`."
            )
        output: Output = {}
        for name, value in self._scores.items():
            if interruptible or _is_function(value):
                numbers = _numbers(name, value()) if _is_function(value) else value
                output |= numbers if name is None else {name: numbers}
        return output


def _is_function(value: Any) -> bool:
    return callable(value) and not keras_of(value, "Metric")


def _numbers(name: str | None, value: Any) -> Any:
    if name is None:
        if not isinstance(value, Mapping):
            raise TypeError(f"A score needs a name, as in `loop.report(val_loss=...)`. Received: {value!r}")
        return {str(key): _numbers(str(key), each) for key, each in value.items()}
    array = np.asarray(value.result() if keras_of(value, "Metric") else value)
    if array.dtype.kind not in "biuf" and array.dtype != tf.bfloat16.as_numpy_dtype:
        raise TypeError(f"`loop.report` takes numbers, or functions that return them. `{name}` is {value!r}")
    return array.astype(float).tolist()
