"""Model Garden's `run_experiment` under our controller, and the directories that it writes."""

import shutil

import numpy as np
import orbit
import pytest
import tensorflow as tf
import tf_keras
from official.core import base_task, config_definitions, train_lib
from official.modeling import optimization as garden

import stationkeep as sk
from tests import toy
from tests.trainers.controller import jobs


def network(keras=tf_keras):
    dense = keras.layers.Dense(2, kernel_initializer="ones", name="dense")
    return keras.Sequential([keras.Input([3]), dense])


def data(_=None):
    """One batch over and over, since Model Garden starts its data again when it resumes."""
    return tf.data.Dataset.from_tensors(jobs.batch(0)).repeat()


class Task(base_task.Task):
    def build_model(self):
        self.model = network()
        return self.model

    def build_inputs(self, params, input_context=None):
        return data()

    def build_losses(self, labels, model_outputs, aux_losses=None):
        return tf.reduce_mean((labels - model_outputs) ** 2)


def experiment(directory, steps, controller=sk.Controller, mode="train_and_eval", spoil_loop=None, trials=1):
    """`spoil_loop` is the number of the inner loop after which the weights become NaN. Returns the last evaluation."""
    trainer = {
        "preemption_on_demand_checkpoint": False,
        "train_steps": steps, "steps_per_loop": 5, "summary_interval": 5, "checkpoint_interval": 10,
        "validation_steps": 1, "validation_interval": 10, "continuous_eval_timeout": 0,
        "loss_upper_bound": 100.0, "recovery_max_trials": trials,
        "optimizer_config": {
            "optimizer": {"type": "adam"},
            "learning_rate": {"type": "constant", "constant": {"learning_rate": 0.01}},
            "ema": {"average_decay": 0.9},
        },
    }  # fmt: skip
    params = config_definitions.ExperimentConfig(trainer=config_definitions.TrainerConfig(trainer))
    task, loops = Task(params.task), []

    def spoil(output):
        loops.append(output)
        if len(loops) == spoil_loop:
            task.model.weights[0].assign(np.full([3, 2], np.nan))

    strategy = tf.distribute.OneDeviceStrategy("CPU:0")  # Its average cannot be swapped in without one.
    return train_lib.run_experiment(
        strategy,
        task,
        mode,
        params,
        str(directory),
        run_post_eval=True,
        train_actions=[spoil],
        controller_cls=controller,
    )[1]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Directories that Orbit's controller wrote: at step 20, and after resuming that to step 40."""
    root = tmp_path_factory.mktemp("garden")
    experiment(root / "20", 20, orbit.Controller)
    shutil.copytree(root / "20", root / "40")
    return root / "20", root / "40", experiment(root / "40", 40, orbit.Controller)


def assert_close(first, second):
    """Model Garden's swap moves the last bits, and Orbit saves before it evaluates where we save after."""
    first, second = jobs.saved(first), jobs.saved(second)
    assert first.keys() == second.keys()
    assert all(any(f"/{slot}/" in key for key in first) for slot in ("m", "v", "average"))
    for key in first:
        np.testing.assert_allclose(first[key], second[key], rtol=1e-4, atol=1e-6, err_msg=key)


def test_it_trains_evaluates_and_resumes(theirs, tmp_path):
    _, whole, expected = theirs
    experiment(tmp_path, 20)
    assert experiment(tmp_path, 40)["validation_loss"] == pytest.approx(expected["validation_loss"], rel=1e-4)
    assert jobs.names(tmp_path) == jobs.names(whole)
    assert jobs.names(tmp_path / "ema_checkpoints") == jobs.names(whole / "ema_checkpoints")
    assert [row[:3] for row in jobs.summaries(tmp_path)] == [row[:3] for row in jobs.summaries(whole)]
    assert_close(tmp_path, whole)
    scored = experiment(tmp_path, 40, mode="continuous_eval")
    assert scored["validation_loss"] == pytest.approx(expected["validation_loss"], rel=1e-4)
    tf.train.Checkpoint(model=(model := network())).read(
        tf.train.latest_checkpoint(tmp_path)
    ).expect_partial()
    assert any(np.array_equal(model.get_weights()[0], value) for value in jobs.saved(tmp_path).values())


