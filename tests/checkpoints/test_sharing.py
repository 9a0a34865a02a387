"""Frozen tensors are linked into each checkpoint from two copies."""

import errno
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep.checkpoints.files import sharing
from tests import runners, toy
from tests.faults import children
from tests.storage.outages import Outage

KERAS3 = toy.KERAS["keras3"]
WIDTH = 1536
FROZEN_BYTES = 4 * WIDTH**2


def fine_tuned(keras=KERAS3, seed=0, is_marked=True):
    def dense(units, name, **options):
        initial = keras.initializers.GlorotUniform(seed + units + len(name))
        return keras.layers.Dense(units, kernel_initializer=initial, name=name, **options)

    base = [dense(WIDTH, name, trainable=not is_marked) for name in ("stem", "backbone")]
    return keras.Sequential([keras.Input((toy.FEATURES,)), *base, dense(toy.CLASSES, "head")])


def train(directory, steps, keras=KERAS3, seed=0, **arguments):
    """Trains and returns a trainer. Another seed gives other frozen weights, which only a real restore undoes."""
    if seed:
        arguments["on_change"] = "warn"
    trainer = toy.trainer(keras, directory, model=fine_tuned(keras, seed), eval_data=None, **arguments)
    trainer.fit(steps)
    return trainer


def shared_shard(directory, step):
    return directory / f"ckpt-{step}.data-00001-of-00002"


def inodes(directory, *steps):
    return [shared_shard(directory, step).stat().st_ino for step in steps]


def bytes_in(directory):
    return sum({path.stat().st_ino: path.stat().st_size for path in directory.rglob("*")}.values())


def flip_a_byte(path, *, silently=False):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    if silently:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    train(directory, 60)
    return directory


def test_two_copies_take_turns_across_a_restart_and_tensorflow_reads_them(keras, tmp_path):
    train(tmp_path, 30, keras)
    trainer = train(tmp_path, 50, keras, seed=1)
    first, second, *others = inodes(tmp_path, 10, 20, 30, 40, 50)
    assert first != second and others == [first, second, first]
    assert 2 * FROZEN_BYTES < bytes_in(tmp_path) < 2.2 * FROZEN_BYTES
    shutil.rmtree(tmp_path / "_stationkeep")
    fresh = fine_tuned(keras, seed=2)
    tf.train.Checkpoint(model=fresh).restore(tf.train.latest_checkpoint(tmp_path)).expect_partial()
    np.testing.assert_equal(fresh.get_weights(), trainer.model.get_weights())


def test_weights_that_a_runner_merely_leaves_out_are_found_by_their_content(tmp_path):
    class HeadOnly(runners.Classifier):
        def descend(self, batch):
            with tf.GradientTape() as tape:
                loss = self.loss_of(batch, True)
            weights = self.model.get_layer("head").weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    runner = HeadOnly(KERAS3, fine_tuned(is_marked=False), KERAS3.optimizers.SGD(), toy.train_data())
    runners.controller(runner, tmp_path).train(40)
    assert inodes(tmp_path, 10, 20) == inodes(tmp_path, 30, 40)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_frozen_weight_that_changes_is_saved_anew_and_older_checkpoints_keep_theirs(in_place, tmp_path):
    def nudge(run):
        kernel = run.model.get_layer("backbone").kernel
        if in_place:
            kernel.value.scatter_nd_add([[700, 9]], [1.0])
        else:
            kernel.assign(tf.tensor_scatter_nd_add(kernel, [[700, 9]], [1.0]))

    train(tmp_path, 40, actions=[toy.Once(25, nudge)])
    values = []
    for step in (10, 20, 30, 40):
        model = fine_tuned(seed=1)
        sk.load_weights(model, str(tmp_path / f"ckpt-{step}"))
        values.append(model.get_layer("backbone").kernel.numpy()[700, 9])
    assert values[0] == values[1] and values[2] == values[3] == values[0] + 1


def test_a_damaged_copy_costs_no_run_and_is_not_linked_again(unbroken, tmp_path):
    train(tmp_path, 30)
    flip_a_byte(shared_shard(tmp_path, 30))
    with pytest.warns(UserWarning, match="damaged checkpoint.*ckpt-30"):
        train(tmp_path, 60, seed=1)
    assert toy.events(tmp_path, "restore")[-1]["step"] == 20
    for step in (30, 40, 50, 60):
        toy.assert_same_state(toy.saved_state(tmp_path, step), toy.saved_state(unbroken, step))


@pytest.mark.parametrize("silently", [False, True])
def test_damage_during_a_run_is_noticed(silently, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "_SAVES_PER_CHECK", 1 if silently else 10**6)
    damage = toy.Once(25, lambda run: flip_a_byte(shared_shard(tmp_path, 10), silently=silently))
    train(tmp_path, 60, actions=[damage])
    for step in (30, 40, 50, 60):
        toy.assert_same_state(toy.saved_state(tmp_path, step), toy.saved_state(unbroken, step))


def test_the_only_checkpoint_is_never_replaced_by_a_damaged_one(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing._Copy, "next_to_check", lambda copy: [])
    spare = tmp_path / "_stationkeep/shared/a.data-00000-of-00001"
    train(tmp_path, 30, max_to_keep=1, actions=[toy.Once(25, lambda run: flip_a_byte(spare, silently=True))])
    toy.assert_same_state(toy.saved_state(tmp_path, 30), toy.saved_state(unbroken, 30))


def test_without_hard_links_each_checkpoint_is_whole(unbroken, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    directory = shutil.copytree(unbroken, tmp_path / "copied")
    monkeypatch.setattr(os, "link", refuse)
    train(directory, 70)
    assert [path.name for path in directory.glob("ckpt-70.data*")] == ["ckpt-70.data-00000-of-00001"]
    assert not (directory / "_stationkeep/shared").exists()
    expected = train("ram://sharing", 70).model.get_weights()
    for path in (directory, "ram://sharing"):
        model = fine_tuned(seed=1)
        assert sk.load_weights(model, path, which="latest") == 70
        np.testing.assert_equal(model.get_weights(), expected)


def test_a_fork_is_whole(unbroken, tmp_path):
    sk.fork(unbroken, tmp_path / "fork", step=40)
    train(tmp_path / "fork", 60, seed=1)
    toy.assert_same_state(tmp_path / "fork", unbroken)


def test_every_file_operation_of_a_shared_save_is_tried_again(tmp_path):
    with (outage := Outage(tmp_path)).injected():
        trainer = train(tmp_path, 10, checkpoint_interval=1, steps_per_loop=1)
        before = outage.count
        trainer.fit(11)
        for first in range(outage.count - before):
            outage.first = outage.count + first
            trainer.fit(12 + first)
    assert {"link", "stamp"} <= set(outage.failed) and not toy.events(tmp_path, "save_failed")


def killed_while_replacing(directory):
    move = os.replace

    def replace(source, target):
        move(source, target)
        if "/shared/b.data" in str(target):
            os.kill(os.getpid(), 9)

    os.replace = replace
    train(directory, 60)


def test_a_kill_while_a_copy_is_put_in_place(unbroken, tmp_path):
    assert children.exit_code(children.start(killed_while_replacing, tmp_path)) == -9
    train(tmp_path, 60)
    toy.assert_same_state(tmp_path, unbroken)
