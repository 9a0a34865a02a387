"""A `Trainer` takes the kinds of data, optimizer and state that `fit` takes."""

import keras as keras3
import numpy as np
import pytest

import stationkeep as sk
from tests import toy
from tests.trainers.keras_fit import scripts
from tests.trainers.keras_fit.scripts import X, Y, dataset, indexed


def test_an_actions_state_holds_arrays(tmp_path):
    class Histogram(sk.Action):
        state = {"counts": np.zeros(4, "int16")}

        def __call__(self, output):
            self.state["counts"][self.run.step % 4] += 1

    for steps in (10, 20):
        toy.trainer(keras3, tmp_path, actions=[action := Histogram()], eval_data=None).fit(steps)
    assert action.state["counts"].tolist() == [1, 1, 1, 1] and action.state["counts"].dtype == "int16"


def test_a_trainers_optimizer_copies_the_weights_of_init_checkpoint(tmp_path):
    toy.model(keras3, seed=7).save_weights(path := tmp_path / "start.weights.h5")

    def trained(seed, **options):
        optimizer = keras3.optimizers.ScheduleFreeAdamW(0.01)
        (trainer := toy.trainer(keras3, seed=seed, optimizer=optimizer, **options)).fit(5)
        return trainer.model

    scripts.assert_same_weights(trained(0, init_checkpoint=path), trained(7))


@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_a_trainer_takes_a_pydataset_too(keras, tmp_path, accumulation_steps):
    def fit(directory, steps, *added):
        data = {"train_data": indexed(keras, shuffles=True), "eval_data": indexed(keras, X[:8], Y[:8])}
        return toy.trainer(
            keras, tmp_path / directory, actions=added, accumulation_steps=accumulation_steps, **data
        ).fit(steps)

    assert fit("unbroken", 20).outcome == "completed"
    fit("broken", 10)
    fit("broken", 20)
    toy.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")


def test_and_a_generator(keras):
    ours, theirs = (toy.trainer(keras, train_data=data) for data in (scripts.generator(), dataset().repeat()))
    assert ours.fit(15) == theirs.fit(15)
