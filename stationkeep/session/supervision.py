"""Tells `stationkeep run` how a session is doing, and logs its restarts. With no supervisor it does nothing."""

import contextlib
import hashlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator

import tensorflow as tf

from stationkeep.actions.liveness import Liveness
from stationkeep.actions.run import Run
from stationkeep.distribute.team import WorkerFailed
from stationkeep.reporting import supervisor_channel as channel
from stationkeep.session.parts import Parts
from stationkeep.session.state import Plan

# A message has to fit into one write to a pipe. The whole error is on standard error.
_LONGEST_ERROR = 300


class Supervision:
    """Reports one session's calls.

    Args:
        outcome: Returns how the training call has ended.
    """

    def __init__(self, parts: Parts, run: Run, outcome: Callable[[], str | None]) -> None:
        self._parts, self._run, self._outcome = parts, run, outcome
        self._is_on = channel.is_supervised()
        self._newest_checkpoint: int | None = None

    @property
    def _key(self) -> str | None:
        """Returns a name for the run that gives nothing of its URL away."""
        directory = self._parts.checkpointer.model_dir
        return None if directory is None else hashlib.sha256(os.fsencode(directory)).hexdigest()[:16]

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Reports a call's beginning, its progress and its end."""
        if not self._is_on:
            yield
            return
        trains = self._run.is_training
        handled = [number for number in signal.Signals if callable(signal.getsignal(number))]
        channel.tell("opened", trains=trains, handled=handled)
        outcome, ended = None, threading.Event()
        heart = threading.Thread(target=self._beat, args=(ended,), name="stationkeep-heartbeat", daemon=True)
        heart.start()
        try:
            with telling_errors():
                yield
            outcome = self._outcome() if trains else None
        finally:
            ended.set()
            heart.join()
            self.note_checkpoints()  # An error is followed by a save.
            channel.tell("closed", trains=trains, run=self._key, outcome=outcome)

    def _beat(self, ended: threading.Event) -> None:
        liveness = Liveness(self._run)
        while not ended.wait(channel.SECONDS_BETWEEN_BEATS):
            # A look that fails, as when a parameter server is away, must not silence the later ones.
            with contextlib.suppress(tf.errors.OpError):
                has_progressed = liveness.has_progressed()
                # A job that only evaluates may wait for another's checkpoints for any length of time.
                if has_progressed or (liveness.phase == "boundary" and not self._run.is_training):
                    channel.tell("alive", phase=liveness.phase)

    def begin_training(self, plan: Plan) -> None:
        """Reports where the run has resumed, and logs the restarts that have led here."""
        if not self._is_on:
            return
        parts, step = self._parts, self._parts.state.step
        channel.tell("began", run=self._key, step=step)
        if self._newest_checkpoint is None:
            self._newest_checkpoint = step
        self.note_checkpoints()  # The script may save by itself, between two calls.
        if not parts.team.is_chief:
            return
        # A script with several runs passes through the finished ones first, and they have lost nothing.
        restarts = channel.take_restarts(self._key, even_of_another_run=parts.state.has_steps_left(plan))
        times = [*(restart.lost_since(step) for restart in restarts), time.monotonic()]
        for restart, since, until in zip(restarts, times, times[1:], strict=False):
            parts.log.emit(
                "restart", cause=restart.cause, reason=restart.reason, seconds_lost=round(until - since, 3)
            )

    def note_checkpoints(self) -> None:
        """Reports the newest checkpoint, if it is later than at the last look."""
        if (before := self._newest_checkpoint) is None or not self._run.is_training:
            return
        self._newest_checkpoint = newest = max(self._run.checkpoint_steps, default=before)
        if newest > before and self._key is not None:
            channel.tell("saved", run=self._key, step=newest)


@contextlib.contextmanager
def telling_errors() -> Iterator[None]:
    """Tells the supervisor of an error that leaves the block, and whether another start could mend it."""
    try:
        yield
    except Exception as error:
        if channel.is_supervised():
            first_line = str(getattr(error, "message", error)).strip().partition("\n")[0]
            text = f"{type(error).__name__}: {first_line}"[:_LONGEST_ERROR]
            channel.tell("failed", nature=_nature_of(error), error=text)
        raise


def _nature_of(error: Exception) -> str:
    """Returns "final" for what this package has raised on purpose, such as a refusal or a divergence.

    That leaves out what it only passes on from the storage, the devices or another worker, which may recover.
    """
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    if any(isinstance(each, MemoryError | tf.errors.ResourceExhaustedError) for each in causes):
        return "out_of_memory"
    if isinstance(error, WorkerFailed):
        return "peer"
    if isinstance(error, tf.errors.OpError) or any(isinstance(each, OSError) for each in causes):
        return "other"
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    return "final" if raiser.f_globals.get("__name__", "").startswith("stationkeep.") else "other"
