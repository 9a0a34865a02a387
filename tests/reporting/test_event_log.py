import json
import math
import pathlib
import subprocess
import sys
import threading
import uuid

import numpy as np
import pytest
import tensorflow as tf

from stationkeep.reporting.events import EventLog, read_events
from stationkeep.reporting.reporter import Reporter, Sink
from stationkeep.storage.storage import DEFAULT_STORAGE


@pytest.fixture(params=["local", "ram"])
def path(request, tmp_path):
    root = tmp_path if request.param == "local" else f"ram://{uuid.uuid4().hex}"
    return f"{root}/run é/events.jsonl"


def log(path, *steps, **fields):
    reporter = Reporter([EventLog(path)])
    for step in steps:
        reporter.emit("note", step, **fields)
    reporter.close()


def replace(path, content):
    DEFAULT_STORAGE.remove(path)  # In TensorFlow 2.20, opening a ram:// file for writing does not empty it.
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(content)


def steps_in(path):
    return [event["step"] for event in read_events(path)]


def strictly(path):
    return [
        json.loads(line, parse_constant=pytest.fail) for line in DEFAULT_STORAGE.read(str(path)).splitlines()
    ]


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def test_any_value_becomes_strict_json(tmp_path):
    loop = [1]
    loop.append(loop)
    cases = [
        ([math.nan, {"a": (math.inf, -math.inf)}], ["NaN", {"a": ["Infinity", "-Infinity"]}]),
        (np.float32("nan"), "NaN"),
        (np.longdouble(0.5), 0.5),
        (np.int64(2**60 + 1), 2**60 + 1),
        (np.bool_(True), True),
        (np.array([[1, np.inf]]), [[1.0, "Infinity"]]),
        (np.zeros((200, 200)), "<array of shape (200, 200)>"),
        (tf.constant(1.5, tf.bfloat16), 1.5),
        (tf.constant([b"a", b"\xff"]), ["a", "\\xff"]),
        (tf.Variable([1, 2]), [1, 2]),
        (tf.ragged.constant([[1], [2, 3]]), [[1], [2, 3]]),
        (pathlib.PurePosixPath("a/b"), "a/b"),
        ({(1, 2): {3}, None: 1j}, {"(1, 2)": [3], "None": "1j"}),
        ("a\nb\u2028\udc80é", "a\nb\u2028\udc80é"),
        (loop, [1, "..."]),
        (range(3), "range(0, 3)"),
        (Unprintable(), "<Unprintable>"),
    ]
    log(tmp_path / "log", np.int64(3), values=[given for given, _ in cases])
    [event] = strictly(tmp_path / "log")
    assert json.dumps(event["values"]) == json.dumps([expected for _, expected in cases])
    assert list(read_events(tmp_path / "log")) == [event]


def test_fields_cannot_replace_the_records_own(tmp_path):
    log(tmp_path / "log", 3, time="noon", step="big", step_="bigger", kind=None, self=1)
    [event] = strictly(tmp_path / "log")
    assert event.pop("time") == pytest.approx((tmp_path / "log").stat().st_mtime, abs=5)
    renamed = {"time_": "noon", "step__": "big", "step_": "bigger", "kind_": None}
    assert event == {"step": 3, "kind": "note", "self": 1, **renamed}


def test_a_line_torn_anywhere_harms_neither_readers_nor_the_next_writer(path):
    log(path, 1, 2, nested={"a": [1, "b"]})
    whole = DEFAULT_STORAGE.read(path)
    for end in range(whole.index(b"\n") + 1, len(whole) + 1):
        replace(path, whole[:end])
        survivors = [1, 2] if end >= len(whole) - 1 else [1]
        assert steps_in(path) == survivors
        log(path, 3, 4)
        assert steps_in(path) == [*survivors, 3, 4]


def test_a_log_saved_by_an_editor_reads_the_same(path):
    log(path, 1, 2, text="é")
    before = list(read_events(path))
    replace(path, b"\xef\xbb\xbf" + DEFAULT_STORAGE.read(path).replace(b"\n", b"\r\n \r\n"))
    assert list(read_events(path)) == before
    log(path, 3)
    assert steps_in(path) == [1, 2, 3]


