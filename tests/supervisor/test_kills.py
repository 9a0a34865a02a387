"""Real training under `stationkeep run`, killed and crashed at random, against a run that nothing broke.

`make kills` shares KILLS faults among all the cases. Without it, the first case gets two.
"""

import json
import os
import random
import sys

import pytest

from tests import toy
from tests.clusters.launcher import loopback_only
from tests.faults.harness import state_in
from tests.supervisor.commands import DEADLINE, supervised
from tests.supervisor.job import LEEWAY

CASES = ["fit-keras3", "fit-tf_keras", "trainer-keras3", "trainer-tf_keras", "runner-tf_keras"]
CAUSES = {"kill": "killed", "terminate": "killed", "segfault": "crashed", "abort": "crashed"}
KILLS = int(os.environ.get("KILLS", 0))
SEED = os.environ.get("SEED", "0")
LONGEST_START = 4


def train(directory, script, faults=(), **arguments):
    plan = directory.with_suffix(".json")
    plan.write_text(json.dumps({"directory": str(directory), "script": script, "faults": list(faults)}))
    command = [sys.executable, "-m", "tests.supervisor.job", plan]
    return supervised(*command, seconds=DEADLINE * (1 + len(faults)), **arguments)


def assert_survives(tmp_path, script, faults, **arguments):
    """Returns the `restart` events."""
    script["steps"] = 10 * (len(faults) * (LONGEST_START + LEEWAY) + 1)
    for name, own in (("broken", faults), ("unbroken", ())):
        ended = train(tmp_path / name, script, own, **arguments)
        assert ended.returncode == 0, ended.stderr[-4000:]
    toy.assert_same_state(state_in(tmp_path / "broken"), state_in(tmp_path / "unbroken"))
    assert toy.events(tmp_path / "broken", "end")[-1]["step"] == script["steps"]
    return toy.events(tmp_path / "broken", "restart")


def random_faults(draw, count):
    """Some strike while the script starts up, but never two in a row, so that the run does progress."""
    after = 0
    for _ in range(count):
        after = 0 if after and draw.random() < 0.25 else draw.randint(3, LONGEST_START)
        delay = draw.uniform(0, 0.1 if after else 5)
        yield {"name": draw.choice(list(CAUSES)), "after": after, "delay": delay}


@pytest.mark.parametrize("case", CASES if KILLS else CASES[:1])
def test_random_kills_and_crashes_end_as_an_unbroken_run(case, tmp_path):
    faults = list(random_faults(random.Random(SEED + case), -(-KILLS // len(CASES)) or 2))
    script = dict(zip(("way", "version"), case.split("-"), strict=True))
    restarts = assert_survives(tmp_path, script, faults)
    assert [each["cause"] for each in restarts] == [CAUSES[fault["name"]] for fault in faults]
    times = [each["time"] for each in (toy.events(tmp_path / "broken", "start")[0], restarts[-1])]
    assert 0 < sum(each["seconds_lost"] for each in restarts) < times[1] - times[0]


def test_two_workers_restart_together(tmp_path):
    script, faults = (
        {"way": "trainer", "version": "tf_keras", "actions": []},
        [{"name": "kill", "after": 3, "delay": 0}],
    )
    with loopback_only() as prefix:
        [restart] = assert_survives(tmp_path, script, faults, prefix=prefix, options=["--workers", 2])
    assert restart["reason"].startswith("worker 1: killed by SIGKILL")


@pytest.mark.skipif(
    not KILLS, reason="The stand-in has these cases. `make kills` runs them with real training."
)
def test_a_stall_and_a_freeze_are_restarted_and_a_refusal_is_not(tmp_path):
    script = {"way": "trainer", "version": "tf_keras"}
    faults = [{"name": name, "after": 3, "delay": 0} for name in ("stall", "freeze")]
    restarts = assert_survives(tmp_path, script, faults, options=["--hang-seconds", 15])
    assert [each["cause"] for each in restarts] == ["stalled", "hung"]
    refused = train(tmp_path / "broken", script | {"optimizer": "plain"})
    assert refused.returncode == 1 and "Restarting" not in refused.stderr
    assert "would end in the same way: ValueError" in refused.stderr


@pytest.mark.skipif(not KILLS, reason="The stand-in has this case. `make kills` runs it with real training.")
def test_two_workers_give_up_at_a_refusal(tmp_path):
    script = {"way": "trainer", "version": "tf_keras", "actions": [], "steps": 10}
    with loopback_only() as prefix:
        arguments = {"prefix": prefix, "options": ["--workers", 2]}
        assert train(tmp_path / "run", script, **arguments).returncode == 0
        refused = train(tmp_path / "run", script | {"optimizer": "plain"}, **arguments)
    assert refused.returncode == 1 and "Restarting" not in refused.stderr
