"""A resume with other settings, and forks, through every way in."""

import dataclasses
import json
import shutil

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions, cli
from stationkeep.reporting.reading.run_directory import RunDirectory
from tests import toy
from tests.faults import ways
from tests.faults.harness import model_and_optimizer_in, named
from tests.faults.ways import Script
from tests.reporting.logs import inspected
from tests.reporting.test_page import in_browser, report
from tests.trainers.controller import jobs

WAYS = [
    Script("trainer", "keras3"),
    Script("fit", "keras3"),
    Script("fit", "tf_keras"),
    Script("runner", "tf_keras"),
]
PLAIN = [dataclasses.replace(script, optimizer="plain", actions=(), evaluates=False) for script in WAYS]
APPLY, RAISE, WARN = ((("on_change", each),) for each in ("apply", "raise", "warn"))


def changes(directory):
    return {event["setting"]: (event["before"], event["now"]) for event in toy.events(directory, "changed")}


@named(PLAIN)
def test_a_change_is_refused_or_logged_with_both_values(way, tmp_path):
    before = jobs.contents(way.halfway(tmp_path))
    way.fails(tmp_path, "optimizer/weight_decay was None, and is now 0.5", optimizer="decayed", options=RAISE)
    assert jobs.contents(tmp_path) == before
    way.run(tmp_path, steps=30, seed=3, options=RAISE)
    [warning] = way.run(tmp_path, optimizer="decayed", options=WARN).warnings
    assert "weight_decay" in warning and changes(tmp_path) == {"optimizer/weight_decay": ("None", "0.5")}


@named(PLAIN)
def test_a_new_rate_wins_only_if_it_is_applied_and_then_also_after_a_rollback(way, tmp_path):
    assert (
        'on_change="apply"'
        in way.finish(way.halfway(tmp_path / "warned"), optimizer="slower", options=WARN).warnings[0]
    )
    assert changes(tmp_path / "warned") == {"optimizer/learning_rate": ("0.01", "0.001")}
    faults = {"actions": ("recovery",), "faults": ((("train", 30), "poison"),)}
    applied = way.run(way.halfway(tmp_path / "applied"), optimizer="slower", options=APPLY, **faults)
    rates = [
        value for key, value in model_and_optimizer_in(tmp_path / "applied").items() if "learning_rate" in key
    ]
    assert rates == [np.float32(0.001)] and applied.losses[-1] > way.unbroken.losses[-1]


@named([*PLAIN, dataclasses.replace(PLAIN[-1], optimizer="legacy")])
def test_a_schedule_takes_over_with_the_slots_and_hands_back(way, tmp_path):
    """Its rate stays 0.01, so the run has to end as an unbroken one."""
    scheduled = "legacy, scheduled" if way.script.optimizer == "legacy" else "scheduled"
    if way.script.optimizer != "legacy":
        way.fails(
            way.halfway(tmp_path), "was 0.01, and is now the schedule ExponentialDecay", optimizer=scheduled
        )
    way.run(way.halfway(tmp_path), steps=30, optimizer=scheduled, options=APPLY, seed=3)
    way.finish(tmp_path, options=APPLY)


@named(PLAIN)
def test_an_added_average_starts_from_the_restored_weights(way, tmp_path):
    way.run(way.halfway(tmp_path), optimizer="averaged", options=APPLY, seed=3)
    sk.load_weights(live := ways.model_of(way.script), tmp_path)
    np.testing.assert_equal([weight.numpy() for weight in live.trainable_weights], way.unbroken.weights)
    kernels = []
    for step, averaged in ((20, False), (40, False), (40, True)):
        sk.load_weights(model := ways.model_of(way.script), tmp_path, step, averaged=averaged)
        kernels.append(model.get_weights()[0])
    start, end, average = kernels
    assert 0 < np.linalg.norm(average - end) < np.linalg.norm(start - end)


@named(PLAIN)
def test_freezing_keeps_the_other_slots_and_unfreezing_starts_its_own(way, tmp_path):
    def slots(step, shape):
        state = model_and_optimizer_in(tmp_path, step)
        return sorted(float(np.abs(value).sum()) for value in state.values() if np.shape(value) == shape)

    way.fails(way.halfway(tmp_path), "model/Dense 1/trainable was True, and is now False", model="frozen")
    # Every step is skipped, so the checkpoints show what was restored.
    idle = {"actions": ("skip all",), "options": APPLY, "seed": 3}
    way.run(tmp_path, steps=30, model="frozen", **idle)
    way.run(tmp_path, steps=40, **idle)
    assert slots(20, (8, 3)) == slots(30, (8, 3)) == slots(40, (8, 3)) and min(slots(20, (8, 3))) > 0
    [kernel] = slots(30, (6, 8))
    assert slots(40, (6, 8)) == [0, 0, kernel] and kernel in slots(20, (6, 8))
    assert way.run(tmp_path, steps=50, options=APPLY).step == 50 and min(slots(50, (6, 8))) > 0


