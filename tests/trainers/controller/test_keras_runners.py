"""Runners whose Keras model and slots may exist only after the first loop."""

import shutil
import warnings

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.trainers.controller import jobs
from tests.trainers.controller.jobs import Job, names, once


def subclassed(keras, units=3, first="first", seed=0):
    def dense(units, n):
        return keras.layers.Dense(units, kernel_initializer=keras.initializers.HeNormal(seed + n))

    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            setattr(self, first, dense(units, 1))
            self.rest = [dense(2, 2)]

        def call(self, x):
            return self.rest[0](getattr(self, first)(x))

    return Late()


def job(keras, directory, rate=0.01, model=None, **arguments):
    model = model or subclassed(keras)
    return Job(
        directory, model=model, optimizer=keras.optimizers.Adam(rate), **{"compiled": True, **arguments}
    )


def test_what_the_first_loop_builds_resumes_and_rolls_back(keras, tmp_path):
    whole = job(keras, tmp_path / "whole").trained(30)
    job(keras, tmp_path / "run").trained(15)
    spoil = once(25, Job.poison)
    resumed = job(
        keras,
        tmp_path / "run",
        model=subclassed(keras, seed=5),
        actions=lambda job: [actions.Recovery(), *spoil(job)],
    )
    assert resumed.trained(30).boundaries == [20, 25, 20, 25, 30]
    np.testing.assert_equal(resumed.model.get_weights(), whole.model.get_weights())
    np.testing.assert_equal(*([v.numpy() for v in each.optimizer.variables] for each in (resumed, whole)))
    reader = job(keras, tmp_path / "run", model=subclassed(keras, seed=7), trainer=None)
    assert reader.controller.evaluate_continuously(timeout=0) == whole.controller.evaluate()


@pytest.mark.parametrize("change", [{"units": 4}, {"first": "renamed"}], ids=["shape", "renamed"])
def test_a_mismatch_in_a_late_model_raises_before_anything_is_saved(keras, tmp_path, change):
    job(keras, tmp_path, compiled=False).trained(2)
    with pytest.raises(ValueError, match=r"first|renamed|\(3, 4\)"):
        job(keras, tmp_path, model=subclassed(keras, **change), compiled=False).trained(4)
    assert names(tmp_path) == ["ckpt-2"]


def test_reordered_layers_are_refused(keras, tmp_path):
    def stack(*order):
        layers = [keras.layers.Dense(3, name=name) for name in order]
        return keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(2, name="last")])

    job(keras, tmp_path, model=stack("a", "b"), compiled=False).trained(2)
    with pytest.raises(ValueError, match=r"In another order.*a/kernel"):
        job(keras, tmp_path, model=stack("b", "a"), compiled=False)


def test_a_restore_that_overrides_a_new_learning_rate_says_how_to_apply_it(keras, tmp_path):
    job(keras, tmp_path, compiled=False).trained(2)
    with pytest.warns(UserWarning, match=r"0\.01, overrides the 0\.5 .*`optimizer.learning_rate = 0\.5`"):
        resumed = job(keras, tmp_path, 0.5, compiled=False)
    resumed.optimizer.learning_rate = 0.5
    assert resumed.trained(4).optimizer.learning_rate.numpy() == 0.5
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        job(keras, tmp_path, 0.5)


def test_the_optimizers_iterations_serve_as_the_step_under_mirrored_strategy(keras, tmp_path):
    strategy = toy.mirrored(["CPU:0", "CPU:1"])

    def controller(directory):
        with strategy.scope():
            model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, kernel_initializer="ones")])
            optimizer = keras.optimizers.Adam(0.1)

        @jobs.as_written
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(x) ** 2)
            weights = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

        class Runner(sk.StandardTrainer):
            @jobs.as_written
            def train_step(self, iterator):
                strategy.run(step, [next(iterator)])

        data = sk.utils.make_distributed_dataset(
            strategy, tf.data.Dataset.from_tensors(jobs.batch(0)[0]).repeat()
        )
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        manager = tf.train.CheckpointManager(
            checkpoint, directory, 2, step_counter=optimizer.iterations, checkpoint_interval=4
        )
        return sk.Controller(
            trainer=Runner(data, sk.StandardTrainerOptions(use_tf_while_loop=False)),
            global_step=optimizer.iterations,
            strategy=strategy,
            steps_per_loop=2,
            checkpoint_manager=manager,
        )

    (whole := controller(tmp_path / "whole")).train(2)
    shutil.copytree(tmp_path / "whole", tmp_path / "run")
    whole.train(6)
    controller(tmp_path / "run").train(6)
    assert names(tmp_path / "run") == ["ckpt-2", "ckpt-6"]
    jobs.assert_equal_runs(tmp_path / "run", tmp_path / "whole")


def test_exporting_live_weights_beside_an_average_is_warned_of(keras, tmp_path):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    optimizer = sk.optimization.ExponentialMovingAverage(keras.optimizers.SGD())
    optimizer.shadow_copy(model)
    best = [actions.ExportBest("validation_loss", "min")]
    controller = Job(tmp_path, model=model, optimizer=optimizer, eval_actions=lambda _: best).controller
    with pytest.warns(UserWarning, match="exports the live weights"):
        controller.train_and_evaluate(5)
