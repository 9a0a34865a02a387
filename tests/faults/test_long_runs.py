"""Pauses, time limits, chosen signals, errors and hangs, through every way in."""

import dataclasses
import os
import signal
import time

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from stationkeep.checkpoints.files import bundles
from tests import runners, toy
from tests.faults import children, ways
from tests.faults.harness import named
from tests.faults.ways import Script
from tests.reporting.logs import inspected

ALONE = [Script("trainer", "keras3"), Script("fit", "tf_keras"), Script("runner", "keras3")]
PAIR = [Script("trainer", "tf_keras", workers=2)]


def ends(directory):
    return [(event["outcome"], event["step"]) for event in toy.events(directory, "end")]


@named(ALONE + PAIR)
def test_a_chain_of_time_limited_processes_equals_one_run(way, tmp_path):
    """On two workers, the processes stay, and all else is built anew."""
    limited = {"actions": (*way.script.actions, "time limit"), "seconds_per_step": 0.06}
    for link in range(4):
        if way.cluster:
            way.run(tmp_path, seed=link, **limited)
        else:
            assert way.exit_codes(tmp_path, seed=link, **limited) == [0]
    outcomes, steps = zip(*ends(tmp_path), strict=True)
    assert (
        outcomes == ("paused",) * 4 and list(steps) == sorted(set(steps)) and any(step % 10 for step in steps)
    )
    way.finish(tmp_path)


@named(ALONE + PAIR)
def test_a_request_and_a_chosen_signal_pause(way, tmp_path):
    options = (("signals", (signal.SIGUSR1,)),)
    for fault in ((("train", 10), "pause"), (("step", 13), "SIGUSR1"), (("eval", 20), "pause")):
        way.run(tmp_path, faults=(fault,), options=options)
    assert ends(tmp_path) == [("paused", 10), ("paused", 14), ("paused", 20)]
    assert [event["reason"] for event in toy.events(tmp_path, "end")[:2]] == ["asked for", "received SIGUSR1"]
    way.finish(tmp_path)
    assert [event["step"] for event in toy.events(tmp_path, "eval")] == [10, 20, 30, 40]


@named(ALONE + PAIR)
def test_an_error_of_an_action_saves_the_boundary_before_it(way, tmp_path):
    for place in (("train", 20), ("eval", 30)):
        way.fails(tmp_path, "a fault", faults=((place, "raise"),))
        assert tf.train.latest_checkpoint(tmp_path).endswith(f"ckpt-{place[1]}")
    way.finish(tmp_path)
    # The chief has logged that evaluation by the time that it hears of another worker's error.
    repeated = [30] * bool(way.cluster)
    assert [event["step"] for event in toy.events(tmp_path, "eval")] == [10, 20, 30, *repeated, 40]


