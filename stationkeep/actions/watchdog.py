"""Ends a process that hangs, so that `stationkeep run` or its scheduler can restart it."""

import os
import sys
import threading
import time
import traceback

from stationkeep import _checks
from stationkeep.actions.liveness import Liveness
from stationkeep.actions.run import Run
from stationkeep.actions.watching_thread import WatchingAction
from stationkeep.reporting import supervisor_channel

_SECONDS_TO_LOG = 5


class Watchdog(WatchingAction):
    """Logs a `stalled` event and ends the process with `exit_code` when nothing has progressed for `seconds`.

    The event has the `phase` (input, step, evaluation, save, or an action) and every thread's stack, which also go
    to standard error. Tracing and compiling are progress, and so is each batch of a long loop.

    ```python
    trainer.add_action(actions.Watchdog(seconds=1800))
    ```

    Args:
        seconds: How long to wait for progress. It should be longer than any one step, save or action takes.
        exit_code: The exit status, from 1 to 255. By convention, 75 asks the scheduler to try again.
    """

    def __init__(self, seconds: float, exit_code: int = 75) -> None:
        self.seconds = _checks.number("seconds", seconds, 0, ends="()")
        self.exit_code = _checks.integer("exit_code", exit_code, minimum=1)
        _checks.number("exit_code", exit_code, 1, 255)
        self._seconds_between_looks = min(1.0, self.seconds / 4)

    def build(self, run: Run) -> None:
        if run.activity.phase:  # The restore may hang too.
            self._watch()

    def _watch(self) -> None:
        self._liveness = Liveness(self.run)
        self._since = time.monotonic()
        super()._watch()

    def _look(self) -> bool:
        if self._liveness.has_progressed():
            self._since = time.monotonic()
        elif (seconds := time.monotonic() - self._since) >= self.seconds:
            self._exit(str(self._liveness.phase), seconds)
        return True

    def _exit(self, phase: str, seconds: float) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        frames = sys._current_frames().items()
        stacks = {
            f"{names.get(ident, 'thread')} ({ident})": "".join(traceback.format_stack(f))
            for ident, f in frames
        }
        text = "".join(f"\nThread {name}:\n{stack}" for name, stack in stacks.items())
        message = f"Stalled for {seconds:.0f} s in the phase {phase!r}.{text}"
        supervisor_channel.tell("stalled", phase=phase)
        reports = [
            lambda: print(message, file=sys.stderr, flush=True),
            lambda: self.run.log_event("stalled", phase=phase, seconds=seconds, stacks=stacks),
        ]
        # Each report gets a thread, since it may write to the very file system that hangs.
        for report in reports:
            thread = threading.Thread(target=report, daemon=True)
            thread.start()
            thread.join(_SECONDS_TO_LOG)
        os._exit(self.exit_code)
