"""Two real workers. They share one pair of processes until the last tests, which destroy it."""

import contextlib
import functools
import shutil
import types

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from tests import toy
from tests.clusters import scenarios
from tests.clusters.launcher import Cluster, TaskError

both_versions = pytest.mark.parametrize("version", toy.KERAS)
FIRE = "ValueError: the disk is on fire"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs"), worker=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def unbroken(pair, tmp_path_factory):
    """For a Keras version, a run with no fault. It leaves a copy of its directory as of checkpoint 10."""

    @functools.cache
    def run(version):
        directory = tmp_path_factory.mktemp(version) / "run"
        results = pair.run(scenarios.fit, version, directory, {(0, "train", 15): "copy"})
        shutil.copytree(directory, kept := directory.with_name("unbroken"))
        return types.SimpleNamespace(results=[r for r, _ in results], kept=kept, directory=directory)

    return run


@pytest.fixture
def run(pair, unbroken, version):
    """The same run, back at step 10."""
    whole = unbroken(version)
    shutil.rmtree(whole.directory)
    shutil.copytree(f"{whole.directory}-copy", whole.directory)

    def finish_equal(plan=()):
        for result, _ in pair.run(scenarios.fit, version, whole.directory, plan):
            assert (result.outcome, result.metrics) == ("completed", whole.results[0].metrics)
        toy.assert_same_state(whole.directory, whole.kept, ignore=["Recovery"])

    return types.SimpleNamespace(
        directory=whole.directory,
        fit=functools.partial(pair.run, scenarios.fit, version, whole.directory),
        attempt=functools.partial(pair.attempt, scenarios.fit, version, whole.directory),
        finish_equal=finish_equal,
    )


def assert_told(errors, culprit, kind, text):
    assert [error.kind for error in errors] == [kind if i == culprit else "WorkerFailed" for i in (0, 1)], (
        errors
    )
    assert all(text in error.message for error in errors)
    assert f"Worker {culprit} failed with {kind}" in errors[1 - culprit].message


def tensors_in(directory):
    reader = tf.train.load_checkpoint(str(directory))
    keys = [key for key in reader.get_variable_to_shape_map() if key.endswith("VARIABLE_VALUE")]
    return {key: reader.get_tensor(key) for key in keys}


def assert_close(first, second):
    first, second = tensors_in(first), tensors_in(second)
    assert first and first.keys() == second.keys()
    for key in first:
        np.testing.assert_allclose(first[key], second[key], atol=1e-4, err_msg=key)


@pytest.mark.parametrize("long", [0, 245, 246, 5000])
def test_values_of_any_length_are_shared_in_order(pair, long):
    values = [{"é\0": [1.5, None]}, "x" * long]
    assert pair.run(scenarios.share, values) == [values, values]


def test_a_large_position_reaches_the_chief(pair):
    chief, _ = pair.run(scenarios.share_position, 100_000_001)
    assert chief == (["0/iterator", "1/iterator", "1/mean"], [True, True])


@both_versions
def test_a_run_that_moves_between_one_device_and_two_workers_matches_one_device(pair, version, tmp_path):
    alone, moved = tmp_path / "alone", tmp_path / "moved"
    one_device = scenarios.pruning_trainer(version, here := tmp_path / "here")
    one_device.fit(10, eval_interval=10)
    shutil.copytree(here, moved)
    expected = one_device.fit(50, eval_interval=10)
    here.rename(alone)
    chief, worker = pair.run(scenarios.fit_with_pruning, version, moved, [20, 40])

    assert (chief.step, chief.metrics) == (40, worker.metrics)
    assert [(event["step"], event["count"]) for event in toy.events(moved, "skip")] == [(15, 1), (30, 5)]
    assert [(event["step"], event["to_step"]) for event in toy.events(moved, "rollback")] == [(30, 20)]
    assert_close(moved / "ckpt-40", alone / "ckpt-40")
    model, reference = (toy.model(toy.KERAS[version], stateful=False) for _ in range(2))
    sk.load_weights(reference, alone, which=40, averaged=True)
    for export in ("best", "ema_checkpoints"):
        model.set_weights([np.ones_like(weight) for weight in model.get_weights()])
        tf.train.Checkpoint(model=model).read(tf.train.latest_checkpoint(moved / export)).expect_partial()
        assert np.mean(model.get_weights()[0] == 0) == 0.5
        for weight, wanted in zip(model.get_weights(), reference.get_weights(), strict=True):
            np.testing.assert_allclose(weight, wanted, atol=1e-4)

    moved.rename(here)
    assert one_device.fit(50, eval_interval=10).metrics == pytest.approx(expected.metrics, abs=1e-4)
    assert toy.events(here, "restore")[-1]["step"] == 40
    assert_close(here, alone)


