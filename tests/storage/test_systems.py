"""Mounts and systems that are absent here. Their table of mounts, or their one call, is staged as it is documented."""

import errno
import fcntl
import os
import sys

import pytest
import tensorflow as tf

from stationkeep.storage import lease, lock, mounts
from stationkeep.storage.errors import Unreachable
from stationkeep.storage.storage import DEFAULT_STORAGE as STORAGE
from tests.storage.test_lease import shorten

MOUNTS = {
    "nfs rw,vers=3,nolock,proto=tcp,local_lock=all": True,
    "nfs rw,vers=3,local_lock=flock": True,
    "lustre rw,localflock,lazystatfs": True,
    "fuse.gcsfuse rw,user_id=0": True,
    "nfs4 rw,vers=4.2,local_lock=none": False,
    "lustre rw,flock": False,
    "fuse.fuse-overlayfs rw": False,
    "fuseblk rw": False,
}


def mount(point, description, monkeypatch):
    escaped = str(point).replace(" ", r"\040")
    lines = ["/dev/sda / ext4 rw", f"auto {escaped} autofs rw", f"host:/x {escaped} {description}"]
    (table := point.parent / "mounts").write_text("".join(f"{line} 0 0\n" for line in lines))
    monkeypatch.setattr(mounts, "TABLE", table)


@pytest.mark.parametrize("description", MOUNTS)
def test_mounts_whose_locks_stay_on_one_machine_are_found(description, tmp_path, monkeypatch):
    mount(point := tmp_path / "shared disk", description, monkeypatch)
    (tmp_path / "link").symlink_to(point)
    assert mounts.locks_only_this_machine(str(tmp_path / "link/run")) == MOUNTS[description]
    assert not mounts.locks_only_this_machine(f"{point}2/run")


def test_with_nolock_a_writer_on_another_machine_is_refused(tmp_path, monkeypatch):
    shorten(monkeypatch)
    mount(point := tmp_path / "nfs", "nfs rw,nolock", monkeypatch)
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # Each machine grants its own.
    with lock.locked(str(point), STORAGE, 0):
        assert lock.has_writer(str(point), STORAGE)
        with pytest.raises(lease.DirectoryInUse), lock.locked(str(point), STORAGE, 0):
            pass


@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_is_asked_to_flush_the_drives_cache(is_supported, tmp_path, monkeypatch):
    def control(descriptor, command):
        calls.append(command)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
        patch.setattr(fcntl, "fcntl", control)
        patch.setattr(os, "fsync", lambda _: calls.append("plain"))
        STORAGE.sync(str(tmp_path))
    assert calls == (["full"] if is_supported else ["full", "plain"])


def test_windows_is_given_a_file_that_is_open_for_writing(tmp_path, monkeypatch):
    modes = []
    (tmp_path / "file").touch()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(os, "fsync", lambda file: modes.append(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE))
        STORAGE.sync(str(tmp_path / "file"))
    assert modes == [os.O_RDWR]


def test_what_tensorflow_has_retried_is_not_retried_again(monkeypatch):
    def stat(path):
        calls.append(path)
        raise tf.errors.AbortedError(None, None, "All 10 retry attempts failed. The last failure: 503")

    calls = []
    monkeypatch.setattr(tf.io.gfile, "stat", stat)
    with pytest.raises(Unreachable, match="503"):
        STORAGE.size("ram://data/file")
    assert len(calls) == 1
