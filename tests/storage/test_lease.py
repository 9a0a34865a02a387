"""One writer at a time, at a URL and on a file system without `flock`."""

import errno
import fcntl
import json
import math
import os
import threading
import time
import uuid

import pytest

from stationkeep.storage import lease, lock
from stationkeep.storage.storage import Storage
from tests.faults import children
from tests.storage.outages import Outage
from tests.trainers.controller import jobs

STORAGE = Storage()


def without_flock(patch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    patch.setattr(fcntl, "flock", refuse)


def shorten(patch):
    patch.setattr(lease, "RENEW_SECONDS", 0.1)
    patch.setattr(lease, "EXPIRE_SECONDS", 2.0)


@pytest.fixture(params=["ram", "ENOLCK", "ENOSYS"])
def directory(request, tmp_path, monkeypatch):
    shorten(monkeypatch)
    if request.param == "ram":
        return f"ram://{uuid.uuid4().hex}/run"
    without_flock(monkeypatch, getattr(errno, request.param))
    return str(tmp_path)


def leave_lease(directory, generation, renewed):
    STORAGE.make_directory(f"{directory}/_stationkeep/leases")
    path = f"{directory}/_stationkeep/leases/{generation}-{uuid.uuid4().hex}"
    STORAGE.write(path, json.dumps(renewed).encode())


def test_a_second_writer_is_refused_and_a_reader_is_not(directory):
    def intrude(job):
        assert lock.has_writer(directory, STORAGE)
        with pytest.raises(RuntimeError, match="Another run is writing"):
            jobs.Job(directory).trained(100)
        assert jobs.Job(directory, trainer=None).step == 5

    first = jobs.Job(directory, actions=jobs.once(10, lambda job: (job.manager.sync(), intrude(job))))
    assert first.trained(15).step == 15
    assert not lock.has_writer(directory, STORAGE)
    assert jobs.Job(directory).trained(20).boundaries == [20]


@pytest.mark.parametrize("skew", [-1000, 0, 1000])
def test_a_dead_writers_lease_expires_whatever_its_clock_said(directory, skew):
    leave_lease(directory, 4, time.time() + skew)
    assert jobs.Job(directory).trained(5).step == 5
    assert STORAGE.names_in(f"{directory}/_stationkeep/leases") == []


def test_a_writer_that_was_replaced_publishes_nothing_more(directory):
    def replace(job):
        job.manager.sync()
        leave_lease(directory, 2, time.time())

    with pytest.raises(lease.LeaseLost, match="taken over"):
        jobs.Job(directory, actions=jobs.once(10, replace)).trained(40)
    assert jobs.names(directory) == ["ckpt-5"]


def test_a_lease_outlasts_an_outage_that_nobody_used(directory):
    with lock.locked(directory, STORAGE, 0) as check:
        with Outage(directory, 0, math.inf).injected() as outage:
            while len(outage.failed) < 3:
                time.sleep(0.05)
        check()
        with pytest.raises(lease.DirectoryInUse), lock.locked(directory, STORAGE, 0):
            pass


def test_writers_that_come_at_once_take_turns(directory):
    inside, crowds, start = [], [], threading.Barrier(4)

    def write():
        start.wait()
        with lock.locked(directory, STORAGE, 60):
            inside.append(None)
            time.sleep(0.05)
            crowds.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=write) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert crowds == [1, 1, 1, 1]


def hold_without_flock(directory, is_holding):
    patch = pytest.MonkeyPatch()
    shorten(patch)
    without_flock(patch, errno.ENOSYS)
    with lock.locked(directory, STORAGE, 0):
        is_holding.set()
        time.sleep(600)


def test_a_killed_process_blocks_nobody_for_long_not_even_one_that_has_flock(tmp_path, monkeypatch):
    shorten(monkeypatch)
    is_holding = children.PROCESSES.Event()
    holder = children.start(hold_without_flock, str(tmp_path), is_holding)
    try:
        assert is_holding.wait(120)
        with pytest.raises(RuntimeError, match="Another run is writing"):
            jobs.Job(tmp_path).trained(5)
    finally:
        holder.kill()
        holder.join()
    assert jobs.Job(tmp_path).trained(5).step == 5
