"""Objects, the lease, the logs, and what is said when a bucket cannot be used."""

import concurrent.futures
import json
import os
import sys
import threading
import time
import traceback

import pytest
import tensorflow as tf
import tf_keras

import stationkeep as sk
from stationkeep import cli
from stationkeep.checkpoints.files.directory import CheckpointDirectory
from stationkeep.reporting.events import EventLog, read_events
from stationkeep.reporting.reporter import Reporter
from stationkeep.reporting.summaries import Summaries
from stationkeep.storage import buckets, growing, lease, lock
from stationkeep.storage.errors import Unreachable
from stationkeep.storage.storage import DEFAULT_STORAGE as STORAGE
from tests import toy
from tests.reporting.test_summaries import classic_curves, plugin_curves
from tests.storage.buckets import server
from tests.storage.buckets.network import ANSWER_LOST, REFUSED

both_clouds = pytest.mark.parametrize("url", ["s3", "gs"], indirect=True)


@both_clouds
def test_objects_behave_as_files(url, tmp_path):
    folder = f"{url}/mein Lauf \N{LATIN SMALL LETTER U WITH DIAERESIS} #%41+"
    STORAGE.write(f"{folder}/a", b"abcdef")
    for marker in ("", "inner/"):  # As TensorFlow marks folders.
        server.put(f"{folder}/{marker}", b"")
    server.put(f"{folder}x", b"a neighbour")
    (large := tmp_path / "large").write_bytes(os.urandom(9 << 20))
    STORAGE.copy(str(large), f"{folder}/inner/large")
    STORAGE.copy(f"{folder}/inner/large", str(tmp_path / "back"))
    assert server.get(f"{folder}/inner/large") == (tmp_path / "back").read_bytes() == large.read_bytes()
    assert [STORAGE.read(f"{folder}/a", *part) for part in [(), (2,), (1, 2)]] == [b"abcdef", b"cdef", b"bc"]
    assert (STORAGE.names_in(folder), STORAGE.names_in(f"{url}/none")) == (["a", "inner"], [])
    assert STORAGE.exists(url) and STORAGE.exists(f"{folder}/a") and not STORAGE.exists(f"{url}/mein")
    assert STORAGE.read_if_present(f"{folder}/b") is None
    STORAGE.remove(f"{folder}/b")
    STORAGE.remove_tree(folder)
    assert [key[-2:] for key in server.keys(url) if not key.endswith("/")] == ["+x"]


@both_clouds
def test_of_writers_that_come_at_once_the_condition_admits_one(url, network):
    together, inside, crowds = threading.Barrier(4), [], []

    def hold_back(request):
        if request.method == "PUT" and sum(each.method == "PUT" for each in network.requests) <= 4:
            together.wait(20)  # All four have found the directory free.

    def write(_):
        with lock.locked(url, STORAGE, 60) as check:
            inside.append(None)
            time.sleep(0.1)
            check()
            crowds.append(len(inside))
            inside.pop()

    network.fault = hold_back
    with concurrent.futures.ThreadPoolExecutor(4) as writers:
        list(writers.map(write, range(4)))
    assert crowds == [1, 1, 1, 1] and not lock.has_writer(url, STORAGE)


@both_clouds
def test_a_lease_outlasts_an_outage_and_expires_with_its_holder(url, network):
    with lock.locked(url, STORAGE, 0) as check:
        network.fail(REFUSED)
        time.sleep(lease.EXPIRE_SECONDS + 0.2)
        network.mend()
        check()
        with pytest.raises(lease.DirectoryInUse), lock.locked(url, STORAGE, 0):
            pass
    dead = {"holder": "dead", "renewed": time.time() + 1000}
    server.put(f"{url}/_stationkeep/leases/current", json.dumps(dead).encode())
    with lock.locked(url, STORAGE, 0) as check:
        check()


def test_a_lease_is_taken_although_the_answer_is_lost(url, network):
    fates = iter([ANSWER_LOST])
    network.fault = lambda request: next(fates, None) if request.method == "PUT" else None
    with lock.locked(url, STORAGE, 0) as check:
        check()
    assert next(fates, None) is None and not lock.has_writer(url, STORAGE)


@pytest.mark.parametrize("size", [10, 2 << 20], ids=["a request", "a transfer"])
def test_retries_do_not_multiply(url, network, size):
    network.fail((503, b""))
    began = time.monotonic()
    with pytest.raises(Unreachable, match=f"The storage at {url}/a could not be reached in 1.5 s .*503"):
        STORAGE.write(f"{url}/a", bytes(size))
    # Waits start at 0.1 s, so one layer has time for 16 tries at most, and a second layer would start all over.
    assert 2 <= len(network.requests) <= 16 and time.monotonic() - began >= buckets.RETRY_SECONDS


def test_only_the_part_that_has_failed_is_uploaded_again(url, network):
    fates = iter([(503, b"")])
    network.fault = lambda request: next(fates, None) if "partNumber=2" in request.target else None
    STORAGE.write(f"{url}/a", content := os.urandom(17 << 20))
    assert server.get(f"{url}/a") == content
    assert sum("partNumber" in request.target for request in network.requests) == 4


