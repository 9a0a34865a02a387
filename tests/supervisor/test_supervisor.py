"""The supervisor's rules, with real processes and signals around a stand-in for the training script."""

import json
import os
import pty
import shlex
import signal
import sys
import time

import psutil
import pytest

from tests.supervisor.commands import ending, is_alive, supervised, supervising, wait_for

FINISH = "train(90, 100); end('completed')"
HANGS_SOON = ("--hang-seconds", 2)
PAIR = ("--workers", 2)


class Script:
    def __init__(self, directory):
        self.directory = directory

    def __call__(self, *starts):
        return [sys.executable, "-m", "tests.supervisor.stand_in", str(self.directory), *starts]

    def notes(self, name, worker=0):
        path = self.directory / f"{name}-{worker}"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    @property
    def starts(self):
        return len(self.notes("starts"))


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def test_words_input_and_output_pass_through_and_no_shell_sees_them(tmp_path):
    words = ["two words", f"$(touch {tmp_path}/touched)", "*", "--workers", "--", "-h", ""]
    program = "import sys; print(sys.argv[1:]); print(input(), file=sys.stderr)"
    (typed := tmp_path / "typed").write_text("typed\n")
    with typed.open() as stdin:
        ended = supervised(sys.executable, "-c", program, *words, stdin=stdin)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, f"{words}\n", "typed\n")
    assert not (tmp_path / "touched").exists()


