"""Follows docs/tutorial.md as a reader does: saves its script, makes its edits, types its commands and presses Ctrl-C.

With TUTORIAL_PYTHON set, it uses that interpreter and the package that is installed there, and not the checkout.
"""

import json
import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys
import threading

from tests.pages import ROOT, assert_shown, fenced

INSTALLED = os.environ.get("TUTORIAL_PYTHON")
PYTHON = pathlib.Path(INSTALLED or sys.executable).absolute()
# A virtual environment's commands lie beside its interpreter.
PROGRAMS = {"python": PYTHON, "stationkeep": PYTHON.with_name("stationkeep")}


def run(command, directory, interrupt_at=None):
    """Returns the exit status and the output. It sends SIGINT once the line `interrupt_at` is printed."""
    program, *arguments = shlex.split(command)
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": "" if INSTALLED else str(ROOT)}
    # A child would inherit the ignored SIGINT of a job in the background, unlike that of a reader's shell.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([PROGRAMS[program], *arguments], cwd=directory, env=environment, **pipes)
    signal.signal(signal.SIGINT, before)
    (deadline := threading.Timer(300, process.kill)).start()
    printed = ""
    with process:
        for line in process.stdout:
            printed += line
            if line.strip() == interrupt_at:
                process.send_signal(signal.SIGINT)
    deadline.cancel()
    return process.returncode, printed


def edit(script, diff):
    lines = diff.splitlines(keepends=True)
    before, after = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert script.read_text().count(before) == 1, diff
    script.write_text(script.read_text().replace(before, after))


def events(run_directory, kind):
    lines = (run_directory / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def test_a_reader_sees_what_the_tutorial_shows(tmp_path):
    (directory := tmp_path / "digits").mkdir()
    statuses = []
    for opening, text in fenced("docs/tutorial.md"):
        if opening == 'python title="train.py"':
            (directory / "train.py").write_text(text)
        elif opening == "diff":
            edit(directory / "train.py", text)
        elif opening == "console":
            for command, shown in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", text):
                interrupted = re.search(r"(?m)^(.*)\n\^C$", shown)
                status, printed = run(command, directory, interrupted and interrupted[1])
                print(f"$ {command}\n{printed}")
                assert_shown(shown.replace("^C\n", ""), printed, tmp_path)
                statuses.append(status)
    assert statuses == [-signal.SIGINT, 0, 0, 1, 0, 0, 0, 0]

    second = directory / "runs/digits"
    first = second / "set_aside/1"
    [stop, end], [restore] = events(first, "end"), events(first, "restore")
    assert (stop["outcome"], end["outcome"]) == ("preempted", "completed")
    assert 0 < restore["step"] == stop["step"] < end["step"]
    assert {tuple(event["array_rows"]) for event in events(first, "diagnosis")} == {(1234,)}
    assert not events(second, "skip")
    accuracies = [event["metrics"]["accuracy"] for event in events(second, "eval")]
    assert sum(accuracy > 0.9 for accuracy in accuracies) == 3 and accuracies[-1] > 0.9
    assert (directory / "report.html").stat().st_size and (directory / "digits.keras").stat().st_size
