"""The user's own `CheckpointManager` keeps its rules, and stays true."""

import os
import time
import uuid
import warnings

import numpy as np
import pytest
import tensorflow as tf

from stationkeep import actions
from stationkeep.checkpoints.files import bundles
from tests.trainers.controller import jobs
from tests.trainers.controller.jobs import Job, names, once


def test_its_names_interval_and_retention_hold(tmp_path):
    settings = {"checkpoint_name": "model", "checkpoint_interval": 15, "max_to_keep": 2}
    job = Job(tmp_path, manager=settings).trained(40)
    assert names(tmp_path) == ["model-35", "model-40"]
    paths = [str(tmp_path / name) for name in names(tmp_path)]
    assert (
        job.manager.checkpoints
        == tf.train.CheckpointManager(job.checkpoint, tmp_path, 2).checkpoints
        == paths
    )
    assert job.manager.latest_checkpoint == tf.train.latest_checkpoint(tmp_path) == paths[-1]
    assert {path.name for path in tmp_path.iterdir() if "model-" not in path.name} == {
        "checkpoint",
        "_stationkeep",
    }


def test_keep_checkpoint_every_n_hours_keeps_what_tensorflow_keeps(tmp_path, monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    settings = {"max_to_keep": 2, "keep_checkpoint_every_n_hours": 1}
    plain = tf.train.CheckpointManager(tf.train.Checkpoint(v=tf.Variable(0)), tmp_path / "plain", **settings)
    job = Job(tmp_path / "ours", manager=settings)
    for step in range(1, 10):
        plain.save(step)
        job.trained(step)
        now[0] += 1500
    assert names(tmp_path / "ours") == names(tmp_path / "plain") == ["ckpt-4", "ckpt-7", "ckpt-8", "ckpt-9"]


def test_init_fn_runs_only_where_there_is_no_checkpoint(tmp_path):
    calls = []
    settings = {"init_fn": lambda: calls.append(None)}
    Job(tmp_path, manager=settings).trained(5)
    assert Job(tmp_path, manager=settings).controller.restore_checkpoint() == str(tmp_path / "ckpt-5")
    assert len(calls) == 1


def test_an_actions_own_save_is_published_when_it_returns(tmp_path):
    def save(job):
        assert job.manager.save(job.step) is None  # The interval has not passed.
        path = job.manager.save(job.step, check_interval=False)
        assert path == tf.train.latest_checkpoint(tmp_path) == str(tmp_path / "ckpt-10")

    Job(tmp_path, actions=once(10, save)).trained(25)
    assert names(tmp_path) == ["ckpt-5", "ckpt-10", "ckpt-20", "ckpt-25"]


def test_an_action_sees_a_write_that_was_in_flight(tmp_path, monkeypatch):
    write, seen = bundles.write, []
    monkeypatch.setattr(bundles, "write", lambda *arguments: (time.sleep(0.2), write(*arguments)))
    Job(tmp_path, actions=once(10, lambda job: seen.append(job.manager.latest_checkpoint))).trained(10)
    assert seen == [str(tmp_path / "ckpt-5")]


def test_an_actions_own_save_refuses_a_non_finite_state(tmp_path):
    spoil = once(10, lambda job: (job.poison(), job.manager.save(job.step, check_interval=False)))
    with pytest.raises(RuntimeError, match=r"ckpt-10 was not saved.*kernel"):
        Job(tmp_path, actions=spoil).trained(20)
    assert names(tmp_path) == ["ckpt-5"]


def test_an_actions_own_restore_passes_over_damage_and_is_a_rollback(tmp_path, unbroken):
    def go_back(job):
        jobs.truncate(tmp_path / f"{os.path.basename(job.manager.latest_checkpoint)}.index")
        assert job.manager.restore_or_initialize() == str(tmp_path / "ckpt-15")

    with pytest.warns(UserWarning, match="damaged checkpoint .*ckpt-25"):
        job = Job(tmp_path, actions=once(30, go_back)).trained(40)
    assert job.boundaries[5:8] == [30, 20, 25]
    assert names(tmp_path) == names(unbroken)
    jobs.assert_equal_runs(tmp_path, unbroken)


def test_lowering_the_step_abandons_later_checkpoints(tmp_path):
    class Crash(Exception):
        pass

    def crash(job):
        raise Crash

    back = once(30, lambda job: job.checkpoint.read(str(tmp_path / "ckpt-5")).expect_partial())
    late = lambda job: [lambda _: crash(job) if 30 in job.boundaries[:-1] else None]  # noqa: E731
    with pytest.raises(Crash):
        Job(tmp_path, actions=lambda job: back(job) + late(job)).trained(40)
    assert (names(tmp_path), Job(tmp_path).step) == (["ckpt-5"], 5)


def test_model_gardens_recovery_pair_goes_back(tmp_path, unbroken):
    spoil = once(20, Job.poison)

    def recovery(job):
        diverged = actions.RecoveryCondition(job.global_step, 100.0)
        return [actions.ConditionalAction(diverged, actions.RecoveryAction(job.manager)), *spoil(job)]

    with pytest.warns(UserWarning, match="went back to .*ckpt-15"):
        Job(tmp_path, actions=recovery).trained(40)
    jobs.assert_equal_runs(tmp_path, unbroken)


def test_a_reader_locks_and_deletes_nothing(halfway):
    (halfway / "ckpt-30_temp").mkdir()
    (halfway / "_stationkeep/lock").unlink(missing_ok=True)
    before = sorted(halfway.rglob("*")), jobs.contents(halfway)
    reader = Job(halfway, trainer=None, manager={"max_to_keep": 1})
    reader.controller.evaluate()
    assert reader.evaluations == [25]
    assert (sorted(halfway.rglob("*")), jobs.contents(halfway)) == before


def test_two_controllers_may_share_a_manager(tmp_path):
    job = Job(tmp_path, actions=once(10, lambda job: job.manager.save(job.step, check_interval=False)))
    reader = type(job.controller)(
        evaluator=job.runner, global_step=job.global_step, checkpoint_manager=job.manager
    )
    job.trained(15)
    assert names(tmp_path) == ["ckpt-5", "ckpt-10", "ckpt-15"]
    assert reader.restore_checkpoint() == job.manager.latest_checkpoint == str(tmp_path / "ckpt-15")


def test_a_manager_may_be_assigned_later(tmp_path):
    job = Job(tmp_path, checkpoint_manager=None).trained(5)
    job.controller.checkpoint_manager = job.manager
    job.trained(10)
    assert names(tmp_path) == ["ckpt-10"]


def test_a_controller_that_another_run_overtook_resumes_from_that(tmp_path, unbroken):
    stale = Job(tmp_path)
    Job(tmp_path).trained(25)
    with pytest.warns(UserWarning, match="Another run has written"):
        assert stale.trained(40).boundaries == [30, 35, 40]
    assert names(tmp_path) == names(unbroken)


def test_a_given_checkpoint_restores_or_raises_with_nothing_changed(halfway):
    job = Job(halfway)
    assert job.controller.restore_checkpoint(halfway / "ckpt-15") == str(halfway / "ckpt-15")
    kernel = job.model.kernel.numpy()
    jobs.truncate(halfway / "ckpt-5.data-00000-of-00001")
    with pytest.raises(bundles.Damaged, match="ckpt-5 cannot be restored"):
        job.controller.restore_checkpoint(halfway / "ckpt-5")
    assert job.step == 15
    np.testing.assert_array_equal(job.model.kernel, kernel)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_gfile_path_works(unbroken):
    directory = f"ram://{uuid.uuid4().hex}/run"
    Job(directory).trained(15).trained(25)
    assert Job(directory).trained(40).boundaries == [30, 35, 40]
    jobs.assert_equal_runs(directory, unbroken)


def test_a_checkpoint_without_the_step_does_not_restart_in_silence(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        Job(tmp_path, saves_step=False).trained(10)
        Job(tmp_path, saves_step=False, trainer=None)
    with pytest.warns(UserWarning, match="does not hold `global_step`.* from step 0"):
        Job(tmp_path, saves_step=False)
