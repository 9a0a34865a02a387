"""Runs `stationkeep run` as a user does, in a process of its own."""

import contextlib
import os
import pathlib
import subprocess
import sys
import time

import psutil

ROOT = pathlib.Path(__file__).parents[2]
# Only a hang takes this long.
DEADLINE = 240


@contextlib.contextmanager
def supervising(*command, options=(), prefix=(), environment=None, **popen):
    """Yields the supervisor's process, and kills it if it outlives the block."""
    words = [
        *prefix,
        sys.executable,
        "-m",
        "stationkeep",
        "run",
        "--backoff-seconds",
        "0",
        *options,
        "--",
        *command,
    ]
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, **popen}
    with subprocess.Popen(
        list(map(str, words)), cwd=ROOT, env=os.environ | (environment or {}), text=True, **settings
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(process, seconds=DEADLINE):
    out, err = process.communicate(timeout=seconds)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def supervised(*command, seconds=DEADLINE, **arguments):
    with supervising(*command, **arguments) as process:
        return ending(process, seconds)


def wait_for(condition, seconds=DEADLINE):
    until = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < until, "It has not happened."
        time.sleep(0.05)
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