def test_the_loss_an_activation_an_action_and_the_batch(keras, tmp_path):
    def fit(activation, loss, sparsity, batch, export):
        model = keras.Sequential(
            [keras.Input([6]), keras.layers.Lambda(lambda x: x), keras.layers.Dense(3, activation)]
        )
        added = [
            actions.MagnitudePruning(sparsity, begin_step=0, end_step=5),
            actions.EMACheckpointing(export),
        ]
        data = toy.train_data().unbatch().batch(batch)
        return toy.trainer(
            keras, tmp_path, model=model, loss=loss, actions=added, train_data=data, on_change="warn"
        ).fit(10)

    first = fit("relu", lambda y, p: tf.reduce_mean(p**2), 0.5, 8, tmp_path / "a")
    assert fit("relu", lambda y, p: tf.reduce_mean(p**2), 0.5, 8, tmp_path / "b") == first and not changes(
        tmp_path
    )
    with pytest.warns(UserWarning, match='activation was "relu", and is now "tanh"'):
        fit("tanh", lambda y, p: tf.reduce_mean(p**4), 0.6, 4, tmp_path / "a")
    found = changes(tmp_path)
    assert found.keys() == {
        "model/Dense 1/activation",
        "loss/constants in `<lambda>`",
        "actions/MagnitudePruning/sparsity",
        "train_data/batch 2/batch_size",
        "the training step/constants in `<lambda>`",
    }
    assert (found["train_data/batch 2/batch_size"], found["actions/MagnitudePruning/sparsity"]) == (
        ("8", "4"),
        ("0.5", "0.6"),
    )


def test_a_real_architecture_is_unfrozen_and_its_generated_names_are_no_change(tmp_path):
    def fit(epochs, is_frozen, on_change):
        base = keras3.applications.MobileNet(
            (32, 32, 3), alpha=0.25, weights=None, include_top=False, pooling="avg"
        )
        base.trainable = not is_frozen
        (model := keras3.Sequential([base, keras3.layers.Dense(3)])).compile("adam", "mse", jit_compile=False)
        sk.fit(model, x, x[:, 0, 0], 4, epochs, 0, model_dir=tmp_path, on_change=on_change)
        return base.get_weights()[0]

    x = np.random.default_rng(0).random((4, 32, 32, 3), "float32")
    frozen = fit(1, True, "raise")
    np.testing.assert_array_equal(fit(2, True, "raise"), frozen)
    with pytest.warns(UserWarning, match="start fresh"):
        assert np.abs(fit(3, False, "apply") - frozen).max() < 0.01
    assert {name.rpartition("/")[2] for name in changes(tmp_path)} == {"trainable", "the training step"}


def test_an_actions_secrets_and_collections_are_not_recorded(tmp_path):
    class Notify(sk.Action):
        changes_training = True

        def __init__(self, level, api_key, seen, table):
            self.level, self.api_key, self.seen, self.table = level, api_key, seen, table

        def __call__(self, output):
            assert self.level and self.api_key in self.seen[0] and len(self.table)

    toy.trainer(
        tf_keras,
        tmp_path,
        actions=[Notify(3, "hunter2", [["hunter2"], {"Authorization": "hunter2"}], np.zeros(10**7))],
    ).fit(5)
    assert not any(b"hunter2" in content for content in jobs.contents(tmp_path).values())
    recorded = dict(json.loads((settings := tmp_path / "_stationkeep/settings.json").read_text())["settings"])
    assert recorded["actions/Notify/level"]["text"] == "3" and settings.stat().st_size < 50_000


def test_the_other_settings_of_a_legacy_optimizer_are_applied_too(tmp_path):
    for steps, momentum, on_change, expected in ((5, 0.5, "warn", 0.5), (10, 0.9, "apply", 0.9)):
        optimizer = tf_keras.optimizers.legacy.SGD(0.01, momentum)
        toy.trainer(tf_keras, tmp_path, optimizer=optimizer, on_change=on_change).fit(steps)
        assert optimizer.momentum.numpy() == pytest.approx(expected)


