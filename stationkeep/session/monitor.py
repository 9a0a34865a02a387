"""A session as other threads see it: whether it advances, and how long it would take to pause."""

import time

from stationkeep.actions.run import Activity
from stationkeep.session.parts import Parts


class Monitor:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._loop, self._phases = parts, parts.engine.loop, parts.phases
        # The pulse when the call's first training loop began, and at the first look during the present loop.
        self._first_pulse: int | None = None
        self._loop_pulse: int | None = None
        self._loop_began = 0.0
        # How far replays had come at the last look.
        self._replayed = 0
        self._seconds_per_step = 0.0

    def begin_call(self) -> None:
        self._first_pulse = None

    def begin_training_loop(self) -> None:
        if self._first_pulse is None:
            self._first_pulse, _ = self._loop.pulse()
        self.begin_loop()

    def begin_loop(self) -> None:
        self._loop_began = time.perf_counter()
        self._loop_pulse = None

    def _steps_in_loop(self, pulse: int) -> float:
        """Returns the steps since the first look at this loop, so that one which nobody watches costs no read."""
        first = self._loop_pulse  # The training thread may reset it at any moment.
        if first is None:
            first = self._loop_pulse = pulse
        return (pulse - first) / 2 / self._loop.batches_per_step

    def end_loop(self, steps: int) -> float:
        """Returns the loop's steps per second."""
        seconds = time.perf_counter() - self._loop_began
        if steps:
            self._seconds_per_step = seconds / steps
        return steps / seconds

    def activity(self) -> Activity:
        phase = self._phases.current
        pulse, replayed = self._loop.pulse()
        if pulse % 2 and phase in ("step", "evaluation"):
            phase = "input"
        # A graph is compiled ahead of its first draw, or within its first step.
        is_early = self._steps_in_loop(pulse) <= 1
        is_unseen = (phase in ("step", "evaluation") and is_early) or phase == "rollback"
        first = self._first_pulse
        has_stepped = first is not None and pulse > first
        return Activity(phase, (self._phases.changes, pulse + replayed), has_stepped, is_unseen)

    def _seconds_for_a_step(self) -> float:
        """Goes by the last loop, or by the present one if none has ended yet."""
        pulse, replayed = self._loop.pulse()
        if replayed != self._replayed:  # A replay says nothing of how long a step takes.
            self._loop_began, self._replayed = time.perf_counter(), replayed
        if self._seconds_per_step or self._phases.current != "step":
            return self._seconds_per_step
        return (time.perf_counter() - self._loop_began) / max(self._steps_in_loop(pulse), 1)

    def seconds_to_pause(self) -> float:
        """Estimates it generously, since the save may have to wait for another, and storage is uneven."""
        interruptible, longest = self._parts.engine.interruptible, self._phases.longest
        step = self._seconds_for_a_step() if "step" in interruptible else longest.get("steps", 0.0)
        evaluation = 0.0 if "evaluation" in interruptible else longest.get("evaluation", 0.0)
        save = self._parts.checkpointer.saver.seconds_to_save
        return 2 * step + evaluation + longest.get("actions", 0.0) + 3 * save
