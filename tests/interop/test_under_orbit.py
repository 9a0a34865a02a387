"""Our actions, optimizer and `Trainer`, driven by a real `orbit.Controller`."""

import numpy as np
import orbit
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.trainers.controller import jobs
from tests.trainers.controller.jobs import Job


def test_as_orbit_trains_and_resumes_to_the_weights_that_fit_gives(keras, tmp_path):
    fitted = toy.trainer(keras)
    result = fitted.fit(10)

    def controller(trainer):
        runner = trainer.as_orbit()
        assert isinstance(runner, orbit.AbstractTrainer) and isinstance(runner, orbit.AbstractEvaluator)
        step = runner.global_step
        manager = tf.train.CheckpointManager(
            runner.checkpoint, tmp_path, 2, step_counter=step, checkpoint_interval=5
        )
        return orbit.Controller(
            trainer=runner, evaluator=runner, global_step=step, steps_per_loop=5, checkpoint_manager=manager
        )

    assert controller(toy.trainer(keras)).train_and_evaluate(10) == result.metrics
    resumed = toy.trainer(keras, seed=4)
    assert controller(resumed).evaluate() == result.metrics
    np.testing.assert_equal(resumed.model.get_weights(), fitted.model.get_weights())


def test_as_orbit_refuses_a_trainer_with_actions():
    with pytest.raises(ValueError, match="run only in its own `fit`"):
        toy.trainer(tf_keras, actions=[actions.Recovery()]).as_orbit()


def test_our_average_and_its_export_work(keras, tmp_path):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, use_bias=False)])
    ema = sk.optimization.ExponentialMovingAverage(
        keras.optimizers.SGD(0.1), average_decay=0.5, dynamic_decay=False
    )
    ema.shadow_copy(model)
    average = model.get_weights()

    def follow(output):
        average[0] = (average[0] + model.get_weights()[0]) / 2

    export = actions.EMACheckpointing(tmp_path, ema, tf.train.Checkpoint(model=model))
    job = Job(
        tmp_path,
        model=model,
        optimizer=ema,
        orbit=orbit,
        controller=orbit,
        compiled=True,
        steps_per_loop=1,
        actions=lambda job: [follow],
        eval_actions=lambda job: [export],
    )
    job.controller.train_and_evaluate(4)
    tf.train.Checkpoint(model=model).read(tf.train.latest_checkpoint(tmp_path / "ema_checkpoints"))
    np.testing.assert_allclose(model.get_weights(), average, atol=1e-6)


def test_our_versions_of_their_actions_work(tmp_path):
    spoil = jobs.once(20, Job.poison)

    def recovery(job):
        diverged = actions.RecoveryCondition(job.global_step, 100.0)
        return [actions.ConditionalAction(diverged, actions.RecoveryAction(job.manager)), *spoil(job)]

    best = actions.NewBestMetric("validation_loss", higher_is_better=False)
    job = Job(
        tmp_path / "run", orbit=orbit, controller=orbit, actions=recovery, eval_actions=lambda job: [best]
    )
    with pytest.warns(UserWarning, match="went back"):
        output = job.controller.train_and_evaluate(30)
    assert best.best_value == output["validation_loss"]
    Job(tmp_path / "whole").trained(30)
    jobs.assert_equal_runs(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    "make",
    [
        actions.Recovery,
        lambda: actions.EarlyStopping("training_loss", "min", 1),
        lambda: actions.ExportBest("training_loss", "min"),
        lambda: actions.MagnitudePruning(0.5, begin_step=1, end_step=9),
        lambda: actions.KerasCallback(tf_keras.callbacks.EarlyStopping()),
    ],
)
def test_an_action_that_needs_our_controller_says_so(make, tmp_path):
    with pytest.raises(RuntimeError, match=r"stationkeep\.(Trainer|Controller)"):
        Job(tmp_path, orbit=orbit, controller=orbit, actions=lambda job: [make()]).trained(5)


def test_each_controller_resumes_the_others_directory(tmp_path):
    for steps, controller in ((10, orbit), (20, sk), (30, orbit), (40, sk)):
        assert Job(tmp_path / "run", orbit=orbit, controller=controller).trained(steps).boundaries == [
            steps - 5,
            steps,
        ]
    Job(tmp_path / "whole", orbit=orbit, controller=orbit).trained(40)
    jobs.assert_equal_runs(tmp_path / "run", tmp_path / "whole")
