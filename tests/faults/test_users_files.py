"""A user's own files in a run's directory are never deleted, replaced or taken for the run's."""

import shutil

import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.trainers.controller import jobs

NAMES = [
    *("samples-100_temp0.7.txt", "sweep-1_temperature/notes.txt", "checkpoint.tmp.notes", "checkpoint.tmp"),
    *("ckpt-10_temp/mine", "ckpt-10.index.tempstate1", "start.index", "best/checkpoint.tmp", "best/a-1_temp"),
]


def assert_kept(directory, before):
    after = jobs.contents(directory)
    assert {name: after.get(name) for name in before if name != "checkpoint"} == {
        name: content for name, content in before.items() if name != "checkpoint"
    }


@pytest.mark.filterwarnings("error::UserWarning")
def test_files_and_weights_of_any_name_outlast_saves_retention_and_a_rollback(tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    other = toy.model(tf_keras, seed=9)
    tf.train.Checkpoint(model=other).save(tmp_path / "ckpt")
    for name in ("ckpt-20", "ckpt-9999", "start", "initial"):
        other.save_weights(str(tmp_path / name))
    before = jobs.contents(tmp_path)
    added = [actions.Recovery(), toy.Once(5, toy.poison), actions.ExportBest("accuracy", "max")]
    trainer = toy.trainer(tf_keras, tmp_path, max_to_keep=1, actions=added)
    trainer.fit(20)
    assert sk.load_weights(other, tmp_path) == 20
    assert trainer.fit(40).step == 40
    assert toy.events(tmp_path, "restore")[-1]["step"] == 20
    assert_kept(tmp_path, before)


@pytest.mark.filterwarnings("error::UserWarning")
def test_weights_saved_beside_a_run_do_not_stop_its_resume(runs):
    toy.model(tf_keras).save_weights(str(runs.copy() / "final"))
    assert sk.load_weights(toy.model(runs.keras), runs.directory) == 20
    runs.finish()
    assert (runs.directory / "final.index").exists()


@pytest.mark.parametrize("first", [sk, None], ids=["ours", "a manager's"])
def test_nor_that_of_a_controller(tmp_path, first):
    job = jobs.Job(tmp_path, manager={"max_to_keep": 1}, **{} if first else {"checkpoint_manager": None})
    job.trained(10).manager.save(10)
    toy.model(tf_keras).save_weights(str(tmp_path / "final"))
    assert jobs.Job(tmp_path, manager={"max_to_keep": 1}).trained(30).boundaries[0] == 15
    assert (tmp_path / "final.index").exists()


def test_an_old_checkpoint_that_is_copied_back_is_not_the_newest(tmp_path):
    job = jobs.Job(tmp_path / "run", manager={"max_to_keep": 1}).trained(5)
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    job.trained(20)
    for path in (tmp_path / "backup").glob("ckpt-5.*"):
        shutil.copy(path, tmp_path / "run")
    assert jobs.Job(tmp_path / "run", manager={"max_to_keep": 1}).trained(30).boundaries == [25, 30]
    assert jobs.names(tmp_path / "run") == ["ckpt-5", "ckpt-30"]


@pytest.mark.filterwarnings("ignore:The checkpoint holds no position")
def test_a_trainer_goes_on_from_another_programs_checkpoints_and_leaves_them(tmp_path):
    keras = toy.KERAS["keras3"]
    runner = toy.trainer(keras, eval_data=None).as_orbit()
    manager = tf.train.CheckpointManager(runner.checkpoint, tmp_path, 5)
    for step in (10, 20):
        runner.train(tf.constant(10))
        manager.save(step)
    before = jobs.contents(tmp_path)
    back = toy.Once(25, lambda run: run.request_rollback("test", min_steps_back=15))
    stop = toy.Once(15, lambda run: run.request_stop("test"))
    trainer = toy.trainer(keras, tmp_path, eval_data=None, max_to_keep=1, actions=[back, stop])
    assert trainer.fit(30).step == 15
    assert trainer.fit(40).step == 40
    assert [event["step"] for event in toy.events(tmp_path, "restore")] == [20, 15]
    assert_kept(tmp_path, before)
