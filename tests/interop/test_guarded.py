"""`GuardedController` under Model Garden's `Trainer`, with its average, loss scale, recovery and evaluator."""

import concurrent.futures
import functools
import itertools
import time

import numpy as np
import orbit
import pytest
import tensorflow as tf
import tf_keras
from official.core import base_task, config_definitions, train_lib

import stationkeep as sk
from tests import runners, toy
from tests.trainers.controller import jobs


class Task(base_task.Task):
    def __init__(self, params, data):
        super().__init__(params)
        self.data = data

    def build_model(self):
        return toy.model(tf_keras)

    def build_inputs(self, params, input_context=None):
        return self.data() if params.is_training else toy.eval_data()

    def build_losses(self, labels, model_outputs, aux_losses=None):
        logits = tf.cast(model_outputs, tf.float32)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def experiment(
    directory, steps, controller, *, mode="train", data=toy.train_data, devices=1, scale=None, after=()
):
    """Returns the weights and the optimizer's state, and every output."""
    trainer = {
        "preemption_on_demand_checkpoint": False,
        "train_steps": steps, "steps_per_loop": 5, "summary_interval": 5, "checkpoint_interval": 5,
        "validation_steps": 2, "validation_interval": 10, "continuous_eval_timeout": 0,
        "loss_upper_bound": 20.0, "recovery_max_trials": 1,
        "optimizer_config": {
            "optimizer": {"type": "adam"},
            "learning_rate": {"type": "constant", "constant": {"learning_rate": 0.01}},
            "ema": {"average_decay": 0.9},
        },
    }  # fmt: skip
    params = config_definitions.ExperimentConfig(trainer=config_definitions.TrainerConfig(trainer))
    params.override(
        {"task": {"train_data": {"is_training": True}, "validation_data": {"is_training": False}}}
    )
    if scale:
        params.override({"runtime": {"mixed_precision_dtype": "float16", "loss_scale": scale}})
    outputs, strategy = [], toy.mirrored([f"CPU:{index}" for index in range(devices)])

    def note(output):
        outputs.append({name: float(tf.convert_to_tensor(value)) for name, value in output.items()})

    with strategy.scope():
        run = train_lib.OrbitExperimentRunner(
            strategy, Task(params.task, data), mode, params, str(directory),
            train_actions=[note, *after], eval_actions=[note], controller_cls=controller,
        )  # fmt: skip
    run.run()
    reader = tf.train.load_checkpoint(run.trainer.checkpoint.write(f"{directory}-state/state"))
    keys = [key for key in reader.get_variable_to_shape_map() if key.startswith(("model", "optimizer"))]
    assert any("/average/" in key for key in keys)
    return {key: reader.get_tensor(key) for key in keys}, outputs


def without(*indices):
    kept = lambda index, _: tf.reduce_all(index != indices)  # noqa: E731
    return lambda: toy.train_data().enumerate().filter(kept).map(lambda _, batch: batch)


@pytest.mark.parametrize("devices", [1, 2])
def test_with_their_average_it_equals_orbit(tmp_path, devices):
    settings = {"mode": "train_and_eval", "devices": devices}
    expected = experiment(tmp_path / "orbit", 20, orbit.Controller, **settings)
    np.testing.assert_equal(experiment(tmp_path / "ours", 20, sk.GuardedController, **settings), expected)
    assert jobs.names(tmp_path / "ours") == jobs.names(tmp_path / "orbit")
    tags = [[row[:3] for row in jobs.summaries(tmp_path / name)] for name in ("ours", "orbit")]
    assert tags[0] == tags[1]