def test_it_imports_no_tensorflow():
    imports = supervised("true", environment={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "stationkeep.cli.supervisor.start" in imports and "tensorflow" not in imports


@pytest.mark.parametrize(
    ("command", "arguments", "said"),
    [
        ([], {}, "Give the command"),
        (["python train.py"], {}, "No shell reads the command"),
        (["true"], {"options": ["--workers", 0]}, "`--workers` must be"),
        (["true"], {"options": PAIR, "environment": {"TF_CONFIG": "{}"}}, "is set already"),
        (["true"], {"options": ["--hang-seconds", "nan"]}, "`--hang-seconds` must be"),
        (["true"], {"options": ["--backoff-seconds", "-1"]}, "`--backoff-seconds` must be"),
    ],
)
def test_bad_arguments_are_named(command, arguments, said):
    ended = supervised(*command, **arguments)
    assert ended.returncode == 2 and said in ended.stderr


def test_it_restarts_after_each_kind_of_failure_and_names_it(script):
    failures = {
        "die()": ["killed", "killed by SIGKILL, as when memory runs out"],
        "die(signal.SIGABRT)": ["crashed", "crashed with SIGABRT"],
        "fail('out_of_memory'); sys.exit(1)": ["out_of_memory", "Error: out_of_memory"],
        "fail('other'); sys.exit(1)": ["error", "Error: other"],
        "tell('stalled', phase='input'); os._exit(75)": ["stalled", "the watchdog saw a stall in the phase 'input'"],
        "work(0.1); die(signal.SIGSTOP)": ["hung", "nothing progressed for 0:00:02 in the phase 'step'"],
        "end('preempted')": ["killed", "a signal ended the run early"],
        "os._exit(0)": ["error", "exited with 0 in the middle of training"],
        # A tuner catches one trial's divergence, and goes on.
        "fail('final'); die(signal.SIGTERM)": ["killed", "killed by SIGTERM"],
        "fail('final'); train(0, run='next'); end('completed', 'next'); sys.exit(3)": ["error", "exited with 3"],
    }  # fmt: skip
    starts = [f"train({i}, {i + 1}); {failure}" for i, failure in enumerate(failures)]
    ended = supervised(*script(*starts, FINISH), options=HANGS_SOON)
    assert ended.returncode == 0
    assert script.notes("restarts") == list(failures.values())
    assert ended.stderr.splitlines() == [
        f"stationkeep: Restarting in 0 s: {why}" for _, why in failures.values()
    ]


def test_a_restart_that_dies_before_it_trains_is_logged_by_the_next(script):
    assert supervised(*script("train(0, 10); die()", "sys.exit(4)", FINISH)).returncode == 0
    assert [cause for cause, _ in script.notes("restarts")] == ["killed", "error"]


@pytest.mark.parametrize(
    ("starts", "count", "status", "said"),
    [
        (["sys.exit(7)"], 3, 7, "never began a run with a directory"),
        (["train(0, 20); die()", "train(20); die()"], 4, 137, "saved no new checkpoint"),
        (["train(0); die()"] * 2 + ["train(0, 20); die()", "train(20); die()"], 6, 137, "saved no new checkpoint"),
        # Each dies while it writes a checkpoint, or each makes up another directory.
        (["train(20, 30 + start); die()"], 4, 137, "none resumed"),
        (["train(0, 10, run=str(start)); end('completed', str(start)); sys.exit(1)"], 4, 1, "none resumed"),
        (["train(0, 10); fail('final'); sys.exit(5)"], 1, 5, "would end in the same way: Error: final"),
    ],
)  # fmt: skip
def test_it_gives_up_with_the_commands_status_and_says_why(script, starts, count, status, said):
    ended = supervised(*script(*starts))
    assert (ended.returncode, script.starts) == (status, count)
    assert "Giving up" in (last := ended.stderr.splitlines()[-1]) and said in last


def test_checkpoints_after_a_rollback_are_progress(script):
    starts = ["train(1000, 600); die()", *(f"train({at}, {at + 50}); die()" for at in range(600, 800, 50))]
    assert supervised(*script(*starts, FINISH)).returncode == 0


def test_it_waits_longer_after_each_start_without_progress(script):
    supervised(*script("train(0, 10); die()", "train(10); die()"), options=["--backoff-seconds", 0.08])
    first, second, third, fourth = (start["time"] for start in script.notes("starts"))
    assert second - first > 0.08 and third - second > 0.4 and fourth - third > 2


@pytest.mark.parametrize("then", ["", "sys.exit(75)", "train(0, run='next'); end('completed', 'next')"])
def test_a_pause_is_not_restarted(script, then):
    ended = supervised(*script(f"train(0, 10); end('paused'); {then}"))
    assert (ended.returncode, script.starts) == (75, 1) and "has paused" in ended.stderr


def test_a_pause_that_the_script_resumes_by_itself_is_none(script):
    assert supervised(*script(f"train(0, 10); end('paused'); {FINISH}")).returncode == 0


def test_outside_training_computing_is_progress_and_waiting_is_not(script):
    busy = "until = time.time() + 3.5\nwhile time.time() < until: sum(range(100_000)); time.sleep(0.02)"
    ended = supervised(
        *script("time.sleep(600)", f"{busy}\ntrain(0); work(2.5); end('completed')"), options=HANGS_SOON
    )
    assert ended.returncode == 0
    assert script.notes("restarts") == [["hung", "nothing progressed for 0:00:02"]]


@pytest.mark.parametrize(
    ("sent", "handled", "received", "status"),
    [
        ("SIGTERM", [2, 15], "SIGTERM", 143),
        ("SIGHUP", [2, 15], "SIGTERM", 129),
        ("SIGUSR1", [2, 15], "SIGTERM", 75),
        ("SIGUSR1", [int(signal.SIGUSR1), 15], "SIGUSR1", 75),
    ],
)
def test_a_signal_reaches_every_worker_once_and_no_restart_follows(script, sent, handled, received, status):
    command = script(f"train(0, handled={handled}); work_until_signalled(); end('preempted'); die(15)")
    with supervising(*command, options=PAIR) as process:
        wait_for(lambda: script.notes("ready") and script.notes("ready", 1))
        process.send_signal(signal.Signals[sent])
        assert (ending(process).returncode, script.starts) == (status, 1)
    assert [script.notes(name, worker) for worker in (0, 1) for name in ("signals", "saved")] == [
        [received],
        [True],
    ] * 2


def test_a_signal_passes_a_shell_script_which_then_goes_no_further(script):
    inner = shlex.join(script("train(0); work_until_signalled(); end('preempted')"))
    with supervising("sh", "-c", f"{inner}; sleep 600") as process:
        wait_for(lambda: script.notes("ready"))
        process.terminate()
        assert ending(process).returncode == 143
    assert script.notes("saved") == [True]


def test_a_signal_ends_the_wait_before_a_restart(script):
    with supervising(*script("die()"), options=["--backoff-seconds", 600]) as process:
        assert "Restarting in 3000 s" in process.stderr.readline()
        process.terminate()
        assert (ending(process).returncode, script.starts) == (143, 1)


def test_ctrl_c_at_a_terminal_arrives_once(script):
    keyboard, terminal = pty.openpty()
    command = script("train(0); note('typed', input()); work_until_signalled(); end('preempted')")
    with supervising(*command, prefix=["setsid", "--ctty"], stdin=terminal) as process:
        os.write(keyboard, b"hello\n")
        wait_for(lambda: script.notes("ready"))
        os.write(keyboard, b"\x03")
        assert (ending(process).returncode, script.starts) == (-signal.SIGINT, 1)
    assert [script.notes(name) for name in ("typed", "signals", "saved")] == [["hello"], ["SIGINT"], [True]]
    os.close(keyboard)
    os.close(terminal)


def test_ctrl_z_suspends_the_command_too_and_is_no_hang(script):
    command = script("train(0); note('ready', os.getpid()); work(1.5); end('completed')")
    with supervising(*command, options=HANGS_SOON, preexec_fn=os.setpgrp) as process:
        [pid] = wait_for(lambda: script.notes("ready"))
        process.send_signal(signal.SIGTSTP)
        wait_for(
            lambda: {psutil.Process(each).status() for each in (pid, process.pid)} == {psutil.STATUS_STOPPED},
            20,
        )
        time.sleep(2.5)
        process.send_signal(signal.SIGCONT)
        assert (ending(process).returncode, script.starts) == (0, 1)


def test_nothing_that_a_start_has_left_lives_on(script):
    check = (
        "note('alive', [os.path.exists(f'/proc/{pid}') for pid in (notes / 'pids-0').read_text().split()])"
    )
    starts = ["leave_processes(); train(0, 10); die()", f"{check}; leave_processes()"]
    assert supervised(*script(*starts)).returncode == 0
    assert script.notes("alive") == [[False] * 3]
    assert [is_alive(pid) for pid in script.notes("pids")] == [False] * 6


def test_when_the_supervisor_is_killed_the_run_saves_and_nothing_is_left(script, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    command = script("leave_processes(); train(0); work_until_signalled()")
    with supervising(*command, environment={"TMPDIR": str(temporary)}) as process:
        wait_for(lambda: script.notes("ready"))
        pids = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
        assert set(script.notes("pids")) < set(pids) and any(temporary.iterdir())
        process.kill()
        wait_for(lambda: not any(map(is_alive, pids)), 60)
    assert script.notes("saved") == [True] and not any(temporary.iterdir())


def test_the_command_dies_even_if_its_keeper_is_killed_with_the_supervisor(script):
    with supervising(*script("train(0); work_until_signalled()")) as process:
        [pid] = wait_for(lambda: script.notes("ready"))
        [keeper] = psutil.Process(process.pid).children()
        keeper.suspend()
        process.kill()
        keeper.kill()
        wait_for(lambda: not is_alive(pid), 20)


def test_workers_get_one_cluster_and_restart_together(script):
    first = "train(0, 10)\nwhile index and not (notes / 'starts-0').exists(): work(0.1)\ndie() if index else work(600)"
    assert supervised(*script(first, FINISH), options=PAIR).returncode == 0
    assert script.notes("restarts") == [["killed", "worker 1: killed by SIGKILL, as when memory runs out"]]
    starts = list(zip(script.notes("starts", 0), script.notes("starts", 1), strict=True))
    assert len(starts) == 2
    for start in starts:
        chief, other = (json.loads(worker["config"]) for worker in start)
        assert chief["cluster"] == other["cluster"] and len(set(chief["cluster"]["worker"])) == 2
        assert [chief["task"], other["task"]] == [{"type": "worker", "index": index} for index in (0, 1)]


def test_one_workers_refusal_counts_although_another_exits_first(script):
    start = "train(0); work(0 if index else 1); fail('peer' if index else 'final'); sys.exit(1)"
    ended = supervised(*script(start), options=PAIR)
    assert (ended.returncode, script.starts) == (1, 1) and "worker 0: Error: final" in ended.stderr


def test_the_chief_may_go_on_after_the_others_have_finished(script):
    ended = supervised(*script(f"{FINISH}; time.sleep(0 if index else 1); print(index)"), options=PAIR)
    assert (ended.returncode, sorted(ended.stdout.split())) == (0, ["0", "1"])
