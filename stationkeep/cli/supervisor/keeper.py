"""A program that stands between the supervisor and one command, and ends every process that the command leaves.

It is a process of its own so that it outlives a supervisor that is killed. Its arguments are the descriptor of a pipe
from the supervisor, the start's temporary directory, and the command. A byte on the pipe means to kill the command now,
and the pipe's end means that the supervisor is gone. It exits with the command's status, as a shell would give it.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys

import psutil

# How long a process has to save and exit after SIGTERM. Slurm and Kubernetes allow as much by default.
GRACE_SECONDS = 30.0
# The signals that end a job. A scheduler may send them to each of its processes.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_CANNOT_EXECUTE = 126
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def shell_status(code: int) -> int:
    """Turns the negative code of a death by a signal into 128 plus that signal."""
    return 128 - code if code < 0 else code


def send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _end_descendants(grace: float) -> None:
    own = psutil.Process()
    if grace:
        left = own.children(recursive=True)
        send(left, signal.SIGTERM)
        send(left, signal.SIGCONT)
        psutil.wait_procs(left, grace)
    # Those that are gone have let go of the run's lock and of the GPU, which the next start needs.
    while left := own.children(recursive=True):
        send(left, signal.SIGKILL)
        if not psutil.wait_procs(left, GRACE_SECONDS)[0]:
            return  # They are stuck in the kernel.


def _keep(lifeline: int, directory: str, command: list[str]) -> int:
    os.set_inheritable(lifeline, False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans and daemons stay among this process's descendants.
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # The command would inherit SIG_IGN.
    try:
        child = subprocess.Popen(
            command, close_fds=False, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        )
    except OSError as error:
        print(f"stationkeep: {error}", file=sys.stderr)
        return _CANNOT_EXECUTE
    while not select.select([lifeline], [], [], 0.1)[0]:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child.pid:
                child.returncode = os.waitstatus_to_exitcode(ended[1])
                _end_descendants(GRACE_SECONDS)
                return shell_status(child.returncode)
    if os.read(lifeline, 1):
        _end_descendants(0)
    else:
        _end_descendants(GRACE_SECONDS)
        shutil.rmtree(directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # This process, and off Linux the orphans that it could not see.
    return shell_status(-signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(_keep(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
