import math
import os
import resource
import uuid

import pytest
import tensorflow as tf
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from stationkeep.reporting.reporter import Reporter
from stationkeep.reporting.summaries import Summaries


def classic_curves(directory):
    reader = event_accumulator.EventAccumulator(str(directory)).Reload()
    return {
        tag: [(point.step, point.value) for point in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }


def plugin_curves(directory):
    reader = plugin_event_accumulator.EventAccumulator(str(directory)).Reload()
    return {
        tag: [(point.step, tf.make_ndarray(point.tensor_proto).item()) for point in reader.Tensors(tag)]
        for tag in reader.PluginTagToContent("scalars")
    }


@pytest.fixture(params=[classic_curves, plugin_curves])
def curves(request):
    return request.param


@pytest.fixture(params=["local", "ram"])
def model_dir(request, tmp_path):
    return tmp_path if request.param == "local" else f"ram://{uuid.uuid4().hex}"


def start(model_dir, step):
    reporter = Reporter([Summaries(model_dir)])
    reporter.emit("start", step)
    return reporter


def advance(reporter, steps, value, kinds=("train", "eval")):
    for step in steps:
        for kind in kinds:
            reporter.emit(kind, step, metrics={"loss": value})


def test_curves_do_not_double_back(model_dir, curves):
    reporter = start(model_dir, 0)
    advance(reporter, [1, 2, 3, 4], 1)
    reporter.emit("rollback", 5, to_step=2)
    advance(reporter, [3, 4, 5, 6], 2)
    reporter.close()
    reporter = start(model_dir, 4)
    advance(reporter, [5], 3, ["train"])
    reporter.close()
    kept = [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert curves(f"{model_dir}/train") == {"loss": [*kept, (5, 3)]}
    assert curves(f"{model_dir}/validation") == {"loss": kept}


def test_many_restarts_within_a_second_are_read_in_order(tmp_path, curves):
    for step in range(12):
        reporter = start(tmp_path, step)
        advance(reporter, [step + 1, step + 2], step, ["train"])
        reporter.close()
    assert curves(tmp_path / "train") == {"loss": [(step + 1, step) for step in range(12)] + [(13, 11)]}
    assert os.listdir(tmp_path) == ["train"]


def test_a_resume_cuts_back_curves_that_tf_summary_wrote(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path / "train"))
    with writer.as_default():
        for step in (1, 2, 3):
            tf.summary.scalar("loss", 1, step)
    writer.close()
    reporter = start(tmp_path, 1)
    advance(reporter, [2], 2)
    reporter.close()
    assert plugin_curves(tmp_path / "train") == {"loss": [(1, 1), (2, 2)]}


def test_every_single_number_is_charted_and_nothing_else(tmp_path, curves):
    reporter = start(tmp_path, 0)
    metrics = {"a": math.inf, "b": {"c": tf.constant(2)}, "d\udc80": True, "e": [1], "f": "x", "g": 10**400}
    reporter.emit("train", 1, metrics=metrics, steps_per_second=8.0)
    reporter.flush()
    expected = {"a": math.inf, "b/c": 2, "d\\udc80": 1, "steps_per_second": 8}
    assert curves(tmp_path / "train") == {tag: [(1, value)] for tag, value in expected.items()}
    reporter.close()


@pytest.mark.parametrize("room", [0, 400])
def test_curves_are_whole_after_a_full_disk(tmp_path, curves, room):
    reporter = start(tmp_path, 0)
    advance(reporter, [1], 1, ["train"])
    reporter.flush()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="Summaries could not be written") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            advance(reporter, range(2, 30), 1, ["train"])
            for _ in range(10):
                reporter.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    reporter.close()
    assert len(caught) == 1
    assert curves(tmp_path / "train") == {"loss": [(step, 1) for step in range(1, 30)]}
    assert all(file.stat().st_size for file in (tmp_path / "train").iterdir())
