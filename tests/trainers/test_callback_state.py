"""A callback's state is saved in the same way by `fit` and by the action `KerasCallback`."""

import numpy as np
import pytest

import stationkeep as sk
from stationkeep import actions
from tests import toy
from tests.trainers.keras_fit.scripts import compiled
from tests.trainers.keras_fit.test_callbacks import ROWS, keeper, pause


@pytest.mark.parametrize("way", ["fit", "trainer"])
def test_state_of_any_shape_resumes_and_rolls_back(keras, way, tmp_path):
    def run(directory, seed, *added):
        callback = keeper(keras)
        if way == "fit":
            model = compiled(keras, seed=seed)
            sk.fit(model, **ROWS, callbacks=[callback], model_dir=tmp_path / directory, actions=added)
        else:
            added = [actions.Recovery(), actions.KerasCallback(callback), *added]
            toy.trainer(keras, tmp_path / directory, seed=seed, actions=added).fit(40, eval_interval=5)
        return callback.values()

    run("broken", 0, pause(15))
    np.testing.assert_equal(run("broken", 1, toy.Once(25, toy.poison)), run("unbroken", 0))
    assert len(toy.events(tmp_path / "broken", "rollback")) == 1
    own_data = np.full(7, 1234.5).tobytes()
    assert not any(own_data in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