@pytest.mark.parametrize("scale", [None, "dynamic", 128])
def test_a_nan_batch_moves_neither_weights_nor_average(tmp_path, scale):
    """Under Orbit, their average fails inside a loss scale. A power of two changes no bit of a float32 model."""
    expected, _ = experiment(tmp_path / "orbit", 14, orbit.Controller, data=without(7))
    bad = lambda: toy.train_data(lambda index: index == 7)  # noqa: E731
    found, _ = experiment(tmp_path / "ours", 15, sk.GuardedController, data=bad, scale=scale)
    np.testing.assert_equal({key: found[key] for key in expected}, expected)
    assert [value for key, value in found.items() if "current_loss_scale" in key] == [2**15] * (
        scale == "dynamic"
    )


def test_their_recovery_goes_on_with_later_batches(tmp_path):
    loops = itertools.count(1)
    too_high = lambda output: output.update(training_loss=99.0) if next(loops) == 2 else None  # noqa: E731
    expected, _ = experiment(tmp_path / "orbit", 15, orbit.Controller, data=without(5, 6, 7, 8, 9))
    found, _ = experiment(tmp_path / "ours", 15, sk.GuardedController, after=[too_high])
    np.testing.assert_equal(found, expected)
    assert [(event["step"], event["to_step"]) for event in toy.events(tmp_path / "ours", "rollback")] == [
        (10, 5)
    ]


def test_either_side_resumes_the_other_and_their_evaluator_follows_a_live_run(tmp_path):
    def follow(run):
        while not tf.train.latest_checkpoint(run.model_dir).endswith("-15"):
            time.sleep(0.05)
        with concurrent.futures.ThreadPoolExecutor() as pool:  # Outside this run's strategy.
            scores.extend(
                pool.submit(experiment, run.model_dir, 1, orbit.Controller, mode="continuous_eval").result()[
                    1
                ]
            )

    scores = []
    state, _ = experiment(tmp_path / "run", 10, orbit.Controller)
    np.testing.assert_equal(experiment(tmp_path / "run", 10, sk.GuardedController)[0], state)
    with pytest.warns(UserWarning, match="holds no position in `train_dataset`"):
        state, _ = experiment(tmp_path / "run", 20, sk.GuardedController, after=[toy.Once(20, follow)])
    experiment(tmp_path / "at 15", 10, orbit.Controller)
    experiment(tmp_path / "at 15", 15, sk.GuardedController)
    assert scores == experiment(tmp_path / "at 15", 15, sk.GuardedController, mode="eval")[1]
    restored, _ = experiment(tmp_path / "run", 20, orbit.Controller)  # It builds its slots only for a step.
    np.testing.assert_equal(restored, {key: state[key] for key in restored})
    further, _ = experiment(tmp_path / "run", 25, orbit.Controller)
    assert further.keys() == state.keys() and [
        value for key, value in further.items() if "/iter/" in key
    ] == [25]


def test_our_actions_see_their_average(tmp_path):
    added = [
        sk.actions.MagnitudePruning(0.5, begin_step=0, end_step=5),
        sk.actions.ExportBest("validation_loss", "min", begin_step=20),
    ]
    controller = functools.partial(sk.GuardedController, actions=added)
    state, _ = experiment(tmp_path / "run", 20, controller, mode="train_and_eval")
    [average] = (value for key, value in state.items() if "/average/" in key and value.shape == (6, 8))
    sk.load_weights(best := toy.model(tf_keras), tmp_path / "run", "best")
    np.testing.assert_allclose(best.get_weights()[0], average, atol=1e-6)
    assert np.mean(best.get_weights()[0] == 0) == 0.5


@pytest.mark.parametrize("options", [(True, True), (True, False), (False, False)])
def test_a_runner_of_the_real_orbit(options, tmp_path):
    def trained(cls, data, steps):
        runner = runners.classifier(orbit)(
            tf_keras,
            toy.model(tf_keras),
            tf_keras.optimizers.Adam(),
            data,
            orbit.StandardTrainerOptions(*options),
        )
        runners.controller(runner, cls=cls).train(steps)
        return runner.model.get_weights()

    expected = trained(orbit.Controller, without(7)(), 14)
    np.testing.assert_equal(trained(sk.GuardedController, toy.train_data(lambda i: i == 7), 15), expected)
