"""A listing that fails, a disk that is nearly full, and files that nest without end."""

import errno
import os
import signal

import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import actions
from stationkeep.checkpoints.files import bundles
from stationkeep.reporting import events
from stationkeep.storage.storage import DEFAULT_STORAGE
from tests import toy
from tests.faults import children
from tests.reporting.logs import inspected
from tests.trainers.controller import jobs


def test_a_listing_that_fails_is_not_taken_for_an_empty_directory(tmp_path, monkeypatch):
    """TensorFlow's own file system is used. Only the failure is staged, in the form that TensorFlow gives it."""
    listdir, calls, run = tf.io.gfile.listdir, [], f"ram://{tmp_path.name}/run"

    def failing(path):
        calls.append(path)
        if len(calls) % 5 == 0:
            raise tf.errors.NotFoundError(None, None, "Could not find directory")
        return listdir(path)

    monkeypatch.setattr("stationkeep.storage.storage.FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(tf.io.gfile, "listdir", failing)
    (trainer := toy.trainer(tf_keras, run, max_to_keep=1, checkpoint_interval=5)).fit(40)
    assert sk.load_weights(model := toy.model(tf_keras), run) == 40 and len(calls) > 25
    assert (model.get_weights()[0] == trainer.model.get_weights()[0]).all()
    assert DEFAULT_STORAGE.names_in(f"{run}/none") == []


def with_room_for(count, directory, monkeypatch):
    """Stands in for a small disk: the write of one more checkpoint fails."""
    write = bundles.write

    def limited(prefix, tensors):
        held = [*directory.glob("ckpt-*.index"), *directory.glob("_stationkeep/shelf/*.index")]
        if os.path.basename(prefix).startswith("ckpt") and len(held) >= count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(prefix, tensors)

    monkeypatch.setattr(bundles, "write", limited)


def test_a_disk_with_room_for_two_checkpoints_goes_on_saving(tmp_path, monkeypatch):
    with_room_for(2, tmp_path, monkeypatch)
    with pytest.warns(UserWarning, match="is full, so the oldest checkpoints are deleted"):
        toy.trainer(tf_keras, tmp_path).fit(50)
    assert sorted(path.stem for path in tmp_path.glob("*.index")) == ["ckpt-40", "ckpt-50"]
    assert [event["step"] for event in toy.events(tmp_path, "save")] == [10, 20, 30, 40, 50]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_last_checkpoint_that_verifies_is_never_deleted_for_room(tmp_path, monkeypatch):
    def shrink_and_damage(run):
        run._parts.checkpointer.saver.report_writes(wait=True)
        jobs.truncate(tmp_path / "ckpt-20.data-00000-of-00001")
        with_room_for(1, tmp_path, monkeypatch)

    with pytest.raises(OSError, match="could not be saved"):
        toy.trainer(tf_keras, tmp_path, actions=[toy.Once(25, shrink_and_damage)]).fit(30)
    assert sk.load_weights(toy.model(tf_keras), tmp_path) == 10


def terminated_on_a_full_disk(directory):
    os.dup2(os.open(directory / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    with_room_for(0, directory / "run", pytest.MonkeyPatch())
    toy.trainer(
        tf_keras, directory / "run", actions=[children.InStep(3, lambda: children.send(signal.SIGTERM))]
    ).fit(9)


def test_a_save_that_fails_on_a_signal_is_reported(tmp_path):
    assert children.exit_code(children.start(terminated_on_a_full_disk, tmp_path)) == -signal.SIGTERM
    assert "stationkeep: OSError: The checkpoint of step" in (tmp_path / "stderr").read_text()
    assert toy.events(tmp_path / "run", "end")[0]["outcome"] == "failed"


def test_a_fork_keeps_nested_exports_and_an_endless_line_is_damage(tmp_path, capsys):
    export = actions.ExportBest("validation_loss", "min", directory="exports/by/loss")
    toy.trainer(tf_keras, run := tmp_path / "run", actions=[export]).fit(10)
    sk.fork(run, tmp_path / "fork")
    assert sk.load_weights(toy.model(tf_keras), tmp_path / "fork/exports/by/loss") == 10
    nested = "[" * 600 + "]" * 600
    in_a_string = f'{{"step": 10, "kind": "mine", "text": "{nested}"}}'
    with open(run / "events.jsonl", "a") as log:
        log.write(f'{"[" * 5000}\n{{"step": 10, "kind": "eval", "metrics": {nested}}}\n{in_a_string}\n')
    assert [event["kind"] for event in events.read_events(run / "events.jsonl")][-2:] == ["end", "mine"]
    found = inspected(capsys, run)
    assert found["state"] == "completed" and "[[[[" in found["damage"][0]["reason"]
    (run / "_stationkeep/ledger.json").write_text("[" * 5000)
    assert len(inspected(capsys, run)["damage"]) == 2


def test_a_line_past_the_limit_of_length_is_damage_and_the_next_is_read(tmp_path):
    line = lambda size: f'{{"step": {size}, "kind": "mine", "text": "{"x" * size}"}}\n'  # noqa: E731
    (path := tmp_path / "events.jsonl").write_text(
        "".join(map(line, sizes := [1, 2 * events.LONGEST + 9, 1 << 20, 2]))
    )
    garbled = []
    assert [event["step"] for event in events.read_events(path, on_garbled=garbled.append)] == [1, *sizes[2:]]
    assert len(garbled) == 1
