"""Another optimizer never takes over the slots of the one that was saved."""

import pathlib
import shutil

import pytest
import tf_keras

import stationkeep as sk
from tests import toy
from tests.fixtures import make_runs
from tests.trainers.controller import jobs

FAMILIES = {
    "keras3": toy.KERAS["keras3"].optimizers,
    "tf_keras": tf_keras.optimizers,
    "legacy": tf_keras.optimizers.legacy,
}


def trainer(family, directory, optimizer, **arguments):
    keras = toy.KERAS.get(family, tf_keras)
    return toy.trainer(keras, directory, optimizer=optimizer, stateful=False, eval_data=None, **arguments)


def optimizer(family, name):
    return getattr(FAMILIES[family], name)(0.01, **{"momentum": 0.9} if name == "SGD" else {})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("old", "new"), [("Adam", "Adamax"), ("Adagrad", "SGD"), ("SGD", "RMSprop")])
def test_it_is_refused_with_both_names_and_the_way_on(family, old, new, tmp_path):
    trainer(family, tmp_path / "a", optimizer(family, old)).fit(5)
    before = jobs.contents(tmp_path / "a")
    with pytest.raises(ValueError, match=f"`optimizer` was {old}, and is now {new}"):
        trainer(family, tmp_path / "a", optimizer(family, new)).fit(10)
    with pytest.raises(
        ValueError, match=f"trained with {old}, and the optimizer is now {new}.*init_checkpoint"
    ):
        trainer(family, tmp_path / "a", optimizer(family, new), on_change="warn").fit(10)
    assert jobs.contents(tmp_path / "a") == before
    if old == "Adam":
        assert trainer(
            family, tmp_path / "b", optimizer(family, new), init_checkpoint=tmp_path / "a/ckpt-5"
        ).fit(5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_controller_refuses_too_unless_it_only_evaluates_and_a_subclass_is_no_other(family, tmp_path):
    def job(optimizer, **arguments):
        return jobs.Job(
            tmp_path,
            model=make_runs.small_network(toy.KERAS.get(family, tf_keras)),
            optimizer=optimizer,
            **arguments,
        )

    job(optimizer(family, "Adam")).trained(5)
    with pytest.raises(ValueError, match="trained with Adam, and the optimizer is now Adamax"):
        job(optimizer(family, "Adamax"))
    assert job(optimizer(family, "Adamax"), trainer=None).step == 5
    assert job(type("Mine", (FAMILIES[family].Adam,), {})(0.01)).trained(10).boundaries == [10]


@pytest.mark.parametrize(("version", "old"), [("keras3", "Adam"), ("tf_keras", ".*momentums, velocities")])
def test_also_in_a_run_that_recorded_no_class(version, old, tmp_path):
    stored = shutil.copytree(pathlib.Path(make_runs.__file__).parent / "format1" / version, tmp_path / "run")
    keras = toy.KERAS[version]
    other = sk.optimization.ExponentialMovingAverage(keras.optimizers.Adamax(0.01))
    with pytest.raises(ValueError, match=f"trained with {old}, and the optimizer is now Adamax"):
        toy.trainer(keras, stored, optimizer=other).fit(30)
