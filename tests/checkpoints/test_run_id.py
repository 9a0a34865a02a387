import concurrent.futures
import os
import pathlib
import re
import shutil
import threading
import uuid

import pytest

import stationkeep as sk
from stationkeep.storage import lease
from tests import toy
from tests.faults.children import PROCESSES, exit_code, start


class Noting(sk.Action):
    def __call__(self, output):
        pass

    def begin(self, run):
        self.seen = run.id


def trained(directory, rate=0.01, **options):
    """Returns the id that an action has seen."""
    noting, optimizer = Noting(), toy.tf_keras.optimizers.SGD(rate)
    toy.trainer(toy.tf_keras, directory, optimizer=optimizer, actions=[noting], **options).fit(10)
    return noting.seen


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    directory = tmp_path_factory.mktemp("id") / "run"
    return directory, trained(directory)


@pytest.fixture
def stored(first, tmp_path):
    """A copy of a run, with an id of its own that `run_id` has not returned yet."""
    copy, name = shutil.copytree(first[0], tmp_path / "run"), uuid.uuid4().hex
    (copy / "_stationkeep/id.json").write_text(f'{{"id": "{name}"}}')
    return copy, name


def test_it_can_be_had_before_the_run_and_moves_with_it(tmp_path, first):
    name = sk.run_id(tmp_path / "a/b")
    assert re.fullmatch("[0-9a-f]{32}", name) and name != first[1] == sk.run_id(first[0])
    assert trained(tmp_path / "a/b") == name
    assert sk.run_id(shutil.move(tmp_path / "a/b", tmp_path / "moved")) == name != sk.run_id(tmp_path / "a/b")


def test_a_fork_has_its_own(stored, tmp_path):
    sk.fork(stored[0], tmp_path / "fork")
    assert sk.run_id(tmp_path / "fork") != stored[1] == sk.run_id(stored[0])


def test_a_restart_leaves_it_with_the_old_run(stored):
    directory, old = stored
    assert trained(directory, 0.02, on_change="restart") == sk.run_id(directory) != old
    assert sk.run_id(directory / "set_aside/1") == old


def test_a_restart_trains_nothing_under_the_old_runs_id(stored):
    directory, old = stored
    assert sk.run_id(directory) == old
    with pytest.raises(RuntimeError, match="set aside in .*set_aside/1.*Start the script again"):
        trained(directory, 0.02, on_change="restart")
    assert not list(directory.glob("*.index")) and sk.run_id(directory / "set_aside/1") == old
    assert old != sk.run_id(directory) == trained(directory, 0.02, on_change="restart")


def test_a_kill_in_a_restart_does_not_give_the_new_run_the_old_id(stored, monkeypatch):
    directory, old = stored

    def fatal(source, target, replace=os.replace):
        if "set_aside" in os.path.relpath(target, directory):
            raise toy.Crash
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(toy.Crash):
        patch.setattr(os, "replace", fatal)
        trained(directory, 0.02, on_change="restart")
    assert old in (directory / "_stationkeep/id.json").read_text()
    assert sk.run_id(directory) != old == sk.run_id(directory / "set_aside/1")


def test_a_run_of_the_first_release_gets_one_and_no_file_of_it_changes(tmp_path):
    directory = shutil.copytree(
        pathlib.Path(__file__).parents[1] / "fixtures/format1/keras3", tmp_path / "run"
    )
    before = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    assert sk.run_id(directory) == sk.run_id(directory)
    assert before == {path: path.read_bytes() for path in before}


def ask(home, barrier, index):
    for number in range(10):
        barrier.wait(60)
        (home / f"{number}.{index}").write_text(sk.run_id(home / str(number)))


def test_workers_that_ask_at_once_agree(tmp_path):
    barrier = PROCESSES.Barrier(3)
    assert list(map(exit_code, [start(ask, tmp_path, barrier, index) for index in range(3)])) == [0] * 3
    for number in range(10):
        assert {path.read_text() for path in tmp_path.glob(f"{number}.*")} == {
            sk.run_id(tmp_path / str(number))
        }


def test_they_agree_at_a_url(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    url, barrier = f"ram://{uuid.uuid4().hex}/run", threading.Barrier(3)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        names = set(pool.map(lambda _: (barrier.wait(60), sk.run_id(url))[1], range(3)))
    assert names == {sk.run_id(url)}


def test_a_run_with_no_directory_has_none():
    assert trained(None) is None


@pytest.mark.parametrize("content", ["", "[]", '{"id": 7}', '{"id": "x\' OR 1"}'])
def test_a_damaged_id_is_neither_returned_nor_replaced(tmp_path, content):
    sk.run_id(tmp_path)
    (path := tmp_path / "_stationkeep/id.json").write_text(content)
    with pytest.raises(ValueError, match=r"id\.json is damaged"):
        sk.run_id(tmp_path)
    assert path.read_text() == content


def test_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="`model_dir` must be a directory"):
        sk.run_id(tmp_path / "file")
