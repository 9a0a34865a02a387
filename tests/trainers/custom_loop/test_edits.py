"""An edited script is refused, whether or not its run has finished."""

import numpy as np
import pytest
import tensorflow as tf

import stationkeep as sk
from tests import loops, toy
from tests.trainers.custom_loop.scripts import PauseWithin, Protected, dataset, weights


def script(
    keras,
    directory,
    *,
    rate=0.01,
    scale=1.0,
    passed=1.0,
    rows=0,
    inline=False,
    eager=False,
    extra=(),
    **options,
):
    model, optimizer = toy.model(keras), keras.optimizers.Adam(rate)
    descend, seen = loops.train_step_of(model, optimizer, lambda step: step), []
    data = None if inline else dataset(seed=rows)

    def step(x, y, factor):
        return descend(x * scale * factor, y)

    def with_more(x, y, factor, more):
        return descend(x * scale * factor + more, y)

    step = with_more if extra else step
    epochs = options.pop("epochs", 2)
    with Protected(model, optimizer, model_dir=directory, **options) as loop:
        step = loop.guard(step if eager else tf.function(step))
        for epoch in loop.epochs(epochs):
            for x, y in loop.batches(dataset(seed=rows + epoch * (inline == "varying")) if inline else data):
                step(x, y, passed, *extra)
            seen.append(epoch)
    return loop.result, seen, weights(model)


EDITS = {
    "learning_rate was 0.01, and is now 0.02": {"rate": 0.02},
    "scale was 1.0, and is now 2.0": {"scale": 2.0},
    "the constant": {"passed": 2.5},
    "data/from_tensor_slices": {"rows": 1},
    "train_step": {"extra": [1.0]},
}


def contents(directory):
    return {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and "lock" not in path.name
    }


@pytest.mark.parametrize("is_finished", [False, True])
def test_each_edit_is_named_and_nothing_changes(keras, is_finished, tmp_path):
    script(keras, tmp_path, passed=1.5, actions=[] if is_finished else [PauseWithin(8)])
    before = contents(tmp_path)
    for named, edit in EDITS.items():
        with pytest.raises(ValueError, match=f"(?s)another experiment.*{named}"):
            script(keras, tmp_path, **{"passed": 1.5, **edit})
    assert contents(tmp_path) == before
    assert script(keras, tmp_path, passed=1.5)[1] == ([] if is_finished else [1])


def test_an_eager_step_is_compared_by_its_code(keras, tmp_path):
    script(keras, tmp_path, eager=True)
    with pytest.raises(ValueError, match=r"scale was 1\.0, and is now 2\.0"):
        script(keras, tmp_path, eager=True, scale=2.0)


def test_data_that_the_loop_makes_is_compared_when_it_comes(keras, tmp_path, capsys):
    script(keras, tmp_path, inline=True, actions=[PauseWithin(8)])
    with pytest.raises(ValueError, match="data/from_tensor_slices"):
        script(keras, tmp_path, inline=True, rows=5)
    np.testing.assert_equal(script(keras, tmp_path, inline=True)[2], script(keras, None, inline=True)[2])
    script(keras, tmp_path, inline=True)
    assert "could not be compared" in capsys.readouterr().out


def test_data_that_differs_in_each_epoch_may_depend_on_the_weights_and_is_only_warned_of(keras, tmp_path):
    script(keras, tmp_path, inline="varying", actions=[PauseWithin(8)])
    with pytest.warns(UserWarning, match="makes other data for this epoch"):
        assert script(keras, tmp_path, inline="varying", rows=5)[0].step == 12


@pytest.mark.parametrize("edit", [{"rows": 1}, {"extra": [1.0]}], ids=["data", "signature"])
def test_restart_and_apply(keras, edit, tmp_path):
    script(keras, tmp_path / "a")
    sk.fork(tmp_path / "a", tmp_path / "b")
    _, seen, restarted = script(keras, tmp_path / "a", on_change="restart", **edit)
    np.testing.assert_equal((seen, restarted), script(keras, None, **edit)[1:])
    assert script(keras, tmp_path / "a", **edit)[1] == []
    result, seen, _ = script(keras, tmp_path / "b", on_change="apply", epochs=3, **edit)
    assert (result.step, set(seen), [row["step"] for row in result.history]) == (18, {2}, [6, 12, 18])
    assert script(keras, tmp_path / "b", epochs=4, **edit)[1] == [3]


def test_another_way_ins_directory_is_refused(keras, tmp_path):
    toy.trainer(keras, tmp_path, optimizer=keras.optimizers.Adam(0.01)).fit(5)
    with pytest.raises(ValueError, match=r"another experiment|not written by a `CustomLoop`"):
        script(keras, tmp_path)
