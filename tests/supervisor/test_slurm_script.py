"""The example's script, with real signals. `scontrol` is a stand-in here; under_slurm.py has the real one."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests import toy
from tests.supervisor.commands import ROOT, wait_for


@pytest.fixture
def environment(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    (tmp_path / "calls").touch()
    path = f"{tmp_path}:{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "PYTHON": sys.executable, "SLURM_JOB_ID": "42"}


def test_it_requeues_on_the_notice_and_the_time_limit_but_not_when_cancelled(environment, tmp_path):
    run = tmp_path / "run"

    def job(number=None, **more):
        command = ["examples/slurm_job.sh", "--model-dir", run, "--epochs", "100000"]
        saves = lambda: len(toy.events(run, "save")) if (run / "events.jsonl").exists() else 0  # noqa: E731
        before = saves()
        with subprocess.Popen(command, cwd=ROOT, env=environment | more, stdout=subprocess.DEVNULL) as shell:
            if number:
                wait_for(lambda: saves() > before or shell.poll() is not None)
                shell.send_signal(number)
        return shell.returncode

    codes = [job(signal.SIGUSR1), job(SLURM_JOB_END_TIME=str(int(time.time()))), job(signal.SIGTERM)]
    assert codes == [0, 0, 128 + signal.SIGTERM]
    assert (tmp_path / "calls").read_text() == "requeue 42\n" * 2
    ends = toy.events(run, "end")
    assert [event["outcome"] for event in ends] == ["preempted", "paused", "preempted"]
    assert [event["step"] for event in toy.events(run, "restore")] == [event["step"] for event in ends[:2]]


@pytest.mark.parametrize(
    ("status", "more", "calls", "code"),
    [
        (75, {"SLURM_ARRAY_JOB_ID": "42", "SLURM_ARRAY_TASK_ID": "0"}, "requeue 42_0\n", 0),
        (75, {"SLURM_RESTART_COUNT": "19"}, "requeue 42\n", 0),
        (75, {"SLURM_RESTART_COUNT": "20"}, "", 75),
        (75, {"MAX_REQUEUES": "0"}, "", 75),
        (1, {}, "", 1),
        (0, {}, "", 0),
    ],
)
def test_it_requeues_only_its_own_task_and_only_so_often(environment, tmp_path, status, more, calls, code):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\nexit {status}\n")
    python.chmod(0o755)
    ended = subprocess.run(
        "examples/slurm_job.sh", cwd=ROOT, env=environment | more | {"PYTHON": str(python)}
    )
    assert (ended.returncode, (tmp_path / "calls").read_text()) == (code, calls)
