"""Real processes, real signals and a real lock."""

import contextlib
import signal

import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.checkpoints.files import bundles
from tests import toy
from tests.faults import children
from tests.faults.children import exit_code, protected, start


def ends(model_dir):
    return [(event["outcome"], event["step"]) for event in toy.events(model_dir, "end")]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 42)])
def test_a_signal_ends_the_loop_saves_and_is_passed_on(runs, number, code):
    assert exit_code(start(children.signalled_in_a_loop, runs.version, runs.copy(), number)) == code
    assert ends(runs.directory)[-1] == ("preempted", 23)
    assert toy.events(runs.directory, "signal")[0]["name"] == number.name
    resumed = runs.finish()
    runs.copy()
    assert resumed == runs.finish()


def test_a_second_ctrl_c_ends_the_process_at_once(runs):
    assert exit_code(start(children.interrupted_twice, runs.version, runs.copy())) == 130
    runs.finish()


def test_a_kill_while_writing_and_a_resume_in_a_new_process(runs):
    assert exit_code(start(children.killed_while_writing, runs.version, runs.copy())) == -signal.SIGKILL
    assert tf.train.latest_checkpoint(str(runs.directory)).endswith("ckpt-20")
    assert exit_code(start(children.finish, runs.version, runs.directory)) == 0
    toy.assert_same_state(runs.directory, runs.unbroken)
    assert not (runs.directory / "_stationkeep/staging").exists()


def test_a_second_writer_is_refused_but_not_a_reader_and_a_dead_run_blocks_nobody(runs):
    is_holding = children.PROCESSES.Event()
    holder = start(children.holding_the_lock, runs.version, runs.copy(), is_holding)
    try:
        assert is_holding.wait(120)
        with pytest.raises(RuntimeError, match="Another run is writing"):
            runs.finish()
        reader = protected(runs.keras, runs.directory, seed=5, train_data=None)
        assert (
            reader.evaluate()["validation_loss"]
            == toy.events(runs.directory, "eval")[-1]["metrics"]["validation_loss"]
        )
        assert sk.load_weights(reader.model, runs.directory) == 20
    finally:
        holder.kill()
        holder.join()
    runs.finish()


@contextlib.contextmanager
def handler_that_returns():
    received = []
    earlier = signal.signal(signal.SIGTERM, handler := lambda number, _: received.append(number))
    try:
        yield received
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_a_signal_at_any_moment_of_a_boundary_loses_nothing(keras, tmp_path, monkeypatch):
    """At the end of a loop, in an evaluation, with the averages swapped in, and in a save."""
    armed, write = set(), bundles.write

    def at(moment):
        if moment in armed:
            armed.remove(moment)
            children.send(signal.SIGTERM)

    class Diary(actions.Action):
        on = ("train", "eval")

        def __init__(self, guard):
            self.guard, self.state = guard, {"seen": []}

        def __call__(self, output):
            self.state["seen"].append([self.run.step, dict(output)])
            at(f"{self.run.phase} action {self.run.step}")

    def watched(x, y):
        with tf.control_dependencies([tf.numpy_function(lambda: at("evaluation") or True, [], tf.bool)]):
            return tf.identity(x), y

    def trainer(directory):
        added = [Diary(True), Diary(False), children.InStep(10, lambda: at("last step of a loop"))]
        return toy.trainer(keras, tmp_path / directory, actions=added, eval_data=toy.eval_data().map(watched))

    unbroken = trainer("a").fit(60, eval_interval=10)
    monkeypatch.setattr(bundles, "write", lambda prefix, tensors: (at(prefix[-7:]), write(prefix, tensors)))
    broken, stops = trainer("b"), []
    with handler_that_returns() as received:
        for moment in ["last step of a loop", "evaluation", "train action 20", "eval action 30", "ckpt-40"]:
            armed.add(moment)
            result = broken.fit(60, eval_interval=10)
            stops.append((result.outcome, result.step))
        assert broken.fit(60, eval_interval=10) == unbroken
    assert stops[:4] == [("preempted", step) for step in (10, 10, 20, 30)]
    assert stops[4][0] == "preempted"
    assert received == [signal.SIGTERM] * 5
    toy.assert_same_state(tmp_path / "a", tmp_path / "b")
