"""What a GPU changes on the host. The GPU is faked: by saying that there is one, or by a second CPU device."""

from unittest import mock

import pytest
import tensorflow as tf

from stationkeep import actions
from stationkeep.step.setup import Setup
from stationkeep.step.snapshots import Snapshot
from tests import toy


def test_without_op_determinism_a_resume_says_so_once_and_no_hardware_is_blamed(tmp_path):
    def train(steps):
        added = [actions.Recovery(), actions.Diagnose(), toy.Once(20, toy.poison)]
        toy.trainer(toy.KERAS["keras3"], tmp_path, actions=added).fit(steps)

    with mock.patch.object(Setup, "is_on_a_gpu", return_value=True):
        train(10)
        assert not toy.events(tmp_path, "warning")
        with pytest.warns(UserWarning, match="enable_op_determinism") as caught:
            train(30)
    assert len([each for each in caught if "determinism" in str(each.message)]) == 1
    assert toy.events(tmp_path, "rollback")
    assert "transient" not in [event["cause"] for event in toy.events(tmp_path, "diagnosis")]


def test_the_snapshots_of_a_replay_wait_on_the_host(tmp_path):
    devices, put_back = [], Snapshot.__call__

    def noting(snapshot):
        devices.append({value.device[-5:] for value in snapshot.values})
        put_back(snapshot)

    added = [actions.Recovery(), actions.Diagnose(), toy.Once(10, toy.poison)]
    strategy = tf.distribute.OneDeviceStrategy("CPU:1")
    trainer = toy.trainer(toy.KERAS["tf_keras"], tmp_path, actions=added, strategy=strategy)
    with mock.patch.object(Snapshot, "__call__", noting):
        trainer.fit(10)
    assert "CPU:1" in trainer.model.weights[0].device and devices[0] == {"CPU:0"}
    assert [event["cause"] for event in toy.events(tmp_path, "diagnosis")] == ["transient"]
