"""The example's script under a real Slurm of one node, in a network namespace that has only loopback.

`make test-slurm` runs it, as root. It needs Debian's slurmctld, slurmd, slurm-client and munge.
"""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys
import tempfile

import pytest

from tests import toy
from tests.clusters.launcher import loopback_only
from tests.supervisor.commands import ROOT, wait_for

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm():
    """Returns a function that runs one of Slurm's commands, and returns what it has printed."""
    with contextlib.ExitStack() as stack:
        prefix = stack.enter_context(loopback_only())
        assert prefix, "Slurm's daemons are started only where a network namespace can be made."
        home = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)  # The daemon of munge wants a socket that anyone can reach.
        host = socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home, host=host))
        environment = os.environ | {"SLURM_CONF": str(home / "slurm.conf"), "PYTHON": sys.executable}

        def call(*words, **more):
            words = [*prefix, *map(str, words)]
            return subprocess.check_output(words, cwd=ROOT, env=environment | more, text=True).strip()

        def serve(*words):
            daemon = stack.enter_context(subprocess.Popen([*prefix, *words], env=environment))
            stack.callback(daemon.terminate)

        # Slurm resolves addresses with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count as having IPv4.
        call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        call("mungekey", "--create", f"--keyfile={home}/munge.key-file")
        files = [f"--{name}={home}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")]
        serve("munged", "--foreground", *files)
        wait_for((home / "munge.socket").exists, 30)
        serve("slurmctld", "-D")
        serve("slurmd", "-D")
        wait_for(lambda: call("sinfo", "--noheader", "--format=%t") == "idle", 60)
        try:
            yield call
        finally:
            call("scancel", "--partition=all")
            wait_for(lambda: not call("squeue", "--noheader"), 60)


def test_one_task_of_an_array_is_requeued_alone_up_to_its_limit(slurm, tmp_path):
    def logged(task, kind):
        return toy.events(tmp_path / task, kind) if (tmp_path / task / "events.jsonl").exists() else []

    def shown(task):
        return slurm("scontrol", "show", "job", f"{job}_{task}")

    script = ["examples/slurm_job.sh", "--model-dir", tmp_path, "--epochs", 100_000]
    options = ["--parsable", "--array=0-1", f"--output={tmp_path}/%a.out"]
    job = slurm("sbatch", *options, *script, MAX_REQUEUES="1")
    wait_for(lambda: logged("0", "save") and logged("1", "save"))
    assert shown(1).startswith(f"JobId={job} ")  # The task whose own id stands for the whole array.

    slurm("scancel", "--batch", "--signal=USR1", f"{job}_1")
    wait_for(lambda: "Restarts=1" in shown(1))
    assert "Restarts=0" in shown(0) and "JobState=RUNNING" in shown(0) and not logged("0", "end")
    slurm("scancel", f"{job}_0")
    [restore] = wait_for(lambda: logged("1", "restore"))
    assert restore["step"] == logged("1", "end")[0]["step"]

    # Slurm itself gives this notice, since less time is left than the script's `--signal` asks for.
    slurm("scontrol", "update", f"JobId={job}_1", "TimeLimit=4")
    wait_for(lambda: not slurm("squeue", "--noheader"))
    assert "Restarts=1" in shown(1) and "ExitCode=75:0" in shown(1)
    assert "used up MAX_REQUEUES" in (tmp_path / "1.out").read_text()
    assert "JobState=CANCELLED" in shown(0)
    assert [[end["outcome"] for end in logged(task, "end")] for task in "01"] == [
        ["preempted"],
        ["preempted"] * 2,
    ]
