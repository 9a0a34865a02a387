"""A script without TensorFlow, which tells the supervisor what a session would. It starts in a tenth of a second.

Its arguments are a directory for its notes, and the Python code for each start. The last is also that of later starts.
"""

import json
import os
import pathlib
import signal
import subprocess
import sys
import time

from stationkeep.reporting.supervisor_channel import take_restarts, tell

index = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index", 0)
notes = pathlib.Path(sys.argv[1])


def note(name, value):
    with (notes / f"{name}-{index}").open("a") as file:
        file.write(f"{json.dumps(value)}\n")


def train(first, *saved, run="run", handled=(signal.SIGINT, signal.SIGTERM)):
    for number in handled:
        signal.signal(number, lambda number, _: note("signals", signal.Signals(number).name))
    tell("opened", trains=True, handled=handled)
    tell("began", run=run, step=first)
    for restart in [] if index else take_restarts(run, even_of_another_run=True):
        note("restarts", [restart.cause, restart.reason])
    for step in saved:
        tell("saved", run=run, step=step)


def end(outcome, run="run"):
    tell("closed", trains=True, run=run, outcome=outcome)


def fail(nature):
    tell("failed", nature=nature, error=f"Error: {nature}")
    end(None)


def die(number=signal.SIGKILL):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def work(seconds):
    for _ in range(round(10 * seconds)):
        tell("alive", phase="step")
        time.sleep(0.1)


def work_until_signalled():
    note("ready", os.getpid())
    while not (notes / f"signals-{index}").exists():
        work(0.1)
    work(0.5)  # The save, during which a second signal would show.
    note("saved", True)


def leave_processes():
    """One in this process's group, and a daemon that has left it and lost its parent."""
    note("pids", os.getpid())
    note("pids", subprocess.Popen(["sleep", "600"]).pid)
    daemon = "sleep 600 >/dev/null 2>&1 & echo $!"
    note("pids", int(subprocess.check_output(daemon, shell=True, start_new_session=True)))


note("starts", {"time": time.time(), "config": os.environ.get("TF_CONFIG")})
start = len((notes / f"starts-{index}").read_text().splitlines()) - 1
exec(sys.argv[2:][min(start, len(sys.argv) - 3)])