@named([*ALONE, Script("trainer", "tf_keras", options=(("accumulation_steps", 3),))])
@pytest.mark.filterwarnings("ignore:.*has changed since")
def test_an_error_of_the_input_saves_the_last_step(way, tmp_path):
    per_step = dict(way.script.options).get("accumulation_steps", 1)
    way.fails(tmp_path, "an unreadable record", unreadable=17 * per_step + per_step // 2)
    assert tf.train.latest_checkpoint(tmp_path).endswith("ckpt-17")
    assert way.finish(tmp_path).losses == way.unbroken.losses[1:]


def test_a_controller_that_is_called_again_gets_the_failed_batch_again(tmp_path):
    def trained(directory, failures):
        def read(index):
            if index == 17 and failures:
                raise failures.pop()
            return index

        def checked(index, batch):
            same = tf.reshape(tf.numpy_function(read, [index], tf.int64, stateful=False), []) == index
            return batch[0] * tf.cast(same, tf.float32), batch[1]

        data = toy.train_data().enumerate().map(checked)
        runner = runners.Classifier(tf_keras, toy.model(tf_keras), tf_keras.optimizers.Adam(), data)
        controller = runners.controller(runner, directory)
        if failures:
            with pytest.raises(tf.errors.OpError, match="a passing fault"):
                controller.train(30)
        controller.train(30)
        return runner.model.get_weights()

    np.testing.assert_equal(
        trained(tmp_path / "a", [OSError("a passing fault")]), trained(tmp_path / "b", [])
    )


def test_an_error_inside_a_step_or_after_a_divergence_saves_nothing(tmp_path):
    script = Script("trainer", "tf_keras", actions=("recovery",))
    assert (
        "a fault" in ways.run(dataclasses.replace(script, faults=((("step", 15), "raise"),)), tmp_path).error
    )
    data = (
        toy.train_data()
        .enumerate()
        .map(lambda i, b: (tf.debugging.check_numerics(b[0] / tf.cast(i != 17, "float32"), ""), b[1]))
    )
    added = [actions.Recovery(loss_upper_bound=-1.0, begin_step=16)]
    with pytest.raises(tf.errors.InvalidArgumentError):
        toy.trainer(tf_keras, tmp_path / "guarded", train_data=data, actions=added).fit(40)
    for directory in (tmp_path, tmp_path / "guarded"):
        assert tf.train.latest_checkpoint(directory).endswith("ckpt-10")


@named(ALONE)
def test_the_watchdog_ends_a_blocked_input(way, tmp_path, capsys):
    assert way.exit_codes(tmp_path, actions=("watchdog",), blocked=15) == [77]
    [stalled] = toy.events(tmp_path, "stalled")
    assert stalled["phase"] == "input" and any("ways.py" in stack for stack in stalled["stacks"].values())
    assert "stalled in the phase 'input'" in [
        incident["text"] for incident in inspected(capsys, tmp_path)["incidents"]
    ]


HANGS = {
    "step": {"faults": ((("step", 15), "hang"),)},
    "action Faults": {"faults": ((("eval", 10), "hang"),)},
    "save": {"failing_saves": (("ckpt-10", "hang"),)},
    "evaluation": {"options": (("cls", ways.HangsInEvaluation),)},
}


@named(ALONE[:1])
@pytest.mark.parametrize("phase", HANGS)
def test_it_names_the_phase(way, phase, tmp_path):
    assert way.exit_codes(tmp_path, actions=("watchdog",), **HANGS[phase]) == [77]
    assert toy.events(tmp_path, "stalled")[0]["phase"] == phase


def slow_but_alive(directory):
    class SlowTrace(sk.Trainer):
        def compute_loss(self, batch, training):
            time.sleep(2 * (not training))
            return super().compute_loss(batch, training)

    def slowly(x, y):
        return x, tf.ensure_shape(tf.numpy_function(lambda y: time.sleep(0.2) or y, [y], y.dtype), y.shape)

    data = {"train_data": toy.train_data().map(slowly), "eval_data": toy.eval_data().repeat(4).map(slowly)}
    toy.trainer(
        tf_keras, directory, cls=SlowTrace, steps_per_loop=99, actions=[actions.Watchdog(1.5)], **data
    ).fit(10)


def test_a_slow_trace_and_long_loops_that_advance_are_no_stall(tmp_path):
    assert children.exit_code(children.start(slow_but_alive, tmp_path)) == 0


@named(PAIR)
def test_the_watchdog_ends_a_worker_whose_peer_is_frozen(way, tmp_path):
    script = dataclasses.replace(way.script, actions=("watchdog",), faults=((("step", 15), "freeze"),))
    for task in way.cluster.tasks:
        task.send(ways.run, script, tmp_path)
    ending = way.cluster.tasks[0].result()
    way.cluster.restart()
    assert (ending.kind, ending.message) == ("exit", "77")
    assert toy.events(tmp_path, "stalled")[0]["phase"] == "step"


@named(
    [
        dataclasses.replace(PAIR[0], options=options)
        for options in ((("accumulation_steps", 2),), (("cls", ways.OwnStep),))
    ]
)
def test_accumulation_and_an_own_step_on_two_workers(way, tmp_path):
    """Against one device, so without Dropout or BatchNorm."""
    changes = {"model": "pq", "bad": (4,), "actions": ()}
    alone = ways.run(dataclasses.replace(way.script, workers=1, **changes), tmp_path / "alone")
    way.run(tmp_path / "pair", **changes, faults=((("step", 13), "SIGTERM"),))
    for ours, theirs in zip(way.run(tmp_path / "pair", **changes).weights, alone.weights, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert [event["count"] for event in toy.events(tmp_path / "pair", "skip")] == [1]


def test_the_default_margin_leaves_time_for_the_steps_and_the_save(tmp_path, monkeypatch):
    """The limit is far off, and only the measured times can bring the pause forward."""
    trainer = toy.trainer(tf_keras, tmp_path, actions=[limit := actions.TimeLimit(3600)])
    trainer.fit(10)
    quick, write = limit.run.seconds_to_pause, bundles.write
    monkeypatch.setattr(
        "stationkeep.checkpoints.files.bundles.write", lambda *given: (time.sleep(0.4), write(*given))
    )
    trainer.fit(20)
    assert limit.run.seconds_to_pause > max(quick, 3 * 1.2)
    monkeypatch.setattr(type(limit.run), "seconds_to_pause", 3600.0)
    assert trainer.fit(10**7).outcome == "paused"


def test_a_limit_that_a_replay_uses_up_still_lets_the_run_advance(tmp_path):
    def batches():
        while True:
            time.sleep(0.05)
            yield toy.arrays(8)

    def fit(steps, *added):
        return toy.trainer(tf_keras, tmp_path, train_data=batches(), actions=added).fit(steps)

    fit(20)
    result = fit(10**7, actions.TimeLimit(0.01, margin=0))
    assert result.outcome == "paused" and result.step > 20


def test_the_limit_comes_from_slurm(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    with pytest.raises(ValueError, match="needs `seconds`, since SLURM_JOB_END_TIME is not set"):
        actions.TimeLimit()
    monkeypatch.setenv("SLURM_JOB_END_TIME", "noon")
    with pytest.raises(ValueError, match="seconds since the epoch.*'noon'"):
        actions.TimeLimit()
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 600))
    assert (
        toy.trainer(tf_keras, tmp_path, actions=[actions.TimeLimit(margin=60)]).fit(10).outcome == "completed"
    )
    assert (
        toy.trainer(tf_keras, tmp_path, actions=[actions.TimeLimit(margin=600)]).fit(10**7).outcome
        == "paused"
    )


def test_no_signals_and_unfit_ones(tmp_path):
    seen, handlers = [], lambda: [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    toy.trainer(tf_keras, signals=(), actions=[lambda _: seen.append(handlers())]).fit(5)
    assert seen == [handlers()]
    for signals, text in (
        ([signal.SIGKILL], "No program can save on SIGKILL"),
        (signal.SIGUSR1, "must be a list"),
    ):
        with pytest.raises(ValueError, match=text):
            toy.trainer(tf_keras, signals=signals)


def test_a_handler_of_the_users_own_gets_the_signal_after_the_save(tmp_path):
    seen = []
    earlier = signal.signal(
        signal.SIGUSR2, lambda *_: seen.append(os.path.basename(tf.train.latest_checkpoint(tmp_path)))
    )
    try:
        added = [children.InStep(2, lambda: children.send(signal.SIGUSR2))]
        assert (
            toy.trainer(tf_keras, tmp_path, signals=[signal.SIGUSR2], actions=added).fit(9).outcome
            == "paused"
        )
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert seen == ["ckpt-3"]


@named(ALONE)
def test_checkpoints_on_a_trigger(way, tmp_path):
    way.run(tmp_path, steps=20, interval=20, actions=(), options=(("checkpoint_interval", actions.At(7)),))
    assert [event["step"] for event in toy.events(tmp_path, "save")] == [7, 20]


def test_where_the_time_went(tmp_path, capsys):
    """The sleeps are far longer than all else, and only their order is tested."""
    slow = [
        children.InStep(12, lambda: time.sleep(1)),
        toy.Once(5, lambda _: time.sleep(3)),
        toy.Once(15, toy.poison),
    ]
    for steps in (20, 30):
        toy.trainer(tf_keras, tmp_path, actions=[actions.Recovery(), *slow], progress=True).fit(steps)
    seconds = inspected(capsys, tmp_path)["seconds"]
    assert seconds["actions"] >= 3 and seconds["steps"] + seconds["redone"] >= 2 and min(seconds.values()) > 0
    toy.trainer(tf_keras, tmp_path, progress=True).fit(35)
    assert "\ntime 0:00:" in capsys.readouterr().out