def log(url, steps, sink):
    with CheckpointDirectory(url).lock():
        reporter = Reporter([sink])
        reporter.emit("start", steps[0] - 1)
        for step in steps:
            reporter.emit("train", step, metrics={"loss": steps[0]})
            if step % 5 == 0:
                reporter.flush()
        reporter.close()


def test_a_flush_uploads_the_end_of_the_log_and_not_all_of_it(url, network, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "PART_BYTES", 1000)
    for steps in (range(1, 101), range(101, 121)):
        log(url, steps, EventLog(f"{url}/events.jsonl"))
    assert max(request.size for request in network.requests) < 1100
    steps_in = lambda path: [e["step"] for e in read_events(path) if e["kind"] == "train"]  # noqa: E731
    assert steps_in(f"{url}/events.jsonl") == list(range(1, 121))
    copy = server.download(url, tmp_path)
    log(copy, [121], EventLog(copy / "events.jsonl"))
    files = [copy / "events.jsonl", *sorted(copy.glob("events.jsonl.parts/*"))]
    lines = b"".join(path.read_bytes() for path in files).splitlines()
    assert [e["step"] for e in map(json.loads, lines) if e["kind"] == "train"] == list(range(1, 122))
    assert steps_in(copy / "events.jsonl") == list(range(1, 122)) and len(files) > 5


def test_tensorboard_reads_the_summaries_across_files_and_a_restart(url, tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "PART_BYTES", 500)
    for steps in (range(1, 51), range(41, 61)):
        log(url, steps, Summaries(url))
    folder = server.download(url, tmp_path) / "train"
    expected = {"loss": [(step, 1 if step <= 40 else 41) for step in range(1, 61)]}
    assert classic_curves(folder) == plugin_curves(folder) == expected and len(os.listdir(folder)) > 4


def test_a_saved_model_is_exported_and_rotated(url, tmp_path):
    module = tf.Module()
    module.value = tf.Variable(0.0)
    export = sk.actions.ExportSavedModel(module, sk.actions.ExportFileManager(f"{url}/model", 2), {})
    for value in (1.0, 2.0, 3.0):
        module.value.assign(value)
        export({})
    assert sorted(os.listdir(server.download(url, tmp_path))) == ["model-1", "model-2"]
    assert tf.saved_model.load(str(tmp_path / "model-2")).value.numpy() == 3.0


def test_a_missing_extra_or_bucket_is_named_at_once(url, monkeypatch, capsys):
    with pytest.raises(OSError, match="The bucket 'absent' of s3://absent/run does not exist"):
        toy.trainer(tf_keras, "s3://absent/run")
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(OSError, match=r'pip install "stationkeep\[buckets\]"'):
        toy.trainer(tf_keras, url)
    assert cli.main(["inspect", url]) == 2 and "stationkeep[buckets]" in capsys.readouterr().err


ACTIONS = {"list": "ListBucket", "read": "GetObject", "write": "PutObject", "delete": "DeleteObject"}


@pytest.mark.parametrize("missing", ACTIONS)
def test_a_missing_permission_is_named_before_the_first_step(missing, monkeypatch):
    url = f"s3://{server.new_bucket([action for verb, action in ACTIONS.items() if verb != missing])}/run"
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    model = toy.model(tf_keras)
    before = model.get_weights()[0]
    with pytest.raises(PermissionError, match=f"No permission to {missing} {url}.*AccessDenied"):
        toy.trainer(tf_keras, url, model=model).fit(10)
    assert (model.get_weights()[0] == before).all()


def told(error):
    """All that a traceback could show, even one that follows a suppressed context."""
    chained = error.__cause__ or error.__context__
    return "".join(traceback.format_exception(error)) + (told(chained) if chained else "")


def test_no_error_holds_a_credential(url, network, monkeypatch):
    secrets = {
        "AWS_ACCESS_KEY_ID": "WRONGKEYID",
        "AWS_SECRET_ACCESS_KEY": "hush",
        "AWS_SESSION_TOKEN": "t0ken",
    }
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps({"disable_oauth": "hush"}))
    said = []
    for status, target in [(None, url), (400, url), (500, url), (None, f"gs{url[2:]}")]:
        # S3 quotes the key and the signed headers when it refuses a signature.
        network.fault = lambda request, status=status: status and (status, str(request.headers).encode())
        with pytest.raises(OSError) as caught:
            CheckpointDirectory(target)
        said.append(told(caught.value))
    for target in ("s3://WRONGKEYID:hush@bucket/run", "s3://bucket/run?X-Amz-Security-Token=t0ken"):
        with pytest.raises(ValueError, match="Credentials go in the environment") as caught:
            toy.trainer(tf_keras, target)
        said.append(told(caught.value))
    assert any("t0ken" in str(request.headers) for request in network.requests)
    assert "No permission to list" in said[0] and "GOOGLE_* variables" in said[3]
    assert not [secret for secret in secrets.values() if secret in "".join(said)]
