"""A storage that fails is never taken for damage, and costs no checkpoint."""

import errno
import math
import os
import shutil
import stat
import warnings

import pytest
import tensorflow as tf

import stationkeep as sk
from stationkeep.storage import storage
from stationkeep.storage.errors import Unreachable
from tests import toy
from tests.storage.outages import Outage
from tests.trainers.controller import jobs

KERAS3 = toy.KERAS["keras3"]


class GoBack(sk.Action):
    when = sk.actions.At(25)

    def __call__(self, output):
        if self.is_due:
            self.is_due = False
            self.run.request_rollback("test")


class Course:
    """A restore of step 20, a rollback to it from step 25, and a save of step 30 that replaces it."""

    def __init__(self, root):
        self.directory, self._halfway = root / "run", root / "halfway"
        self.trainer = toy.trainer(KERAS3, self.directory, max_to_keep=1, eval_data=None)
        self.trainer.fit(20)
        shutil.copytree(self.directory, self._halfway)
        self._back = GoBack()
        self.trainer.add_action(self._back)
        self.reset()
        with Outage(self.directory).injected() as outage:
            self.trainer.fit(30)
        self.operations, self.unbroken = outage.count, toy.saved_state(self.directory)

    def reset(self):
        shutil.rmtree(self.directory)
        shutil.copytree(self._halfway, self.directory)
        self._back.is_due = True


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    return Course(tmp_path_factory.mktemp("outages"))


OUTAGES = {
    "once": {},
    "once, with only the answer lost": {"takes_effect": True},
    "for longer than the retries": {"length": storage.TRIES + 1},
    "for good": {"length": math.inf},
}


@pytest.mark.parametrize("kind", OUTAGES)
def test_every_operation_of_a_restore_a_rollback_and_a_save_may_fail(course, kind):
    failed, raised = set(), 0
    for first in range(course.operations):
        course.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with Outage(course.directory, first, **OUTAGES[kind]).injected() as outage:
                try:
                    course.trainer.fit(30)
                    has_raised = False
                except OSError as error:
                    assert f"The storage at {course.directory}" in str(error), first
                    has_raised = True
            if has_raised:  # A reader finds a checkpoint at once, and the same call goes on.
                assert sk.load_weights(course.trainer.model, course.directory) in (20, 30), first
                course.trainer.fit(30)
        assert not [warning for warning in caught if "damaged" in str(warning.message)], first
        toy.assert_same_state(course.directory, course.unbroken)
        failed, raised = failed | set(outage.failed), raised + has_raised
    assert {"restore_v2", "save_v2", "read", "write", "move", "sync", "names_in", "remove"} <= failed
    assert raised == 0 if kind.startswith("once") else raised > course.operations / 3


@pytest.mark.parametrize(
    "error", [tf.errors.UnavailableError, tf.errors.NotFoundError, tf.errors.UnknownError]
)
def test_one_failed_read_does_not_send_the_run_back(tmp_path, monkeypatch, error):
    """TensorFlow reports a listing that failed as a file that is not found."""
    jobs.Job(tmp_path).trained(30)
    restore, errors = tf.raw_ops.RestoreV2, [error(None, None, "for a moment")]

    def flaky(**arguments):
        if errors:
            raise errors.pop()
        return restore(**arguments)

    monkeypatch.setattr(tf.raw_ops, "RestoreV2", flaky)
    assert (jobs.Job(tmp_path).step, errors) == (30, [])


def test_a_checkpoint_that_cannot_be_reached_is_not_passed_over(tmp_path):
    jobs.Job(tmp_path).trained(30)
    before = jobs.contents(tmp_path)
    with Outage(tmp_path / "ckpt-30", 0, math.inf).injected():
        for attempt in (lambda: jobs.Job(tmp_path), lambda: sk.load_weights(jobs.Linear(), tmp_path)):
            with pytest.raises(Unreachable, match=f"The storage at {tmp_path}/ckpt-30"):
                attempt()
    assert jobs.contents(tmp_path) == before


def test_the_waits_between_tries_grow(monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)

    def away():
        raise OSError(errno.ESTALE, "Stale file handle")

    with pytest.raises(Unreachable, match="/mount/run could not be reached in 9 tries .*Stale"):
        storage.Storage().retrying("/mount/run", away)
    assert waits == pytest.approx([0.1 * 2**n for n in range(8)])


def test_training_goes_on_through_an_outage_during_a_save(tmp_path):
    jobs.Job(tmp_path / "unbroken").trained(40)
    outage = Outage(tmp_path / "run", length=math.inf)

    def switch(job):
        def at_boundary(_):
            job.manager.sync()
            outage.first = 0 if job.step == 15 else math.inf

        return [at_boundary]

    with outage.injected(), pytest.warns(UserWarning) as caught:
        jobs.Job(tmp_path / "run", actions=switch).trained(40)
    assert any("ckpt-15 could not be saved: The storage at" in str(each.message) for each in caught)
    jobs.assert_equal_runs(tmp_path / "run", tmp_path / "unbroken")


def test_a_controller_resumes_where_a_save_stopped_after_its_commit(tmp_path, monkeypatch):
    settings, replace = {"max_to_keep": 1}, os.replace
    job = jobs.Job(tmp_path, manager=settings).trained(5)

    def refusing(source, target):
        if target.endswith("/ckpt-15.index"):
            raise PermissionError(errno.EACCES, "refused")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.warns(UserWarning), pytest.raises(OSError):
        patch.setattr(os, "replace", refusing)
        job.trained(15)
    with pytest.warns(UserWarning, match="Another run has written"):
        assert jobs.Job(tmp_path, manager=settings).trained(20).boundaries == [20]


@pytest.mark.parametrize("only_directories", [True, False])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_file_system_that_cannot_sync(tmp_path, monkeypatch, only_directories):
    fsync = os.fsync

    def refusing(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) or not only_directories:
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", refusing)
    jobs.Job(tmp_path).trained(15)
    assert jobs.Job(tmp_path).step == 15
