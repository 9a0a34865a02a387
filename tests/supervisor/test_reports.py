"""What a real session tells its supervisor and writes into its log, through every way in."""

import dataclasses
import time

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions, cli
from stationkeep.reporting import supervisor_channel as channel
from tests import runners, toy
from tests.faults import ways
from tests.reporting.logs import event, inspected, write_run


@pytest.fixture
def heard(tmp_path_factory, monkeypatch):
    """Returns the messages since its last call, without the heartbeats. Its `directory` is that of the pipe."""
    directory = tmp_path_factory.mktemp("channel")
    monkeypatch.setenv(channel.VARIABLE, str(directory / "pipe"))
    listener = channel.Listener(str(directory / "pipe"))

    def heard(*kinds):
        return [message for message in listener.messages() if message["kind"] in kinds]

    heard.directory = str(directory)
    yield heard
    listener.close()


def brief(messages):
    return [(each["kind"], each.get("step", each.get("outcome", each.get("nature")))) for each in messages]


@pytest.mark.parametrize("way", ways.WAYS)
def test_a_way_in_tells_its_progress_logs_a_restart_and_tells_a_refusal(way, heard, tmp_path):
    script = ways.Script(way, "tf_keras", steps=20, actions=(), evaluates=False)
    now = time.monotonic()
    restarts = [
        ("killed", "by someone", "other", [(0, now - 500)]),
        ("error", "of some kind", None, [(0, now - 200)]),
    ]
    channel.write_restarts(heard.directory, [channel.Restart(*each) for each in restarts])
    assert ways.run(script, tmp_path).error is None
    told = brief(heard("began", "saved", "failed", "closed"))
    assert told == [("began", 0), ("saved", 10), ("saved", 20), ("closed", "completed")]
    first, second = toy.events(tmp_path, "restart")
    assert (first["cause"], first["reason"], first["seconds_lost"]) == ("killed", "by someone", 300)
    assert second["cause"] == "error" and 200 < second["seconds_lost"] < 200 + time.monotonic() - now
    assert channel.take_restarts(None, even_of_another_run=True) == []

    assert "ValueError" in ways.run(dataclasses.replace(script, optimizer="plain"), tmp_path).error
    assert brief(heard("began", "failed"))[-1:] == [("failed", "final")]


def test_a_plain_controller_tells_of_saves_that_the_script_makes_between_calls(heard, tmp_path):
    runner = runners.Classifier(tf_keras, toy.model(tf_keras), tf_keras.optimizers.SGD(), toy.train_data())
    controller = runners.controller(runner, tmp_path, cls=sk.Controller, interval=None, steps_per_loop=5)
    for steps in (5, 10):
        controller.train(steps)
        controller.save_checkpoint()
    assert brief(heard("began", "saved")) == [("began", 0), ("began", 5), ("saved", 5)]


def test_only_errors_that_another_start_cannot_mend_are_final(heard, tmp_path):
    def raising(error):
        def do(run):
            raise error

        return do

    class Next(sk.Action):
        changes_training = False

        def __call__(self, output):
            faults.pop(0)[0](self.run)

    faults = [
        (raising(ValueError("the user's own")), "other"),
        (lambda run: np.empty(1 << 60, np.uint8), "out_of_memory"),
        (lambda run: tf.zeros([1 << 30, 1 << 25]).numpy(), "out_of_memory"),
        (lambda run: sk.load_weights(run.model, tmp_path / "not mounted"), "other"),
        (toy.poison_output, "final"),
    ]
    trainer = toy.trainer(tf_keras, tmp_path, actions=[actions.Recovery(max_trials=0), Next()])
    for _, nature in list(faults):
        with pytest.raises(Exception) as raised:
            trainer.fit(40)
        [failure] = heard("failed")
        assert failure["nature"] == nature and failure["error"].startswith(type(raised.value).__name__)
    assert "Training diverged" in failure["error"]


def test_the_heart_beats_only_while_the_run_progresses_and_the_interrupted_run_logs_the_restart(
    heard, tmp_path
):
    def hang(run):
        time.sleep(3 * channel.SECONDS_BETWEEN_BEATS)
        beats.append(heard("alive"))
        time.sleep(3 * channel.SECONDS_BETWEEN_BEATS)
        beats.append(heard("alive"))

    beats, trainer = [], toy.trainer(tf_keras, tmp_path)
    trainer.add_action(toy.Once(5, hang))
    trainer.fit(10)
    assert beats[0][-1]["phase"] == "action Once" and beats[1] == []
    run, now = heard("closed")[-1]["run"], time.monotonic()
    reached = [(0, now - 900), (10, now - 600), (20, now - 300)]
    for interrupted, count in (("another", 0), (run, 1)):
        channel.write_restarts(heard.directory, [channel.Restart("killed", "", interrupted, reached)])
        trainer.fit(10)
        assert len(toy.events(tmp_path, "restart")) == count
    assert 600 < toy.events(tmp_path, "restart")[0]["seconds_lost"] < 900


def test_a_run_at_a_url_logs_its_restart_and_the_commands_read_it(heard, tmp_path, capsys):
    url = f"ram://{tmp_path.name}/run"
    channel.write_restarts(heard.directory, [channel.Restart("hung", "why", None, [(0, time.monotonic())])])
    toy.trainer(tf_keras, url).fit(10)
    assert "ram" not in str(heard("began", "saved", "closed"))
    assert [each["kind"] for each in inspected(capsys, url, "--verify")["incidents"]] == ["restart"]
    assert cli.main(["explain", url]) == cli.main(["fork", url, f"{url}-fork"]) == 0
    assert cli.main(["report", url, f"{url}-fork", "-o", f"{url}.html"]) == 0
    assert "1 restart" in tf.io.gfile.GFile(f"{url}.html").read()


def test_inspect_and_the_report_show_restarts_and_leave_a_users_events_of_that_name_alone(tmp_path, capsys):
    restarts = [
        event("restart", 10, cause="crashed", reason="crashed with SIGSEGV", seconds_lost=61.2),
        event("restart", 10, cause="error", reason="KeyError: <b>\x1b[2J", seconds_lost=4),
        event("restart", 10, of="the schedule"),
        event("restart", 10, seconds_lost="Infinity"),
    ]
    run = write_run(tmp_path / "run", [event("start", 10), *restarts, event("end", 20, outcome="completed")])
    assert [each["text"] for each in inspected(capsys, run)["incidents"]] == [
        "restarted, with 0:01:01 lost: crashed with SIGSEGV",
        "restarted, with 0:00:04 lost: KeyError: <b>\\x1b[2J",
    ]
    assert (
        cli.main(["inspect", str(run)])
        == cli.main(["report", str(run), "-o", str(tmp_path / "run.html")])
        == 0
    )
    page = (tmp_path / "run.html").read_text()
    for shown in (capsys.readouterr().out, page):
        assert "2 restarts (0:01:05 lost)" in shown and "crashed with SIGSEGV" in shown
    assert "KeyError: &lt;b&gt;" in page and "Your own events: 2" in page
