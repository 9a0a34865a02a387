"""Run directories written by each format version open, whole, and resume."""

import pathlib
import shutil

import numpy as np
import pytest

import stationkeep as sk
from stationkeep.checkpoints.ledger import FORMAT
from tests import toy
from tests.fixtures import make_runs

STORED = sorted((pathlib.Path(make_runs.__file__).parent).glob("format*/*"))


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
    for key in fresh:  # Another processor rounds differently, which Adam's early steps magnify.
        np.testing.assert_allclose(resumed[key], fresh[key], rtol=1e-3, atol=1e-4, err_msg=key)
