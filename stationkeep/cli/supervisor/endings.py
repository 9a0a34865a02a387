"""Names the cause of a command's end, from its exit status and from what it has told."""

import dataclasses
import signal

from stationkeep.cli.supervisor.worker import Worker

# By convention, this status asks a scheduler to try again.
TRY_AGAIN = 75
_SIGNALS = {128 + number: number for number in signal.Signals}
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGTRAP", "SIGSYS")


@dataclasses.dataclass(frozen=True)
class Ending:
    """How a start has ended.

    Attributes:
        cause: "finished", "paused", "final", or the `cause` of a `restart` event.
    """

    cause: str
    reason: str
    status: int


def has_failed(worker: Worker) -> bool:
    """Returns whether the command has ended badly. A shell script may exit with 0 after its training has died."""
    return worker.status is not None and (worker.status != 0 or worker.is_training)


def died_suddenly(worker: Worker) -> bool:
    return worker.status in _SIGNALS or worker.is_training


def ending_of(failed: list[Worker], outcomes: list[str], *, is_a_team: bool) -> Ending:
    """Returns the ending of a start that did not hang.

    Args:
        failed: The workers that have failed, in that order.
        outcomes: How the last training call on each run has ended.
    """
    status = (failed[0].status or 1) if failed else 0
    if failed and died_suddenly(failed[0]):
        culprit = failed[0]
        cause, reason = _sudden_cause(culprit)
    elif "paused" in outcomes:
        return Ending("paused", "the run has paused", status or TRY_AGAIN)
    elif failed:
        # The first to exit may only have heard of another's error.
        culprit = min(
            failed, key=lambda worker: {"final": 0, "peer": 2}.get(worker.failure.get("nature", ""), 1)
        )
        nature, reason = culprit.failure.get("nature"), culprit.failure.get("error", f"exited with {status}")
        cause = nature if nature in ("final", "out_of_memory") else "error"
    elif "preempted" in outcomes:
        return Ending("killed", "a signal ended the run early", TRY_AGAIN)
    else:
        return Ending("finished", "the run is finished", 0)
    return Ending(cause, f"worker {culprit.index}: {reason}" if is_a_team else reason, status)


def _sudden_cause(worker: Worker) -> tuple[str, str]:
    if worker.failure.get("kind") == "stalled":
        return "stalled", f"the watchdog saw a stall in the phase {worker.failure['phase']!r}"
    if (number := _SIGNALS.get(worker.status or 0)) is None:
        return "error", f"exited with {worker.status} in the middle of training"
    if number.name in _CRASHES:
        return "crashed", f"crashed with {number.name}"
    hint = ", as when memory runs out" if number == signal.SIGKILL else ""
    return "killed", f"killed by {number.name}{hint}"
