"""The training loop with one set of hooks. It is traced again whenever what it was traced for has changed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import read_without_copy
from stationkeep.optimization.adapters import rate_holders_in
from stationkeep.optimization.update import all_finite
from stationkeep.step.accumulation import Accumulation
from stationkeep.step.calls import Shortcuts
from stationkeep.step.discovery import TracedStep
from stationkeep.step.drivers.xla import Compiler
from stationkeep.step.guard import GuardedStep
from stationkeep.step.protocol import NextStep, Observer, TrainResult
from stationkeep.step.train_loop import TrainLoop
from stationkeep.step.untouched.shortcuts import Untouched


@dataclasses.dataclass
class TracedLoop:
    """Puts a guarded step and its data into a `TrainLoop`. A copy with other fields makes a trace of its own.

    Attributes:
        watched: The weights that are checked at the end of each call.
        find_xla: Returns what compiles the step, or None.
    """

    traced: TracedStep
    guarded: GuardedStep
    accumulation: Accumulation | None
    untouched: Untouched
    observer: Observer
    watched: list[tf.Variable]
    find_xla: Callable[[], Compiler | None]

    def __post_init__(self) -> None:
        self._loop: TrainLoop | None = None
        self._rates = self._rate_sources()
        self._shortcuts = Shortcuts()

    def _rate_sources(self) -> list[Any]:
        return [adapter.learning_rate.source for adapter in rate_holders_in(self.traced.setup.optimizer)]

    def has_new_rates(self) -> bool:
        """Returns whether an optimizer has been given another schedule since the last trace."""
        return list(map(id, self._rate_sources())) != list(map(id, self._rates))

    def forget(self) -> None:
        self._loop = None

    def trace(self) -> TrainLoop:
        """Returns the loop, and traces it first if it is new, or has other schedules or shortcuts than before."""
        if self._loop and not self.has_new_rates() and self.untouched.still_hold(self._shortcuts):
            return self._loop
        self._loop = None
        self._rates = self._rate_sources()
        self._shortcuts = self.untouched.shortcuts()
        setup, step = self.traced.setup, self.traced.step
        with setup.replicas.strategy.scope():
            self._loop = TrainLoop(
                setup,
                setup.driver.draw_and_step(self._next_step()),
                step.reset_metrics,
                functools.partial(step.results, "train"),
                self.guarded.sums,
                self._weights_are_finite,
                pauses_at_a_skip=self.observer.on_skip is not None,
            )
        return self._loop

    def __call__(self, steps: int, *, is_new: bool) -> TrainResult:
        loop = self.trace()
        with self.untouched.stepping():
            return loop(steps, is_new=is_new)

    def _next_step(self) -> NextStep:
        driver, stream = self.traced.setup.driver, self.traced.setup.required_train_stream()
        guarded = dataclasses.replace(self.guarded, shortcuts=self._shortcuts, on_skip=self.observer.on_skip)
        xla = self.find_xla()
        if self.accumulation is not None:
            return self.accumulation.next_step(guarded, stream, driver, self.observer, xla)
        take = xla.on_batch(guarded) if xla else guarded
        use = driver.train_step(take, stream, guarded, self.traced.step.metric_variables().values())
        return functools.partial(
            stream.with_next_batch, stream.iterator, use=self.observer.watching(use), otherwise=0
        )

    def _weights_are_finite(self) -> tf.Tensor:
        """Returns whether the watched weights are finite, and False if none is watched."""
        flags = self.untouched.finite_flags()
        checks = [flags[id(weight)].value() for weight in self.watched if id(weight) in flags]
        if others := [read_without_copy(weight) for weight in self.watched if id(weight) not in flags]:
            checks.append(all_finite(others))
        return tf.reduce_all([bool(self.watched), *checks])
