"""Run directories written by each format version open, whole, and resume."""

import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep.checkpoints.files.ledger import FORMAT
from tests import toy
from tests.fixtures import make_runs
from tests.trainers.controller import jobs

FIXTURES = pathlib.Path(make_runs.__file__).parent
STORED = sorted(FIXTURES.glob("format*/*keras*"))


def test_the_present_format_has_its_fixtures():
    assert {path.name for path in STORED if path.parent.name == f"format{FORMAT}"} == set(toy.KERAS)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_stored_run_resumes_as_if_it_had_just_been_trained(stored, tmp_path):
    keras, old = toy.KERAS[stored.name], shutil.copytree(stored, tmp_path / "old")
    assert sk.load_weights(toy.model(keras), old, which="best") == 20
    history = make_runs.trainer(keras, old, seed=5).fit(30, eval_interval=10).history
    make_runs.train(keras, tmp_path / "new", 30)
    resumed, fresh = toy.saved_state(old), toy.saved_state(tmp_path / "new")
    assert [row["step"] for row in history] == [5, 10, 15, 20, 25, 30]
    assert (resumed["actions"]["Counter"], resumed["actions"]["Recovery"]["trials"]) == ({"loops": 6}, 1)
    del resumed["actions"], fresh["actions"]
    assert resumed.keys() == fresh.keys()
    # Its averages had no statistics. These have set out from the moving ones, towards the fresh run's.
    for name in ("moving_mean", "moving_variance"):
        [moving] = (value for key, value in fresh.items() if f"{name}/.ATTRIBUTES" in key)
        for key in [key for key in fresh if name in key and "average" in key and "previous" not in key]:
            target = fresh.pop(key)
            assert np.linalg.norm(resumed[key] - target) < 0.6 * np.linalg.norm(moving - target), key
    for key in fresh:  # Another processor rounds differently, which Adam's early steps magnify.
        np.testing.assert_allclose(resumed[key], fresh[key], rtol=1e-3, atol=1e-4, err_msg=key)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_controllers_run_whose_slots_a_restore_creates_in_another_order(tmp_path):
    old = shutil.copytree(FIXTURES / "format1/legacy_controller", tmp_path / "old")
    resumed, fresh = make_runs.legacy_job(old), make_runs.legacy_job(tmp_path / "new").trained(15)
    resumed.optimizer._create_all_weights(resumed.model.weights[::-1])
    resumed.trained(15)
    assert resumed.boundaries == [10, 15]
    for key, value in jobs.saved(fresh.manager.directory).items():
        np.testing.assert_allclose(jobs.saved(old)[key], value, rtol=1e-3, atol=1e-4, err_msg=key)


def test_a_run_that_lacks_its_layers_constants_and_the_state_found_in_its_step(tmp_path):
    resumed = make_runs.adapted_trainer(
        shutil.copytree(FIXTURES / "format1/adapted", tmp_path / "old"), adapts=False
    )
    with pytest.warns(UserWarning, match="changes the variable 'calls', and the checkpoint holds nothing"):
        resumed.fit(20)
    (fresh := make_runs.adapted_trainer(tmp_path / "new")).fit(20)
    x = toy.arrays()[0]
    np.testing.assert_allclose(resumed.model(x), fresh.model(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "is_forked"), [("described", False), ("buffered", False), ("buffered", True)]
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_that_was_stored_in_the_middle_of_a_shuffled_pass(name, is_forked, tmp_path):
    old = shutil.copytree(FIXTURES / "format1" / name, tmp_path / "old")
    if is_forked:
        assert sk.fork(old, old := tmp_path / "fork") == 7
    keys = tf.train.load_checkpoint(f"{old}/_stationkeep/extras/input.ckpt-7").get_variable_to_shape_map()
    assert ("0/iterator" in keys) == (name == "buffered" and not is_forked)
    for ours, fresh in zip(
        *(make_runs.shuffled_fit(each).get_weights() for each in (old, None)), strict=True
    ):
        np.testing.assert_allclose(ours, fresh, rtol=1e-4, atol=1e-6)
    assert [event["step"] for event in toy.events(old, "restore")] == [7]
