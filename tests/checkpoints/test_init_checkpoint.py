"""Warm starts, from each kind of source."""

import numpy as np
import pytest

import stationkeep as sk
from tests import toy

SOURCES = ["run", "run/ckpt-10", "model.weights.h5", "model.keras"]


@pytest.fixture(scope="module", params=toy.KERAS.values(), ids=toy.KERAS)
def trained(request, tmp_path_factory):
    """Returns the Keras module, a directory with every source in it, and the weights that the sources hold."""
    directory = tmp_path_factory.mktemp("sources")
    trainer = toy.trainer(request.param, directory / "run", eval_data=None)
    trainer.fit(10)
    trainer.model.save_weights(directory / "model.weights.h5")
    trainer.model.save(directory / "model.keras")
    return request.param, directory, trainer.model.get_weights()


def started(keras, source, model_dir=None, **arguments):
    """Returns a trainer that has started as in `fit`. `as_orbit` saves the time of tracing its loop."""
    trainer = toy.trainer(keras, model_dir, seed=7, init_checkpoint=source, **arguments)
    trainer.as_orbit()
    return trainer


@pytest.mark.parametrize("source", SOURCES)
def test_the_weights_come_alone_and_the_averages_start_from_them(trained, source):
    keras, directory, weights = trained
    trainer = started(keras, directory / source)
    np.testing.assert_equal(trainer.model.get_weights(), weights)
    with trainer.optimizer.averaged_weights():
        np.testing.assert_equal(trainer.model.get_weights(), weights)
    assert trainer.global_step.numpy() == trainer.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize("source", SOURCES)
def test_a_mismatch_names_the_variables_and_changes_nothing(trained, source):
    keras, directory, _ = trained
    model = toy.model(keras, units=5)
    before = model.get_weights()
    with pytest.raises(ValueError, match="hidden"):
        started(keras, directory / source, model=model)
    np.testing.assert_equal(model.get_weights(), before)


def test_fit_starts_from_it_and_the_runs_own_checkpoint_then_wins(trained, tmp_path):
    keras, directory, weights = trained
    seen = []

    class Look(sk.Action):
        def begin(self, run):
            seen.append((run.step, run.model.get_weights()))

        def __call__(self, output):
            pass

    arguments = {"seed": 7, "eval_data": None, "run_eagerly": True}
    first = toy.trainer(keras, tmp_path, init_checkpoint=directory / "run", actions=[Look()], **arguments)
    first.fit(1)
    toy.trainer(keras, tmp_path, init_checkpoint=tmp_path / "long gone", actions=[Look()], **arguments).fit(1)
    np.testing.assert_equal(seen, [(0, weights), (1, first.model.get_weights())])


@pytest.mark.parametrize("name", ["absent", "cut.keras", "cut.weights.h5"])
def test_a_missing_or_damaged_source_is_named(trained, tmp_path, name):
    keras, directory, _ = trained
    if name != "absent":
        (tmp_path / name).write_bytes((directory / name.replace("cut", "model")).read_bytes()[:500])
    with pytest.raises((FileNotFoundError, ValueError), match=f"`init_checkpoint` .*{name}"):
        started(keras, tmp_path / name)
