"""Triggers, which say when an action is due."""

import bisect
import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

from stationkeep import _checks


class Every:
    """A trigger that is due on each multiple of `steps`, or at the first loop end `seconds` after it was last due.

    ```python
    trainer.add_action(print, when=actions.Every(steps=1000))
    ```

    Args:
        clock: Gives the time in seconds, so that a test need not sleep.
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        seconds: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        if (steps is None) == (seconds is None):
            raise ValueError(f"`Every` takes either `steps` or `seconds`. Received: {steps=}, {seconds=}")
        self.steps = None if steps is None else _checks.integer("steps", steps, minimum=1)
        self.seconds = None if seconds is None else _checks.number("seconds", seconds, 0, ends="()")
        self.clock = clock

    def __repr__(self) -> str:
        return f"Every(steps={self.steps})" if self.steps else f"Every(seconds={self.seconds})"


class At:
    """A trigger that is due at the given steps.

    ```python
    trainer.add_action(print, when=actions.At(100, 5000))
    ```
    """

    def __init__(self, *steps: int) -> None:
        if not steps:
            raise ValueError("`At` needs at least one step.")
        self.steps = tuple(sorted({_checks.integer("steps", step, minimum=1) for step in steps}))

    def __repr__(self) -> str:
        return f"At({', '.join(map(str, self.steps))})"


Trigger = Every | At | Callable[[dict[str, Any]], Any]
When = Trigger | Sequence[Trigger] | None


def next_multiple(step: int, interval: int) -> int:
    return step - step % interval + interval


class Cadence:
    """The triggers of one registered action. It keeps their timers, so that actions can share a trigger."""

    def __init__(self, when: When) -> None:
        triggers: list[Any]
        if when is None:
            triggers = []
        elif isinstance(when, list | tuple):
            triggers = list(when)
        else:
            triggers = [when]
        known = all(isinstance(t, Every | At) or (callable(t) and not isinstance(t, type)) for t in triggers)
        if not known or not (triggers or when is None):
            raise TypeError(
                "`when` must be `Every(...)`, `At(...)`, a predicate on the output, or a list of these. "
                f"Received: {when!r}"
            )
        self._always = when is None
        self._intervals = [t.steps for t in triggers if isinstance(t, Every) and t.steps]
        self._steps = sorted(step for t in triggers if isinstance(t, At) for step in t.steps)
        self._timers = [copy.copy(t) for t in triggers if isinstance(t, Every) and t.seconds]
        self._predicates = [t for t in triggers if callable(t)]
        self._last_due: dict[Every, float] = {}

    def start(self) -> None:
        self._last_due = {timer: timer.clock() for timer in self._timers}

    def next_step(self, step: int) -> int | None:
        """Returns the first step after `step` that a loop has to end on, or None if there is none."""
        index = bisect.bisect_right(self._steps, step)
        due = self._steps[index : index + 1] + [next_multiple(step, n) for n in self._intervals]
        return min(due, default=None)

    def may_be_due(self, step: int) -> bool:
        return bool(self._always or self._timers or self._predicates) or self.next_step(step - 1) == step

    def is_due(self, step: int, output: dict[str, Any], from_chief: Callable[[bool], bool]) -> bool:
        if self._always:
            return True
        if self._timers:
            # Every timer is checked, since the check restarts a timer that has run out.
            have_run_out = [self._has_run_out(timer) for timer in self._timers]
            if from_chief(any(have_run_out)):
                return True
        return self.next_step(step - 1) == step or any(test(output) for test in self._predicates)

    def _has_run_out(self, timer: Every) -> bool:
        now = timer.clock()
        if now - self._last_due.setdefault(timer, now) < (timer.seconds or 0):
            return False
        self._last_due[timer] = now
        return True
