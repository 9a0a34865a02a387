"""One real run, through a skip, a rollback and a resume, as each way of watching shows it."""

import contextlib
import io
import json
import os
import shutil
import types

import pytest
import tf_keras
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stationkeep as sk
from stationkeep import actions, cli
from stationkeep.checkpoints.files.ledger import Ledger
from stationkeep.reporting.reading import verification
from tests import toy
from tests.reporting.logs import inspected


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path, live = tmp_path_factory.mktemp("run"), []

    def look(_):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            live.append(cli.main(["inspect", str(path), "--json", "--verify"]))
        live.append(json.loads(out.getvalue()))

    def fit(steps, *extra):
        added = [
            actions.Recovery(),
            actions.ExportBest("accuracy", "max"),
            actions.EMACheckpointing(),
            *extra,
        ]
        data = toy.train_data(lambda index: index == 2)
        trainer = toy.trainer(tf_keras, path, stateful=False, train_data=data, actions=added)
        return trainer.fit(steps, eval_interval=5)

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        fit(30, toy.Once(15, toy.poison_output))
        result = fit(40, toy.Once(35, look))
    return types.SimpleNamespace(path=path, history=result.history, live=live, printed=out.getvalue())


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "copy")


def test_progress_false_is_silent(run):
    assert run.printed == ""


@pytest.mark.parametrize(
    ("directory", "tag", "column"),
    [("train", "training_loss", "training_loss"), ("validation", "accuracy", "validation_accuracy")],
)
def test_tensorboard_shows_the_history(run, directory, tag, column):
    points = EventAccumulator(str(run.path / directory)).Reload().Scalars(tag)
    assert [point.step for point in points] == [row["step"] for row in run.history] == list(range(5, 41, 5))
    assert [point.value for point in points] == pytest.approx([row[column] for row in run.history])


def test_a_live_run(run):
    status, found = run.live
    assert (status, found["state"], found["step"], found["target"]) == (0, "running", 30, 40)


def test_a_copy_of_the_finished_run(run, copy, capsys):
    found = inspected(capsys, copy, "--verify")
    assert (found["state"], found["step"], found["damage"]) == ("completed", 40, [])
    assert [(i["kind"], i["step"]) for i in found["incidents"]] == [
        ("skip", 5),
        ("skip", 20),
        ("rollback", 20),
        ("restore", 30),
    ]
    assert found["checkpoints"] == [{"step": s, "path": str(copy / f"ckpt-{s}")} for s in (10, 20, 30, 40)]
    [best], top = found["best"], max(run.history, key=lambda row: row["validation_accuracy"])
    assert (best["value"], best["path"]) == (top["validation_accuracy"], f"{copy}/best/ckpt-{top['step']}")
    assert best["step"] == sk.load_weights(toy.model(tf_keras, stateful=False), copy, which="best")


def test_looking_changes_nothing(copy, tmp_path, capsys):
    (copy / "_stationkeep" / "lock").unlink(missing_ok=True)

    def times():
        return {path: path.stat().st_mtime_ns for path in [copy, *copy.rglob("*")]}

    before, page = times(), tmp_path / "new" / "page.html"
    inspected(capsys, copy, "--verify")
    assert cli.main(["report", str(copy), "-o", str(page)]) == 0
    assert times() == before
    assert "1 rollback (10 steps undone)" in page.read_text()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize("harm", [flip_a_byte, os.remove])
@pytest.mark.parametrize(
    ("pattern", "blamed"),
    [
        ("ckpt-10.data*", "ckpt-10"),
        ("ckpt-40.index", "ckpt-40"),
        ("_stationkeep/extras/state.ckpt-20.data*", "ckpt-20"),
        ("_stationkeep/extras/input.ckpt-30.data*", "ckpt-30"),
        ("best/ckpt-*.data*", "best/ckpt-"),
        ("ema_checkpoints/*-40.data*", "ema_checkpoints/average_weights-40"),
    ],
)
def test_verify_finds_damage(copy, capsys, harm, pattern, blamed):
    harm(next(copy.glob(pattern)))
    [damage] = inspected(capsys, copy, "--verify", status=1)["damage"]
    assert damage["path"].startswith(str(copy / blamed))


def test_a_damaged_ledger_is_shown_and_fails_verification(copy, capsys):
    (copy / "_stationkeep" / "ledger.json").write_text("{")
    assert cli.main(["inspect", str(copy)]) == 0
    assert "DAMAGED      _stationkeep/ledger.json" in capsys.readouterr().out
    assert len(inspected(capsys, copy, "--verify", status=1)["damage"]) == 1


def test_a_checkpoint_that_a_kill_left_in_staging_is_not_damage(copy, capsys):
    ledger, staging = Ledger.read(str(copy)), copy / "_stationkeep" / "staging"
    ledger.publishing = "ckpt-40"
    ledger.write(str(copy))
    staging.mkdir()
    shutil.move(copy / "ckpt-40.index", staging)
    assert inspected(capsys, copy, "--verify")["damage"] == []


def test_a_checkpoint_that_a_live_run_retires_is_not_damage(copy, capsys, monkeypatch):
    fault_of = verification._fault_of

    def retire_first(directory, entry):
        if directory.prefix(entry) == str(copy / "ckpt-10"):
            writer = type(directory)(copy)
            with writer.lock():
                writer.commit([kept for kept in writer.entries if kept.name != entry.name])
        return fault_of(directory, entry)

    monkeypatch.setattr(verification, "_fault_of", retire_first)
    assert inspected(capsys, copy, "--verify")["damage"] == []
    assert not (copy / "ckpt-10.index").exists()