@named(WAYS[1:2] + WAYS[3:])
def test_a_fork_ends_as_its_parent(way, tmp_path, capsys):
    assert way.unbroken
    before = jobs.contents(parent := way.root / "unbroken")
    assert cli.main(["fork", str(parent), str(tmp_path), "--step", "20"]) == 0
    assert (inspected(capsys, tmp_path)["step"], toy.events(tmp_path, "fork")[0]["parent"]) == (
        20,
        str(parent),
    )
    way.finish(tmp_path, options=RAISE)
    assert [event["step"] for event in toy.events(tmp_path, "eval")] == [10, 20, 30, 40]
    assert jobs.contents(parent) == before


def test_a_fork_of_a_live_run_has_its_exports_and_its_history(tmp_path):
    def trainer(name, *more):
        added = [
            actions.ExportBest("validation_loss", "max"),
            actions.PostHocSnapshots(10),
            actions.EMACheckpointing(),
        ]
        return toy.trainer(tf_keras, tmp_path / name, actions=[*added, *more], max_to_keep=3)

    forks = toy.Once(35, lambda run: sk.fork(run.model_dir, tmp_path / "fork", 20))
    parent = trainer("parent", forks).fit(40, eval_interval=10)
    assert sk.load_weights(toy.model(tf_keras), tmp_path / "fork/ema_checkpoints") == 20
    assert trainer("fork").fit(40, eval_interval=10) == parent
    toy.assert_same_state(tmp_path / "fork", tmp_path / "parent")
    listed = [
        sorted(str(path.relative_to(root)) for path in root.glob("*/*.index"))
        for root in (tmp_path / "fork", tmp_path / "parent")
    ]
    assert listed[0] == listed[1] and "best/ckpt-10.index" in listed[0]


@named(WAYS[:1])
def test_what_cannot_be_forked(way, tmp_path, capsys):
    run = way.halfway(tmp_path / "run")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").write_text("mine")
    jobs.truncate(run / "ckpt-20.data-00000-of-00001")
    cases = {
        "is not an empty directory": [run, tmp_path / "taken"],
        "has no checkpoint of step 15. It has those of steps 10, 20": [run, tmp_path / "new", "--step", 15],
        "ckpt-20 cannot be forked": [run, tmp_path / "new"],
        "inside the run's own directory": [run, run / "new"],
        "does not exist": [tmp_path / "none", tmp_path / "new"],
    }
    for text, arguments in cases.items():
        assert cli.main(["fork", *map(str, arguments)]) == 2 and text in capsys.readouterr().err
    assert not list(tmp_path.glob("new/*")) and (tmp_path / "taken/notes.txt").read_text() == "mine"
    assert (
        sk.fork(run, f"ram://{tmp_path.name}", 10)
        == sk.fork(f"ram://{tmp_path.name}", tmp_path / "new")
        == 10
    )
    way.finish(tmp_path / "new")


@named(PLAIN[:1])
def test_runs_are_compared(way, tmp_path, capsys):
    way.run(way.halfway(first := tmp_path / "a"), optimizer="slower", options=APPLY)
    second = way.halfway(tmp_path / "b")
    assert cli.main(["inspect", str(first), str(second)]) == 0
    assert capsys.readouterr().out.splitlines()[-4:] == [
        "settings     1 differs",
        "  optimizer/learning_rate",
        f"    0.001  in {first}",
        f"    0.01  in {second}",
    ]
    assert cli.main(["inspect", str(first), str(second), "--json"]) == 0
    assert [run["step"] for run in json.loads(capsys.readouterr().out)["runs"]] == [40, 20]
    report(tmp_path, first, second)
    seen = in_browser(tmp_path, 360)
    assert "optimizer/learning_rate\t0.001\t0.01" in seen["text"] and seen["overflow"] == 0
    assert seen["charts"]["loss"].count("train") == 2


def test_the_paths_in_a_moved_log_are_resolved(tmp_path):
    for steps in (10, 20):
        toy.trainer(tf_keras, tmp_path / "old", actions=[actions.EMACheckpointing()]).fit(steps)
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    found = [event["path"] for event in RunDirectory(moved).events() if "path" in event]
    assert len(found) == 5 and all(path.startswith(f"{moved}/") for path in found)