def test_uneven_shards_lose_no_rows_and_the_chief_keeps_the_time_and_the_files(pair, tmp_path):
    printed = [task.stdout.stat().st_size + task.stderr.stat().st_size for task in pair.tasks]
    (result, timed, written), other = pair.run(scenarios.fit_until_the_data_ends, tmp_path)

    keras, (x, y) = toy.KERAS["keras3"], toy.arrays(23)
    model, loss = toy.model(keras, stateful=False), keras.losses.SparseCategoricalCrossentropy(True)
    for rows in ([0, 1, 2, 3, 5, 6, 7, 8], [4, 9, 10, 11, 12], range(13, 17), range(17, 21), [21, 22]):
        with tf.GradientTape() as tape:
            value = loss(y[list(rows)], model(x[list(rows)]))
        for weight, gradient in zip(model.weights, tape.gradient(value, model.weights), strict=True):
            weight.assign_sub(0.1 * gradient)
    x, y = toy.arrays(20, seed=1)
    scores = {"validation_loss": float(loss(y, model(x))), "accuracy": np.mean(np.argmax(model(x), 1) == y)}
    for each in (result, other[0]):
        assert (each.outcome, each.step) == ("data_exhausted", 5)
        assert each.metrics == pytest.approx(scores, abs=1e-5)

    assert timed == other[1] == [2, 4]  # Worker 1's clock stands still.
    assert written and not other[2]
    assert len(toy.events(tmp_path, "start")) == len(toy.events(tmp_path, "save")) == 1
    assert len(list((tmp_path / "train").iterdir())) == 1
    now = [task.stdout.stat().st_size + task.stderr.stat().st_size for task in pair.tasks]
    assert now[0] > printed[0] and now[1] == printed[1]


def test_a_controller_stops_resumes_and_writes_summaries_once(pair, tmp_path):
    assert [result[:2] for result in pair.run(scenarios.control, tmp_path, 8, stop_at=6)] == [(0, 6)] * 2
    assert len(list((tmp_path / "summaries").iterdir())) == 1
    (x, y), expected = scenarios.regression_data(), np.zeros(toy.FEATURES)
    for _ in range(10):
        expected -= 0.1 / 32 * x.T @ (x @ expected - y)
    for resumed, step, weight, output in pair.run(scenarios.control, tmp_path, 10):
        assert (resumed, step) == (6, 10)
        np.testing.assert_allclose(weight, expected, atol=1e-4)
        assert output["error"] == pytest.approx(np.mean((x @ expected - y) ** 2), rel=1e-4)


def test_their_agreement_adds_one_wait_to_a_step(pair, tmp_path):
    assert pair.run(scenarios.count_waits, "tf_keras", tmp_path) == [2, 2]


def test_workers_that_differ_are_refused(pair, tmp_path):
    assert_told(
        pair.attempt(scenarios.start_with_a_difference, tmp_path, "data"), 1, "ValueError", "is empty"
    )
    for error in pair.attempt(scenarios.start_with_a_difference, tmp_path, "actions"):
        assert error.kind == "ValueError" and "worker 1 has ['print on train']" in error.message


@both_versions
def test_both_skip_a_batch_that_is_bad_on_one(unbroken, version):
    whole = unbroken(version)
    assert [(event["step"], event["count"]) for event in toy.events(whole.kept, "skip")] == [(15, 1)]
    assert whole.results[0].metrics == whole.results[1].metrics
    assert not toy.events(whole.kept, "rollback")


