"""The example's script, with real signals. `scontrol` is a stand-in that notes its arguments."""

import os
import pathlib
import signal
import subprocess
import sys
import time

from tests import toy

ROOT = pathlib.Path(__file__).parent.parent


def test_it_requeues_on_the_notice_and_the_time_limit_but_not_when_cancelled(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    run, path = tmp_path / "run", f"{tmp_path}:{os.environ['PATH']}"

    def job(number=None, **more):
        environment = {**os.environ, "PATH": path, "PYTHON": sys.executable, "SLURM_JOB_ID": "42", **more}
        command = ["examples/slurm_job.sh", "--model-dir", run, "--epochs", "100000"]
        saves = lambda: len(toy.events(run, "save")) if (run / "events.jsonl").exists() else 0  # noqa: E731
        before = saves()
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL) as shell:
            while number and saves() == before and shell.poll() is None:
                time.sleep(0.1)
            if number:
                shell.send_signal(number)
        return shell.returncode

    codes = [job(signal.SIGUSR1), job(SLURM_JOB_END_TIME=str(int(time.time()))), job(signal.SIGTERM)]
    assert codes == [0, 0, 128 + signal.SIGTERM]
    assert (tmp_path / "calls").read_text() == "requeue 42\n" * 2
    ends = toy.events(run, "end")
    assert [event["outcome"] for event in ends] == ["paused", "paused", "preempted"]
    assert [event["step"] for event in toy.events(run, "restore")] == [event["step"] for event in ends[:2]]
