"""Through every way in, an edit is refused and named, and what is no edit resumes."""

import shutil

import numpy as np
import pytest

from tests import toy
from tests.experiment.scripts import assert_same_weights, causes, each_way, refusal
from tests.reporting.logs import inspected
from tests.trainers.controller.jobs import contents

TRAIN = {"fit": "x", "trainer": "train_data", "runner": "train_dataset"}
HELD_OUT = {"fit": "validation_data", "trainer": "eval_data", "runner": "eval_dataset"}
EDITS = [
    ({"power": 1.5}, "the constant 2.0 in `loss_with_a_global` is now 1.5"),
    ({"scale": 0.75}, "model/Scaled 1/scale was 0.5, and is now 0.75"),
    ({"subtracts": True}, "model/Scaled 1/subtracts was False, and is now True"),
    ({"activation": "relu"}, 'model/Dense 1/activation was "tanh", and is now "relu"'),
    ({"frozen_seed": 2}, "weights that do not train/model/"),
    ({"is_frozen": False}, "model/Dense 1/trainable was False, and is now True"),
    ({"rate": 0.02}, "optimizer/learning_rate was 0.01, and is now 0.02"),
    ({"beta": 0.8}, "optimizer/beta_1 was 0.9, and is now 0.8"),
    ({"decay_steps": 9}, "optimizer/learning_rate was 0.01, and is now the schedule CosineDecay"),
    ({"noise": 0.5}, "{train}/map/function: the constant 0.25 in `<lambda>` is now 0.5"),
    ({"rows": (8, 40)}, "{train}/from_tensor_slices/data[0] has changed"),
    ({"held_out": (40, 48)}, "{held_out}/from_tensor_slices/data[0] has changed"),
    ({"decay": 0.5}, "actions/Decay/_shrinking was 0.9, and is now 0.5"),
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives a copy of a script's finished run, and its model."""
    runs = {}

    def copy(script, directory):
        if script not in runs:
            runs[script] = (home := tmp_path_factory.mktemp("stored")), script.run(home)
        shutil.copytree(runs[script][0], directory, dirs_exist_ok=True)
        return runs[script][1]

    return copy


@each_way
def test_each_edit_is_refused_and_named_with_nothing_changed(script, stored, tmp_path):
    stored(script, tmp_path)
    for index, (edit, words) in enumerate(EDITS):
        edited = script.but(**edit, epochs=2 + index % 2)
        model, optimizer = edited.model(), edited.optimizer()
        weights = model.get_weights()
        message = refusal(tmp_path, lambda: edited.run(tmp_path, model, optimizer))  # noqa: B023
        assert words.format(train=TRAIN[script.way], held_out=HELD_OUT[script.way]) in message
        assert len(causes(message)) <= 4, message
        np.testing.assert_equal(model.get_weights(), weights)
        assert not getattr(optimizer, "built", getattr(optimizer, "_built", False))


@each_way
@pytest.mark.filterwarnings("error::UserWarning:stationkeep|tests")
def test_what_is_no_edit_ends_as_an_unbroken_run(script, stored, tmp_path):
    stored(script, tmp_path / "moved")
    script.but(epochs=3, watches=True, prefetch=0, parallel=2, talks=True, loop=2).run(tmp_path / "moved")
    resumed = script.but(epochs=4, prefetch=3).run(tmp_path / "moved")
    assert_same_weights(resumed, script.but(epochs=4).run(tmp_path / "unbroken"))
    assert not toy.events(tmp_path / "moved", "changed")


@each_way
def test_a_finished_run_says_so_in_one_line(script, stored, tmp_path, capsys):
    finished = stored(script, tmp_path)
    capsys.readouterr()
    assert_same_weights(script.run(tmp_path), finished)
    [line] = capsys.readouterr().out.splitlines()
    assert f"{tmp_path} has completed already" in line


@each_way
def test_restart_sets_the_old_run_aside_and_trains_the_new_one(script, stored, tmp_path, capsys):
    old = stored(script.but(watches=True), run := tmp_path / "run")
    (run / "notes.txt").write_text("mine")
    before, edited = contents(run), script.but(power=1.5, watches=True, on_change="restart")
    fresh = edited.run(tmp_path / "fresh")
    for _ in range(2):  # The second finds nothing changed, and resumes.
        assert_same_weights(edited.run(run), fresh)
    capsys.readouterr()
    [aside] = inspected(capsys, run)["set_aside"]
    assert inspected(capsys, aside)["step"] == 8 and (run / "notes.txt").read_text() == "mine"
    kept = {
        name: content for name, content in before.items() if not str(name).endswith(("lock", "notes.txt"))
    }
    assert contents(run / "set_aside/1") == kept
    assert (
        inspected(capsys, run)["best"][0]["value"]
        == inspected(capsys, tmp_path / "fresh")["best"][0]["value"]
    )
    assert_same_weights(script.run(aside), old)


@each_way
def test_apply_needs_steps_and_then_the_new_settings_are_the_runs(script, stored, tmp_path):
    stored(script, tmp_path)
    edited = script.but(power=1.5, frozen_seed=2, on_change="apply")
    assert "nothing to apply" in refusal(tmp_path, lambda: edited.run(tmp_path))
    applied = edited.but(epochs=3).run(tmp_path)
    np.testing.assert_array_equal(applied.get_weights()[0], edited.model().get_weights()[0])
    assert_same_weights(edited.but(epochs=3).run(tmp_path), applied)
    assert "1.5 in `loss_with_a_global` is now 2.0" in refusal(
        tmp_path, lambda: script.but(epochs=3).run(tmp_path)
    )


@each_way
def test_a_model_that_has_learnt_since_is_not_overwritten(script, tmp_path):
    model = script.run(tmp_path)
    kernel = model.trainable_weights[0]
    kernel.assign_sub(0.01 * kernel)  # As a loop of the user's own would.
    learnt = model.get_weights()
    for on_change in ("raise", "warn", "apply"):
        again = script.but(epochs=3, on_change=on_change)
        assert "trained further" in refusal(tmp_path, lambda: again.run(tmp_path, model))  # noqa: B023
    np.testing.assert_equal(model.get_weights(), learnt)


@each_way
def test_frozen_weights_that_are_drawn_at_random_are_no_edit(script, tmp_path):
    drawn = script.but(frozen_seed=None)
    first = drawn.run(tmp_path).get_weights()[0]
    np.testing.assert_array_equal(drawn.but(epochs=3).run(tmp_path).get_weights()[0], first)
    assert "weights that do not train" in refusal(tmp_path, lambda: script.run(tmp_path))


@each_way
def test_the_code_is_compared_where_the_graphs_cannot_be(script, stored, tmp_path, monkeypatch):
    stored(script, tmp_path)
    monkeypatch.setattr("tensorflow.__version__", "99.0")
    for edit, words in (({"power": 1.5}, "POWER was 2.0, and is now 1.5"), EDITS[1], EDITS[3]):
        assert words in refusal(tmp_path, lambda: script.but(**edit).run(tmp_path))  # noqa: B023
    assert "noise was 0.25, and is now 0.5" in refusal(tmp_path, lambda: script.but(noise=0.5).run(tmp_path))
    script.but(epochs=3, eagerly=True).run(tmp_path)