def test_foreign_lines_in_a_long_log_cost_only_themselves(tmp_path):
    junk = [b"\0\0\xff", b"[1]", b"7", b'{"step": "x", "kind": "a"}', b'{"step": 1}', b'{"time": [']
    lines = [b'{"time": 0, "step": %d, "kind": "a"}' % step for step in range(6000)]
    for index, line in enumerate(junk):
        lines.insert(index * 1000, line)
    (tmp_path / "log").write_bytes(b"\n".join(lines))
    assert steps_in(tmp_path / "log") == list(range(6000))


def test_an_object_store_gets_train_events_in_batches_and_others_at_once():
    path, now = f"ram://{uuid.uuid4().hex}/events.jsonl", 0
    reporter = Reporter([EventLog(path)], clock=lambda: now)
    reporter.emit("start", 0)
    reporter.emit("train", 1)
    assert steps_in(path) == [0]
    reporter.emit("skip", 2)
    assert steps_in(path) == [0, 1, 2]
    reporter.emit("train", 3)
    reporter.flush()
    assert steps_in(path) == [0, 1, 2, 3]
    now = 31
    reporter.emit("train", 4)
    assert steps_in(path) == [0, 1, 2, 3, 4]


PRELUDE = """
import os, resource, sys, warnings
from stationkeep.reporting import events, history, progress, reporter
run = reporter.Reporter([events.EventLog(sys.argv[1])])
"""


def run_script(script, path):
    command = [sys.executable, "-c", PRELUDE + script, path]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_kill_loses_no_line_and_nothing_imports_tensorflow(tmp_path):
    script = """
for step in range(500):
    run.emit("train", step, metrics={"loss": 1.0})
print(len(history.read_history(sys.argv[1])), {"tensorflow", "numpy"} & set(sys.modules), flush=True)
run.emit("train", 500)
os.kill(os.getpid(), 9)
"""
    result = run_script(script, tmp_path / "log")
    assert (result.returncode, result.stdout) == (-9, "500 set()\n")
    assert steps_in(tmp_path / "log") == list(range(501))


def test_a_full_disk_warns_once_and_the_log_is_whole_once_there_is_room(tmp_path):
    script = """
warnings.simplefilter("always")
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (333, limits[1]))
for step in range(50):
    run.emit("train", step)
print(os.path.getsize(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
run.close()
"""
    result = run_script(script, tmp_path / "log")
    assert (result.returncode, result.stdout) == (0, "333\n")
    assert result.stderr.count("EventLog could not be written") == 1
    assert [event["step"] for event in strictly(tmp_path / "log")] == list(range(50))


def test_a_broken_sink_leaves_the_others_working(tmp_path):
    class Broken(Sink):
        def write(self, *event):
            raise KeyError("oops")

        flush = close = write

    reporter = Reporter([Broken(), EventLog(tmp_path / "log")])
    with pytest.warns(UserWarning, match="Broken.*oops") as caught:
        reporter.emit("a", 1)
        reporter.emit("a", 2)
        reporter.close()
    assert len(caught) == 1
    assert steps_in(tmp_path / "log") == [1, 2]


def test_an_event_after_the_end_is_not_dropped_silently(tmp_path):
    reporter = Reporter([EventLog(tmp_path / "log")])
    reporter.close()
    with pytest.warns(UserWarning, match="'late' came after the run ended"):
        reporter.emit("late", 1)


def test_threads_neither_lose_nor_repeat_lines(tmp_path):
    reporter = Reporter([EventLog(tmp_path / "log")])

    def emit(kind):
        for step in range(1000):
            reporter.emit(kind, step)

    thread = threading.Thread(target=emit, args=["save"])
    thread.start()
    emit("train")
    thread.join()
    reporter.close()
    events = strictly(tmp_path / "log")
    for kind in ("save", "train"):
        assert [event["step"] for event in events if event["kind"] == kind] == list(range(1000))
