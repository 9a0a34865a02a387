"""The share of the time that is spent waiting for input, against sleeps in the input or in the step."""

import time
from unittest import mock

import pytest
import tensorflow as tf

from stationkeep.reporting.reading.curves import read_course
from stationkeep.reporting.reading.run_directory import RunDirectory
from stationkeep.session import input_wait
from tests import toy
from tests.faults.ways import Faults


@pytest.mark.parametrize("slow", ["input", "step"])
def test_the_wait_is_recorded_and_a_long_one_is_told_once(slow, tmp_path, capsys):
    def sleep(x, y):
        with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(0.1) or True, [], tf.bool)]):
            return tf.identity(x), y

    data = toy.train_data().map(sleep) if slow == "input" else toy.train_data()
    added = [Faults((), 0.1 * (slow == "step"))]
    trainer = toy.trainer(toy.KERAS["keras3"], tmp_path, train_data=data, actions=added, progress=True)
    with mock.patch.object(input_wait, "_LOOKS_TO_BE_SURE", 15):
        trainer.fit(20)
    shares = [event["input_wait"] for event in toy.events(tmp_path, "train")[1:] if "input_wait" in event]
    assert shares and all((share > 0.5) == (slow == "input") for share in shares)
    assert capsys.readouterr().out.count("wait for their input") == (slow == "input")
    assert list(read_course(RunDirectory(tmp_path)).curves["input_wait"]["train"].values)[-1] == shares[-1]
    [path] = (tmp_path / "train").iterdir()
    records = tf.compat.v1.train.summary_iterator(str(path))
    assert "input_wait" in {value.tag for record in records for value in record.summary.value}
