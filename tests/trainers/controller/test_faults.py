"""The faults that a `Controller` survives with the user's own runner and manager."""

import contextlib
import pathlib
import signal

import pytest
import tensorflow as tf

from stationkeep import actions
from stationkeep.checkpoints.files import bundles
from tests.faults.children import PROCESSES, exit_code, start
from tests.faults.test_damage import files_limited_to, flip
from tests.trainers.controller import children, jobs
from tests.trainers.controller.jobs import Job, Linear, names, once

DATA = "ckpt-25.data-00000-of-00001"


def flip_in(directory, name):
    (value,) = (value for key, value in jobs.saved(directory).items() if name in key)
    flip(directory / DATA, (directory / DATA).read_bytes().index(value.tobytes()))


DAMAGE = {
    "truncated": lambda directory: jobs.truncate(directory / DATA),
    "flipped weight": lambda directory: flip_in(directory, "kernel"),
    "flipped slot": lambda directory: flip_in(directory, "velocity"),
    "no index": lambda directory: (directory / "ckpt-25.index").unlink(),
    "no data": lambda directory: (directory / DATA).unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_falls_back_to_the_checkpoint_before(halfway, unbroken, damage):
    DAMAGE[damage](halfway)
    with pytest.warns(UserWarning, match="damaged checkpoint .*ckpt-25"):
        job = Job(halfway)
    assert (job.step, job.manager.latest_checkpoint) == (15, str(halfway / "ckpt-15"))
    job.trained(40)
    jobs.assert_equal_runs(halfway, unbroken)


def test_with_no_readable_checkpoint_nothing_starts_and_nothing_is_deleted(halfway):
    for path in halfway.glob("*.index"):
        path.unlink()
    before = jobs.contents(halfway)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="No readable checkpoint"):
        Job(halfway, manager={"init_fn": pytest.fail})
    assert jobs.contents(halfway) == before


@pytest.mark.parametrize("written_by_us", [True, False])
def test_checkpoints_are_found_without_the_state_file(halfway, unbroken, written_by_us):
    (halfway / "checkpoint").unlink()
    if not written_by_us:
        tf.io.gfile.rmtree(halfway / "_stationkeep")
    assert Job(halfway).trained(40).boundaries == [30, 35, 40]
    jobs.assert_equal_runs(halfway, unbroken)


def test_an_empty_state_file_is_survived_but_not_by_the_managers_own_constructor(halfway, unbroken):
    def empty(job):
        (halfway / "checkpoint").write_bytes(b"")
        return []

    job = Job(halfway, actions=empty)  # After the manager is made, and before the controller.
    with pytest.raises(ValueError, match="Invalid checkpoint state"):
        tf.train.CheckpointManager(job.checkpoint, halfway, 5)
    assert job.trained(40).boundaries == [30, 35, 40]
    jobs.assert_equal_runs(halfway, unbroken)


def test_a_copy_resumes_and_the_original_is_untouched(halfway, original, unbroken):
    before = jobs.contents(original)
    assert Job(halfway, manager={"max_to_keep": 1}).trained(40).boundaries == [30, 35, 40]
    assert jobs.contents(original) == before
    jobs.assert_equal_runs(halfway, unbroken)


def test_a_kill_in_a_save_ends_equal_and_leaves_no_litter(tmp_path, unbroken):
    assert exit_code(start(children.killed_while_writing, str(tmp_path))) == -signal.SIGKILL
    Job(tmp_path).trained(40)
    jobs.assert_equal_runs(tmp_path, unbroken)
    assert jobs.contents(tmp_path).keys() == jobs.contents(unbroken).keys()


def test_a_full_disk_costs_a_warning_unless_it_is_the_last_save(tmp_path, unbroken, monkeypatch):
    write = bundles.write

    def limited(prefix, tensors):
        with files_limited_to(100) if prefix.endswith(("ckpt-15", "ckpt-30")) else contextlib.nullcontext():
            write(prefix, tensors)

    monkeypatch.setattr(bundles, "write", limited)
    warnings = pytest.warns(UserWarning, match="ckpt-15 could not be saved")
    with warnings, pytest.raises(OSError, match="step 30"):
        Job(tmp_path).trained(30)
    assert names(tmp_path) == ["ckpt-5", "ckpt-25"]
    Job(tmp_path).trained(40)
    jobs.assert_equal_runs(tmp_path, unbroken)


def renamed():
    model = Linear()
    model.weight = model.kernel
    del model.kernel
    return model


@pytest.mark.parametrize("model", [lambda: Linear(rows=4), renamed], ids=["shape", "renamed"])
def test_another_model_is_refused_by_name_and_nothing_is_deleted(halfway, model):
    before = jobs.contents(halfway)
    with pytest.raises(ValueError, match=r"(?s)ckpt-25 does not match.*kernel"):
        Job(halfway, model=model())
    assert jobs.contents(halfway) == before


@pytest.mark.parametrize(
    "spoil", [Job.poison, lambda job: job.optimizer.velocity.assign_add(tf.fill([3, 2], float("inf")))]
)
def test_a_non_finite_state_is_never_saved(tmp_path, unbroken, spoil):
    with pytest.raises(RuntimeError, match="Step 25 was not saved"):
        Job(tmp_path, actions=once(25, spoil)).trained(40)
    assert names(tmp_path) == ["ckpt-5", "ckpt-15"]
    again = once(25, spoil)
    job = Job(tmp_path, actions=lambda job: [actions.Recovery(), *again(job)]).trained(40)
    assert job.boundaries[:3] == [20, 25, 20]
    jobs.assert_equal_runs(tmp_path, unbroken)


def test_a_second_writer_is_refused_a_reader_is_not_and_a_dead_writer_blocks_nobody(tmp_path, unbroken):
    process = start(children.holding_the_lock, str(tmp_path), is_holding := PROCESSES.Event())
    try:
        assert is_holding.wait(120)
        second = Job(tmp_path)
        for write in (
            lambda: second.trained(40),
            lambda: second.manager.save(second.global_step.assign_add(1), False),
        ):
            with pytest.raises(RuntimeError, match="Another run is writing"):
                write()
        assert second.boundaries == []
        assert Job(tmp_path, trainer=None).controller.evaluate()["batches"] == 3
    finally:
        process.kill()
        process.join()
    Job(tmp_path).trained(40)
    jobs.assert_equal_runs(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("number", "code", "interval"), [(signal.SIGTERM, -15, 10), (signal.SIGINT, 42, None)]
)
def test_a_signal_saves_at_the_next_boundary_and_is_passed_on(tmp_path, unbroken, number, code, interval):
    assert exit_code(start(children.signalled, str(tmp_path), number, interval)) == code
    assert names(tmp_path)[-1] == "ckpt-20"
    Job(tmp_path).trained(40)
    jobs.assert_equal_runs(tmp_path, unbroken)


@pytest.mark.parametrize("directory", ["~/my run ü模", pathlib.Path("my run ü模")], ids=["tilde", "Path"])
def test_unusual_paths_work(tmp_path, monkeypatch, unbroken, directory):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Job(directory).trained(25)
    assert Job(directory).trained(40).boundaries == [30, 35, 40]
    jobs.assert_equal_runs(tmp_path / "my run ü模", unbroken)


def test_a_directory_that_reads_as_a_glob_is_refused(tmp_path):
    with pytest.raises(ValueError, match="glob pattern"):
        Job(tmp_path / "run[1]")
