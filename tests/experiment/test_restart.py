"""A restart loses nothing, wherever it is cut off, and leaves the new run nothing of the old one's."""

import json
import pathlib
import shutil

import keras as keras3
import pytest

import stationkeep as sk
from stationkeep import actions, cli
from stationkeep.checkpoints.files import set_aside
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.session.experiment import restart
from stationkeep.storage.storage import Storage
from tests import toy
from tests.experiment.scripts import X, Y, assert_same_weights, mlp, refusal
from tests.trainers.controller.jobs import contents


def fit(directory, rate=0.05, model=None, epochs=2, **options):
    model = model or mlp(keras3, keras3.optimizers.SGD(rate))
    options |= {"validation_data": (X, Y), "shuffle": False, "verbose": 0}
    sk.fit(model, X, Y, epochs=epochs, model_dir=directory, **options)
    return model


def test_a_kill_at_each_file_operation_loses_nothing(tmp_path, monkeypatch):
    fit(stored := tmp_path / "stored", actions=[actions.ExportBest("val_loss", "min")])
    expected = {name: content for name, content in contents(stored).items() if not str(name).endswith("lock")}
    left = [0]

    def counting(method):
        def operation(*arguments, **named):
            if (left.append(left.pop() - 1), left[0])[1] == 0:
                raise toy.Crash
            return method(*arguments, **named)

        return operation

    for name in ("write", "move", "make_directory"):
        monkeypatch.setattr(Storage, name, counting(getattr(Storage, name)))
    for count in range(1, 1000):
        run = shutil.copytree(stored, tmp_path / str(count))
        try:
            with (directory := CheckpointDirectory(run)).lock():
                left[0] = count
                restart.set_aside(directory, [])
            break
        except toy.Crash:
            pass
        finally:
            left[0] = 0
        with (directory := CheckpointDirectory(run)).lock():  # The next writer.
            if directory.entries:
                assert contents(run).items() >= expected.items()
                restart.set_aside(directory, [])
        assert contents(run / "set_aside/1") == expected and not directory.entries
    assert count > 20
    left[0] = 0
    assert set_aside.of(CheckpointDirectory(run)) == ["_stationkeep/ledger.json"]


def test_a_call_finishes_a_restart_that_was_cut_off(tmp_path, monkeypatch):
    old, move = fit(run := tmp_path / "run"), Storage.move

    def dying(storage, source, target):
        if target.endswith("set_aside/1/ckpt-4.index"):
            raise toy.Crash
        move(storage, source, target)

    with monkeypatch.context() as patch, pytest.raises(toy.Crash):
        patch.setattr(Storage, "move", dying)
        fit(run, 0.1, on_change="restart")
    assert_same_weights(fit(run, 0.1, on_change="restart"), fit(tmp_path / "fresh", 0.1))
    assert_same_weights(fit(run / "set_aside/1"), old)


def test_another_architecture_the_callbacks_files_and_an_export_elsewhere(tmp_path, capsys):
    def script(units, **options):
        (model := toy.model(keras3, units=units)).compile(
            "sgd", keras3.losses.SparseCategoricalCrossentropy(True)
        )
        callbacks = [
            keras3.callbacks.CSVLogger(run / "log.csv"),
            keras3.callbacks.ModelCheckpoint(run / "{epoch:02d}-{val_loss:.2f}.keras"),
        ]
        mode = actions.ExportBest("val_loss", "max", directory=tmp_path / "best")
        return fit(run, model=model, callbacks=callbacks, actions=[mode], **options)

    (run := tmp_path / "run").mkdir()
    (run / "train").mkdir()
    for name in ("pretrained.keras", "train/0001.png"):
        (run / name).write_text("mine")
    script(8)
    log, saved = (run / "log.csv").read_text(), sorted(path.name for path in run.glob("0*.keras"))
    for units in (9, 10):
        script(units, on_change="restart")
    assert (run / "set_aside/1/log.csv").read_text() == log != (run / "log.csv").read_text()
    assert sorted(path.name for path in run.glob("set_aside/1/*.keras")) == saved
    assert (run / "pretrained.keras").exists() and (run / "train/0001.png").exists()
    for units, home in ((8, "best/set_aside/1"), (10, "best")):
        assert sk.load_weights(toy.model(keras3, units=units), tmp_path / home)
    assert cli.main(["inspect", str(run)]) == 0
    assert f"set aside    {run}/set_aside/1\n             {run}/set_aside/2\n" in capsys.readouterr().out


def test_at_a_url(tmp_path):
    old = fit(run := f"ram://{tmp_path.name}/run")
    assert_same_weights(fit(run, 0.1, on_change="restart"), fit(tmp_path, 0.1))
    assert_same_weights(fit(f"{run}/set_aside/1"), old)


def test_a_run_that_died_before_its_first_checkpoint_leaves_an_edited_one_no_export(tmp_path):
    def trainer(rate, *added):
        added = [actions.ExportBest("validation_loss", "min"), *added]
        return toy.trainer(
            keras3, tmp_path, optimizer=keras3.optimizers.Adam(rate), actions=added, checkpoint_interval=99
        )

    with pytest.raises(toy.Crash):
        trainer(0.05, toy.Once(25, toy.crash)).fit(30, eval_interval=10)
    trainer(1e-6).fit(5)
    assert sk.load_weights(toy.model(keras3), tmp_path, "best") == 5
    assert sk.load_weights(toy.model(keras3), tmp_path / "set_aside/1", "best") == 20


def test_a_trainer_that_has_trained_cannot_start_again(tmp_path):
    (trainer := toy.trainer(keras3, tmp_path, optimizer=keras3.optimizers.Adam(), on_change="restart")).fit(5)
    trainer.optimizer.learning_rate = 0.5
    assert "needs a new trainer" in refusal(tmp_path, lambda: trainer.fit(10))


def test_a_ledger_cannot_move_files_from_outside(tmp_path):
    fit(run := tmp_path / "run")
    (tmp_path / "mine.txt").write_text("mine")
    ledger = pathlib.Path(run, "_stationkeep/ledger.json")
    edited = json.loads(ledger.read_text()) | {
        "setting_aside": ["../mine.txt"],
        "set_aside_in": "set_aside/1",
    }
    ledger.write_text(json.dumps(edited))
    with pytest.raises(ValueError, match="names files outside"):
        fit(run)
    assert (tmp_path / "mine.txt").exists()
