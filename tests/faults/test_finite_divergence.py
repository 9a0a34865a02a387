"""The default `Recovery` rolls back a ruin that stays finite, and leaves a healthy run alone, however it looks."""

import numpy as np
import pytest

import stationkeep as sk
from stationkeep import actions
from tests import runners, toy
from tests.faults import panel


def each_with_a_keras(cases):
    versions = list(toy.KERAS)
    own = [pytest.param(case, toy.KERAS[versions[i % 2]], id=case.__name__) for i, case in enumerate(cases)]
    return pytest.mark.parametrize(("case", "version"), own)


@each_with_a_keras(panel.HEALTHY)
def test_a_healthy_run_that_looks_alarming_is_left_alone(case, version, tmp_path):
    _, history = panel.run(case, version, 0, tmp_path, checkpoint_interval=40)
    assert history.result.outcome == "completed" and not toy.events(tmp_path, "rollback")


@each_with_a_keras(panel.CURABLE)
def test_a_run_goes_on_past_the_data_that_ruined_it(case, version, tmp_path):
    _, history = panel.run(case, version, 0, tmp_path)
    assert len(history.epoch) in (6, 16) and history.history["loss"][-1] < 0.7
    assert {event["batches"] for event in toy.events(tmp_path, "left_out")} == {
        5 if "classes" in case.__name__ else 1
    }


@each_with_a_keras(panel.HOPELESS)
def test_if_every_try_fails_the_last_healthy_weights_are_what_is_left(case, version, tmp_path):
    model, error = panel.run(case, version, 0, tmp_path, max_to_keep=1)
    assert isinstance(error, RuntimeError) and "has used its trials" in str(error)
    kept, arguments = case(version, 0)
    sk.load_weights(kept, tmp_path)
    assert kept.evaluate(arguments["x"], arguments["y"], verbose=0) < 2
    np.testing.assert_equal(model.get_weights(), kept.get_weights())


def through_trainer(keras, directory, data, added):
    arguments = {"optimizer": keras.optimizers.SGD(0.1), "stateful": False, "eval_data": None}
    toy.trainer(keras, directory, train_data=data, actions=added, **arguments).fit(40)


def through_runner(keras, directory, data, added):
    runner = runners.Classifier(keras, toy.model(keras, stateful=False), keras.optimizers.SGD(0.1), data)
    runners.controller(runner, directory, actions=added).train(40)


def through_two_replicas(keras, directory, data, added):
    with toy.mirrored(["/cpu:0", "/cpu:1"]).scope():
        model, optimizer = toy.model(keras, stateful=False), keras.optimizers.SGD(0.1)
    toy.trainer(
        keras,
        directory,
        model=model,
        optimizer=optimizer,
        train_data=data,
        actions=added,
        eval_data=None,
        metrics=(),
    ).fit(40)


@pytest.mark.parametrize("way", [through_trainer, through_runner, through_two_replicas])
def test_the_result_is_that_of_a_run_without_the_batch(way, keras, tmp_path):
    way(keras, tmp_path / "a", toy.train_data(lambda i: i == 27, by=1e4), [actions.Recovery()])
    clean = toy.train_data().enumerate().filter(lambda i, _: i != 27).map(lambda _, batch: batch)
    way(keras, tmp_path / "b", clean, [])
    ours, expected = (
        {k: v for k, v in toy.saved_state(tmp_path / name).items() if k.startswith("model")} for name in "ab"
    )
    np.testing.assert_equal(ours, expected)
