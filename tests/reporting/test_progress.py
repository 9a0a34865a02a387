import contextlib
import io
import os
import pty
import re
import subprocess
import sys

import pytest

from stationkeep.reporting.progress import Progress
from stationkeep.reporting.reporter import Reporter

pytestmark = pytest.mark.filterwarnings("error:Progress could not be written")

HOSTILE = "[/bold]:smile:<b>\x1b[2J\r\nstep 9: completed\x9b\u202e"
SPELLED = r"[/bold]:smile:<b>\x1b[2J\r\nstep 9: completed\x9b\u202e"


class Logged:
    def __init__(self, target, encoding="utf-8", is_kept=False):
        self.now = 0
        self.file = io.TextIOWrapper(io.BytesIO(), encoding)
        self.reporter = Reporter([Progress(self.file, is_kept=is_kept, clock=lambda: self.now)])
        self.emit = self.reporter.emit
        self.emit("start", 0, target=target)

    def lines(self):
        return self.file.buffer.getvalue().decode().splitlines()


def test_a_log_gets_a_line_every_half_minute_and_the_last_one():
    run = Logged(1000)
    for step in range(10, 701, 10):
        run.now += 1
        run.emit("train", step, metrics={"loss": 1 / step, "list": [1]}, steps_per_second=20.0)
    run.emit("end", 700, outcome="data_exhausted", reason=None)
    assert run.lines() == [
        "step 0/1000: started",
        "step 10/1000: loss 0.1; 20 steps/s, 0:00:50 left",
        "step 310/1000: loss 0.003226; 10 steps/s, 0:01:09 left",
        "step 610/1000: loss 0.001639; 10 steps/s, 0:00:39 left",
        "step 700/1000: loss 0.001429; 10 steps/s",
        "step 700/1000: data exhausted. To read it more than once, add `.repeat()` to `train_data`.",
    ]


def test_only_a_run_that_is_kept_is_said_to_resume():
    for is_kept, advice in [(True, ". This step is saved: run it again to resume."), (False, "")]:
        run = Logged(10, is_kept=is_kept)
        run.emit("end", 3, outcome="preempted", reason=None)
        assert run.lines()[-1] == f"step 3/10: preempted{advice}"


def test_each_incident_gets_a_line_at_once():
    run = Logged(None)
    run.emit("damaged", 0, path="ckpt-9", reason="truncated")
    run.emit("restore", 0, path="ckpt-0")
    run.emit("skip", 1, count=1)
    run.emit("rollback", 2, to_step=0, reason="loss is nan")
    run.emit("save", 3, path="ckpt-3")
    run.emit("warning", 3, message="already shown")
    run.emit("mine", 3, reason="private")
    run.emit("save_failed", 4, reason="disk full")
    run.emit("eval", 5, metrics={"accuracy": 0.5})
    run.emit("export", 5, path="best", action="ExportBest", metric="accuracy", value=0.5)
    run.emit("signal", 6, name="SIGTERM")
    assert run.lines()[1:] == [
        "step 0: passed over the damaged checkpoint ckpt-9: truncated",
        "step 0: resumed from ckpt-0",
        "step 1: skipped 1 step",
        "step 2: rolled back to step 0: loss is nan",
        "step 4: could not save a checkpoint: disk full",
        "step 5: evaluated: accuracy 0.5",
        "step 5: exported best (accuracy 0.5)",
        "step 6: received SIGTERM",
    ]


def test_a_flood_is_rationed_and_every_skip_is_counted():
    run = Logged(None)
    for step in range(1, 1001):
        run.emit("skip", step, count=2)
        run.emit("eval", step, metrics={"a": step})
    run.reporter.close()
    assert len(run.lines()) < 40
    assert sum(map(int, re.findall(r"skipped (\d+)", "\n".join(run.lines())))) == 2000
    assert run.lines()[-1] == "step 1000: evaluated: a 1000"


def test_users_text_stays_text_in_a_log_even_where_colour_is_forced(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    run = Logged(None, "ascii")
    run.emit("train", 1, metrics={HOSTILE: float("nan"), "é": 1}, steps_per_second=float("inf"))
    run.emit("end", 1, outcome="stopped", reason=HOSTILE)
    assert run.lines()[1:] == [rf"step 1: {SPELLED} nan, \xe9 1", f"step 1: stopped: {SPELLED}"]


RUN = f"""
from stationkeep.reporting import progress, reporter
now = 0
run = reporter.Reporter([progress.Progress(clock=lambda: now)])
run.emit("start", 0, target=2000)
for step in range(1, 1001):
    now += 0.01
    run.emit("train", step, metrics={{"loss": 1 / step, {HOSTILE!r}: 1}}, steps_per_second=100.0)
    if step == 500:
        run.emit("save_failed", step, reason={HOSTILE!r})
        print("[/mine] 1", flush=True)
run.emit("eval", 1000, metrics={{"accuracy": 0.75}})
run.emit("signal", 1000, name="SIGTERM")
run.close()
"""
LINES = [f"step 500: could not save a checkpoint: {SPELLED}", "[/mine] 1", "step 1000: received SIGTERM"]


def assert_is_the_last_bar(lines):
    assert re.fullmatch(r"step 1000/2000 [━╸╺ ]+ 100 steps/s, 0:00:10 left", lines[0])
    assert lines[1:] == [f"train loss 0.001, {SPELLED} 1", "eval  accuracy 0.75"]


def test_a_terminal_shows_one_bar_below_the_incidents():
    import pyte

    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "24", "PYTHONUTF8": "1"}
    output = b""
    with subprocess.Popen([sys.executable, "-c", RUN], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(65536):
                output += chunk
    screen = pyte.Screen(120, 24)
    pyte.ByteStream(screen).feed(output)
    lines = [line.rstrip() for line in screen.display if line.strip()]
    assert lines[:3] == LINES
    assert_is_the_last_bar(lines[3:])
    assert 10 < output.count(b"steps/s") < 40


def test_a_notebook_updates_one_output(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(env={**os.environ, "IPYTHONDIR": str(tmp_path)})
    client, messages = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        reply = client.execute_interactive(RUN, output_hook=messages.append, timeout=60)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    def contents(kind):
        return [message["content"] for message in messages if message["msg_type"] == kind]

    assert reply["content"]["status"] == "ok"
    assert "".join(content["text"] for content in contents("stream")).splitlines() == LINES
    assert len(contents("display_data")) == 1
    last = contents("update_display_data")[-1]["data"]
    assert "&lt;b&gt;" in last["text/html"] and "<b>" not in last["text/html"]
    text = re.sub(r"\x1b\[[\d;]*m", "", last["text/plain"])
    assert_is_the_last_bar([line.rstrip() for line in text.splitlines()])
