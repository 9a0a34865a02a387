"""A session as other threads see it: whether it advances, and how long it would take to pause."""

import time

from stationkeep.actions.run import Activity
from stationkeep.session.phases import Phases
from stationkeep.step.protocol import Engine


class Monitor:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.phases = engine, Phases()
        # The pulse as the call's first training loop began.
        self._first_pulse: int | None = None
        # When the loop under way began; how far replays had come at the last look; and its pulse at the first.
        self._began, self._replayed = 0.0, 0
        self._loop_pulse: int | None = None
        self._seconds_per_step = 0.0

    def begin_call(self) -> None:
        self._first_pulse = None

    def begin_training_loop(self) -> None:
        if self._first_pulse is None:
            self._first_pulse = self._engine.pulse()
        self.begin_loop()

    def begin_loop(self) -> None:
        self._began, self._loop_pulse = time.perf_counter(), None

    def _beats_in_loop(self, pulse: int) -> int:
        """Since the first look, so that a loop which nobody watches costs no read."""
        first = self._loop_pulse = pulse if (known := self._loop_pulse) is None else known
        return pulse - first

    def end_loop(self, steps: int) -> float:
        """Returns its steps per second."""
        seconds = time.perf_counter() - self._began
        self._seconds_per_step = seconds / steps if steps else self._seconds_per_step
        return steps / seconds

    def activity(self) -> Activity:
        engine, phase, pulse = self._engine, self.phases.current, self._engine.pulse()
        if engine.is_guarded and pulse % 2 and phase in ("step", "evaluation"):
            phase = "input"
        # A graph is compiled ahead of its first draw, or within its first step.
        is_early = self._beats_in_loop(pulse) <= 2 * engine.batches_per_step
        is_unseen = (phase in ("step", "evaluation") and is_early) or phase == "rollback"
        has_stepped = (first := self._first_pulse) is not None and pulse > first
        return Activity(phase, (self.phases.changes, pulse + engine.replayed()), has_stepped, is_unseen)

    def seconds_to_pause(self, seconds_to_save: float) -> float:
        """The save may have to wait for another, and storage is uneven."""
        engine, longest, step = self._engine, self.phases.longest, self._seconds_per_step
        if (replayed := engine.replayed()) != self._replayed:  # It says nothing of how long a step takes.
            self._began, self._replayed = time.perf_counter(), replayed
        if not engine.is_guarded:  # Its loop has to end first.
            step = longest.get("steps", 0.0)
        elif self.phases.current == "step" and not step:
            steps = self._beats_in_loop(engine.pulse()) / 2 / engine.batches_per_step
            step = (time.perf_counter() - self._began) / max(steps, 1)
        evaluation = 0.0 if engine.interrupts_evaluations else longest.get("evaluation", 0.0)
        return 2 * step + evaluation + longest.get("actions", 0.0) + 3 * seconds_to_save
