"""One running copy of the command: its processes, and what they have told of themselves."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import Any

import psutil

from stationkeep.cli.supervisor import keeper
from stationkeep.reporting import supervisor_channel as channel

_SECONDS_BETWEEN_CPU_READINGS = 1.0


class Worker:
    """Starts the command under a keeper, in a session of its own, so that Ctrl-C reaches it once and not twice.

    Attributes:
        status: The command's exit status, once all of its processes are gone.
        active_at: The supervisor's clock at the last sign of progress.
        failure: The `failed` or `stalled` message. It is empty once training has begun again.
        phase: What it was last doing, if that was inside a call.
    """

    def __init__(self, index: int, command: list[str], environment: dict[str, str], directory: str) -> None:
        self.index = index
        self.status: int | None = None
        self.active_at = 0.0
        self.failure: dict[str, Any] = {}
        self.phase: str | None = None
        # Each open call's process, and whether the call trains.
        self._open_calls: list[tuple[int, bool]] = []
        # The signals that each process had handlers for, at its last call.
        self._handled: dict[int, list[int]] = {}
        # The processes that have had the signal to stop, since they last began to train.
        self._signalled: set[int] = set()
        self._cpu_seconds = self._cpu_read_at = 0.0
        pipe = os.path.join(directory, f"worker-{index}")
        self._listener = channel.Listener(pipe)
        theirs, self._lifeline = os.pipe()
        os.set_inheritable(theirs, True)
        # By its path, since `-m` would let the files in the user's directory hide the standard library's.
        self._keeper = subprocess.Popen(
            [sys.executable, keeper.__file__, str(theirs), directory, *command],
            env=environment | {channel.VARIABLE: pipe},
            close_fds=False,
            start_new_session=True,
        )
        os.close(theirs)

    @property
    def is_training(self) -> bool:
        """Returns whether a training call is open, or was when its process died."""
        return any(trains for _, trains in self._open_calls)

    def poll(self, clock: float) -> list[dict[str, Any]]:
        """Notes whether the command has ended, and returns its new messages."""
        if self.status is None and (code := self._keeper.poll()) is not None:
            self.status = keeper.shell_status(code)
            with contextlib.suppress(OSError):  # Someone may have killed the keeper itself.
                os.killpg(self._keeper.pid, signal.SIGKILL)
        messages = self._listener.messages()
        for message in messages:
            self.active_at = clock
            self._take(message)
        return messages

    def _take(self, message: dict[str, Any]) -> None:
        pid = message["pid"]
        match message["kind"]:
            case "opened":
                self._open_calls.append((pid, message["trains"]))
                self._handled[pid] = message["handled"]
                if message["trains"]:
                    self._signalled.discard(pid)
            case "closed" if (call := (pid, message["trains"])) in self._open_calls:
                self._open_calls.remove(call)
                self.phase = None
            case "alive":
                self.phase = message["phase"]
            case "began":
                self.failure = {}
            case "failed" | "stalled":
                self.failure = message

    def note_computing(self, clock: float, least_seconds: float) -> None:
        """Takes each `least_seconds` of CPU time for progress outside a call, where the script tells nothing."""
        if time.monotonic() - self._cpu_read_at < _SECONDS_BETWEEN_CPU_READINGS:
            return
        self._cpu_read_at = time.monotonic()
        if any(psutil.pid_exists(pid) for pid, _ in self._open_calls):
            return
        used = 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:4])  # With that of its children that have ended.
        if abs(used - self._cpu_seconds) >= least_seconds:
            self._cpu_seconds, self.active_at = used, clock

    def processes(self) -> list[psutil.Process]:
        if self.status is None:
            with contextlib.suppress(psutil.Error):
                return psutil.Process(self._keeper.pid).children(recursive=True)
        return []

    def ask_to_stop(self, number: int, *, again: bool) -> None:
        """Passes a signal on to those that have not had it, or `again` to all. Call it until the command has ended.

        While a process that trains is alive, only that gets it. Its helpers have to live until it has saved, and a
        launcher around it would pass on a second Ctrl-C, which ends a run unsaved.
        """
        if again:
            self._signalled.clear()
        processes = self.processes()
        for process in [each for each in processes if each.pid in self._handled] or processes:
            if (pid := process.pid) not in self._signalled:
                self._signalled.add(pid)
                is_handled = (pid, True) in self._open_calls and number in self._handled[pid]
                # A script saves on SIGTERM without having been told of the scheduler's own signal.
                keeper.send([process], number if is_handled or number == signal.SIGINT else signal.SIGTERM)

    def kill(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, b"\0")

    def close(self) -> None:
        """Waits until the keeper has ended whatever still runs."""
        os.close(self._lifeline)
        self._keeper.wait()
        self._listener.close()