@both_versions
def test_the_export_holds_the_statistics_that_were_scored(unbroken, version):
    keras, (x, y), kept = toy.KERAS[version], toy.arrays(20, seed=1), unbroken(version).kept
    sk.load_weights(model := toy.model(keras), kept, which="best")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, model(x))
    scored = min(event["metrics"]["validation_loss"] for event in toy.events(kept, "eval"))
    assert float(loss) == pytest.approx(scored, abs=1e-5)


@both_versions
def test_both_roll_back_when_one_has_a_nan_weight(run):
    # The guard finds the first, and the check before a save finds the second.
    run.finish_equal({(1, "train", 15): "poison", (1, "train", 30): "poison"})
    assert [(event["step"], event["to_step"]) for event in toy.events(run.directory, "rollback")] == [
        (20, 10),
        (30, 20),
    ]


@both_versions
def test_both_end_at_one_step_when_one_stops_raises_or_gets_sigterm(pair, run):
    stopped = run.fit({(1, "train", 15): "stop"}, steps=25)
    assert [(result.outcome, result.step) for result, _ in stopped] == [("stopped", 15)] * 2

    # The next action reads the statistics, which in tf_keras takes every worker.
    assert_told(run.attempt({(1, "eval", 20): "raise"}), 1, "ValueError", "on fire \N{FIRE}")
    assert pair.run(scenarios.last_seen, run.directory) == [(20, "failed")] * 2

    (chief, chiefs_signals), (worker, signals) = run.fit({(1, "step", 21): "sigterm"})
    assert chief.outcome == worker.outcome == "preempted" and 21 <= chief.step == worker.step < 25
    assert (chiefs_signals, signals) == ([], ["SIGTERM"])
    run.finish_equal()


@pytest.mark.parametrize("version", ["tf_keras"])
class TestOutsideTheSteps:
    @pytest.mark.parametrize(("culprit", "hook"), [(1, "begin"), (0, "after_rollback"), (1, "end")])
    def test_an_error_in_a_hook_reaches_the_other(self, run, culprit, hook):
        plan = {(culprit, hook): "raise", (0, "train", 15): "roll back" if "rollback" in hook else "stop"}
        assert_told(run.attempt(plan), culprit, "ValueError", "on fire")

    def test_the_chief_is_refused_the_lock(self, run):
        with CheckpointDirectory(run.directory).lock():
            errors = run.attempt()
        assert_told(errors, 0, errors[0].kind, str(run.directory))

    def test_the_chief_finds_no_readable_checkpoint(self, run):
        (run.directory / "ckpt-10.index").write_bytes(b"")
        errors = run.attempt()
        assert_told(errors, 0, errors[0].kind, "ckpt-10")

    def test_a_slow_chief_is_no_failure(self, pair, run):
        with patience(pair, 0.1):
            run.finish_equal({(0, "train", 15): "dawdle"})


@contextlib.contextmanager
def patience(pair, seconds):
    pair.run(scenarios.set_patience, seconds)
    try:
        yield
    finally:
        pair.run(scenarios.set_patience, 30)


@pytest.mark.parametrize(
    ("version", "victim", "place"), [("keras3", 1, ("step", 27)), ("tf_keras", 0, ("train", 25))]
)
def test_a_killed_worker_fails_the_other_and_a_restart_ends_equal(pair, run, victim, place):
    errors = run.attempt({(victim, *place): "kill"})
    pair.restart()
    assert (errors[victim].kind, errors[victim].message) == ("exit", "-9")
    assert errors[1 - victim].kind == "WorkerFailed" and "Restart all" in errors[1 - victim].message
    run.finish_equal()


@pytest.mark.parametrize("version", ["tf_keras"])
def test_an_error_inside_a_step_frees_the_other_from_its_collective(pair, run):
    with patience(pair, 1):
        errors = run.attempt({(1, "step", 12): "raise"})
    assert all(isinstance(error, TaskError) and FIRE in error.message for error in errors), errors
    assert errors[0].kind == "WorkerFailed"
