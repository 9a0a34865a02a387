import os

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from stationkeep.checkpoints.exports import NotExported
from stationkeep.optimization import ExponentialMovingAverage
from tests import toy


def averaged(keras, decay=0.5):
    """A model whose weights start at 0 and rise by 1 at each `step()`."""
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, kernel_initializer="zeros")])
    optimizer = ExponentialMovingAverage(keras.optimizers.SGD(1.0), average_decay=decay, dynamic_decay=False)
    optimizer.shadow_copy(model)
    return (
        model,
        optimizer,
        lambda: optimizer.apply_gradients([(-tf.ones(w.shape), w) for w in model.weights]),
    )


def exported(directory, model):
    """The weights in the newest export, as TensorFlow alone reads them."""
    prefix = tf.train.latest_checkpoint(os.path.join(directory, "ema_checkpoints"))
    tf.train.Checkpoint(model=model).read(prefix).expect_partial().assert_existing_objects_matched()
    return flat(model)


def flat(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def steps_in(directory):
    state = tf.train.get_checkpoint_state(os.path.join(directory, "ema_checkpoints"))
    steps = [int(path.rpartition("-")[2]) for path in state.all_model_checkpoint_paths]
    assert len(tf.io.gfile.glob(f"{directory}/ema_checkpoints/*.index")) == len(steps)
    return steps


@pytest.mark.parametrize(("max_to_keep", "kept"), [(1, [3]), (2, [2, 3]), (None, [1, 2, 3])])
def test_alone_it_saves_the_averages_as_the_weights(keras, tmp_path, max_to_keep, kept):
    model, optimizer, step = averaged(keras)
    action = actions.EMACheckpointing(tmp_path, optimizer, tf.train.Checkpoint(model=model), max_to_keep)
    for _ in range(3):
        step()
        action({})
    assert flat(model).tolist() == [3] * 3
    assert exported(tmp_path, averaged(keras)[0]).tolist() == [2.125] * 3
    assert steps_in(tmp_path) == kept


def test_alone_the_last_one_written_is_the_latest(keras, tmp_path):
    directory = f"ram://{tmp_path.name}"
    for steps in (3, 1):
        model, optimizer, step = averaged(keras)
        for _ in range(steps):
            step()
        actions.EMACheckpointing(directory, optimizer, tf.train.Checkpoint(model=model), 2)({})
    assert exported(directory, model).tolist() == [0.5] * 3
    assert sk.load_weights(model, f"{directory}/ema_checkpoints") == 1


@pytest.mark.parametrize(("average", "expected"), [(None, 0.5), ("slow", 0.25)])
def test_a_named_average(keras, tmp_path, average, expected):
    model, optimizer, step = averaged(keras, {"fast": 0.5, "slow": 0.75})
    step()
    actions.EMACheckpointing(tmp_path, optimizer, tf.train.Checkpoint(model=model), average=average)({})
    assert exported(tmp_path, model).tolist() == [expected] * 3


def test_a_dict_of_optimizers_in_which_one_has_no_averages(keras, tmp_path):
    parts = [averaged(keras, decay) for decay in (0.5, 0.75)]
    optimizers = {"a": parts[0][1], "b": parts[1][1], "plain": keras.optimizers.SGD()}
    checkpoint = tf.train.Checkpoint(model={"a": parts[0][0], "b": parts[1][0]})
    for _, _, step in parts:
        step()
    actions.EMACheckpointing(tmp_path, optimizers, checkpoint)({})
    checkpoint.read(tf.train.latest_checkpoint(tmp_path / "ema_checkpoints")).expect_partial()
    assert [flat(model)[0] for model, _, _ in parts] == [0.5, 0.25]


def test_alone_a_failure_raises_and_spoils_nothing(keras, tmp_path):
    model, optimizer, step = averaged(keras)
    checkpoint = tf.train.Checkpoint(model=model)
    step()
    (tmp_path / "file").touch()
    with pytest.raises(NotExported, match=r"Could not write to .*file"):
        actions.EMACheckpointing(tmp_path / "file", optimizer, checkpoint)({})
    assert flat(model).tolist() == [1] * 3
    action = actions.EMACheckpointing(tmp_path, optimizer, checkpoint)
    action({})
    model.weights[1].assign([np.nan])
    step()
    with pytest.raises(NotExported, match=r"bias.* is not finite"):
        action({})
    assert exported(tmp_path, model).tolist() == [0.5] * 3


def test_bad_arguments(keras, tmp_path):
    model, optimizer, _ = averaged(keras)
    good = {"export_dir": tmp_path, "optimizer": optimizer, "checkpoint": tf.train.Checkpoint(model=model)}
    for change, message in [
        ({"optimizer": keras.optimizers.SGD()}, "Optimizer has to be instance of .*SGD"),
        ({"optimizer": "adam"}, "Optimizer has to be instance of .*'adam'"),
        ({"optimizer": ExponentialMovingAverage(keras.optimizers.SGD())}, "shadow_copy"),
        ({"checkpoint": model}, "`checkpoint` .*Sequential"),
        ({"checkpoint": None}, "needs `checkpoint`"),
        ({"export_dir": 3}, "`export_dir` .* 3"),
        ({"export_dir": tmp_path / "run[1]"}, "glob"),
        ({"max_to_keep": 0}, "`max_to_keep` .* 0"),
        ({"average": "slow"}, "`average` must be one of 'average'.* 'slow'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            actions.EMACheckpointing(**good | change)({})
    assert not list(tmp_path.iterdir())


def test_in_a_trainer_it_follows_crashes_and_rollbacks(keras, tmp_path):
    decays = {"fast": 0.5, "slow": 0.9}
    optimizer = ExponentialMovingAverage(keras.optimizers.Adam(0.01), average_decay=decays)
    added = [actions.EMACheckpointing(), actions.EMACheckpointing(tmp_path / "slow", average="slow")]
    trainer = toy.trainer(keras, tmp_path, optimizer=optimizer, actions=added)

    def assert_exports_are_of(step):
        for directory, name in ((tmp_path, "fast"), (tmp_path / "slow", "slow")):
            sk.load_weights(model := toy.model(keras), tmp_path, step, averaged=name)
            np.testing.assert_array_equal(exported(directory, toy.model(keras)), flat(model))

    trainer.fit(20, eval_interval=5)
    assert_exports_are_of(20)
    with optimizer.averaged_weights("slow"):
        np.testing.assert_array_equal(exported(tmp_path / "slow", toy.model(keras)), flat(trainer.model))
    assert [event["average"] for event in toy.events(tmp_path, "export")] == ["fast", "slow"] * 4

    trainer.add_action(toy.Once(28, toy.crash))
    with pytest.raises(toy.Crash):
        trainer.fit(40, eval_interval=5)
    with pytest.warns(UserWarning, match="slow/ema_checkpoints holds exports of later steps"):
        trainer.fit(22)
    assert steps_in(tmp_path) == [25]

    seen = []
    trainer.add_action(toy.Once(23, lambda run: run.request_rollback("test", min_steps_back=3)))
    trainer.add_action(toy.Once(21, lambda run: seen.append(assert_exports_are_of(20))))
    trainer.fit(24)
    assert seen and steps_in(tmp_path) == [24]


def test_a_trainer_without_averages_or_a_directory_fails_before_its_first_step(tmp_path):
    keras = toy.tf_keras
    for arguments, message in [
        ({"model_dir": tmp_path, "optimizer": keras.optimizers.SGD()}, "Optimizer has to be instance of"),
        ({}, "no `model_dir`.*`export_dir`"),
    ]:
        trainer = toy.trainer(keras, actions=[actions.EMACheckpointing()], **arguments)
        with pytest.raises(ValueError, match=message):
            trainer.fit(5)
        assert trainer.optimizer.iterations.numpy() == 0
