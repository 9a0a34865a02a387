import math
import random

import pandas as pd

from stationkeep.reporting.events import EventLog
from stationkeep.reporting.history import abandoned_by, read_history
from stationkeep.reporting.reporter import Reporter


def history_of(tmp_path, *events):
    reporter = Reporter([EventLog(tmp_path / "log")])
    for kind, step, fields in events:
        reporter.emit(kind, step, **fields)
    reporter.close()
    return read_history(tmp_path / "log")


def train(step, **metrics):
    return "train", step, {"metrics": metrics}


def evaluation(step, **metrics):
    return "eval", step, {"metrics": metrics}


def test_the_history_is_the_course_finally_taken(tmp_path):
    rows = history_of(
        tmp_path,
        ("start", 0, {}),
        train(10, loss=5.0),
        train(20, loss=4.0),
        train(25, loss=99.0),
        evaluation(25, accuracy=0.0),
        ("save", 10, {}),
        ("rollback", 30, {"to_step": 10}),
        train(20, loss=3.0),
        train(35, loss=98.0),
        ("start", 20, {}),
        evaluation(20, accuracy=0.5, validation_loss=2.0),
        train(30, loss=1.0),
        ("mine", 40, {"metrics": {"loss": 0.0}}),
    )
    expected = {
        "step": [10, 20, 30],
        "loss": [5.0, 3.0, 1.0],
        "validation_accuracy": [None, 0.5, None],
        "validation_loss": [None, 2.0, None],
    }
    pd.testing.assert_frame_equal(pd.DataFrame(rows), pd.DataFrame(expected))


def test_non_finite_values_are_floats_again(tmp_path):
    [row] = history_of(tmp_path, train(1, a=math.nan, b=[math.inf, {"c": -math.inf}], d="text"))
    assert math.isnan(row.pop("a"))
    assert row == {"step": 1, "b": [math.inf, {"c": -math.inf}], "d": "text"}


def test_clashing_names_lose_nothing(tmp_path):
    rows = history_of(
        tmp_path, ("train", 1, {"metrics": {"step": 7}}), evaluation(1, loss=2, validation_loss=3)
    )
    assert rows == [{"step": 1, "step_": 7, "validation_loss_": 2, "validation_loss": 3}]


def test_a_missing_log_is_an_empty_history(tmp_path):
    assert read_history(tmp_path / "log") == read_history("ram://nowhere/log") == []


def test_each_event_is_abandoned_by_the_first_later_rewind_below_it():
    rng = random.Random(0)
    for _ in range(100):
        kinds = rng.choices(["train", "start", "rollback"], [6, 1, 1], k=40)
        events = [{"kind": kind, "step": rng.randrange(12), "to_step": rng.randrange(12)} for kind in kinds]
        expected = [None] * len(events)
        for index, event in enumerate(events):
            target = {"train": math.inf, "start": event["step"], "rollback": event["to_step"]}[event["kind"]]
            for earlier in range(index):
                if expected[earlier] is None and events[earlier]["step"] > target:
                    expected[earlier] = index
        assert abandoned_by(events) == expected