@pytest.mark.parametrize("is_damaged", [False, True])
def test_their_directory_resumes_with_its_step_slots_and_averages(theirs, tmp_path, is_damaged, recwarn):
    shutil.copytree(theirs[0], run := tmp_path / "run")
    if is_damaged:
        jobs.truncate(run / "ckpt-20.data-00000-of-00001")
    experiment(run, 40)
    assert_close(run, theirs[1])
    assert toy.events(run / "_stationkeep", "start")[0]["step"] == (15 if is_damaged else 20)
    assert any("damaged checkpoint" in str(caught.message) for caught in recwarn) == is_damaged


def test_their_recovery_goes_back_and_the_run_ends_as_an_unbroken_one(theirs, tmp_path):
    experiment(tmp_path, 40, mode="train", spoil_loop=4)
    assert [(e["step"], e["to_step"]) for e in toy.events(tmp_path / "_stationkeep", "rollback")] == [
        (25, 15)
    ]
    assert_close(tmp_path, theirs[1])


def test_a_non_finite_state_that_their_recovery_cannot_see_is_not_saved(tmp_path):
    with pytest.raises(RuntimeError, match="Step 15 was not saved"):
        experiment(tmp_path, 40, spoil_loop=3)
    assert jobs.names(tmp_path) == ["ckpt-5"]


@pytest.mark.parametrize("rate", [0.01, tf_keras.optimizers.schedules.ExponentialDecay(0.01, 1, 1.0)])
def test_our_recovery_lowers_the_rate_inside_their_average(rate, tmp_path):
    model, optimizer = network(), garden.ExponentialMovingAverage(tf_keras.optimizers.legacy.SGD(rate))
    optimizer.shadow_copy(model)
    recovery, spoil = sk.actions.Recovery(learning_rate_factor=0.5), jobs.once(10, jobs.Job.poison)
    jobs.Job(
        tmp_path, model=model, optimizer=optimizer, compiled=True, actions=lambda job: [recovery, *spoil(job)]
    ).trained(15)
    before = model.get_weights()[1]
    optimizer.apply_gradients([(tf.ones_like(weight), weight) for weight in model.weights])
    np.testing.assert_allclose(before - model.get_weights()[1], 0.005, rtol=1e-3)


def trainer(keras, optimizer, directory, **arguments):
    return sk.Trainer(
        network(keras),
        optimizer=sk.optimization.ExponentialMovingAverage(
            optimizer, trainable_weights_only=True, average_decay=0.9
        ),
        loss=keras.losses.MeanSquaredError(),
        train_data=data(),
        model_dir=directory,
        progress=False,
        **arguments,
    )


def test_a_trainer_resumes_their_directory_around_a_legacy_optimizer(theirs, tmp_path):
    shutil.copytree(theirs[0], run := tmp_path / "run")
    trainer(tf_keras, tf_keras.optimizers.legacy.Adam(0.01), run).fit(40)
    assert toy.events(run, "start")[0]["step"] == 20
    assert_close(run, theirs[1])


def test_the_other_families_refuse_it_and_point_to_init_checkpoint(theirs, keras, tmp_path):
    shutil.copytree(theirs[0], run := tmp_path / "run")
    with pytest.raises(ValueError, match="init_checkpoint"):
        trainer(keras, keras.optimizers.Adam(0.01), run).fit(40)
    before, after = (
        {k: v for k, v in jobs.contents(d).items() if k.startswith("ckpt")} for d in (theirs[0], run)
    )
    assert before == after


def test_init_checkpoint_takes_their_weights(theirs, tmp_path):
    started = trainer(tf_keras, tf_keras.optimizers.Adam(0.0), tmp_path, init_checkpoint=theirs[0])
    started.fit(1)
    tf.train.Checkpoint(model=(model := network())).read(
        tf.train.latest_checkpoint(theirs[0])
    ).expect_partial()
    np.testing.assert_equal(started.model.get_weights(), model.get_weights())
