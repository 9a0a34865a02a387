"""No TPU is present: the resolver, the connection and TPUStrategy are fakes. The topology is TensorFlow's."""

import itertools
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from stationkeep import distribute


@pytest.fixture
def tpu(monkeypatch):
    """A 2x2 slice of two-core chips. `tpu.mock_calls` records the order of the calls."""
    fake = mock.Mock()
    cores = list(itertools.product(range(2), range(2), range(1), range(2)))
    fake.initialize.return_value = tf.tpu.experimental.Topology(
        mesh_shape=[2, 2, 1, 2], device_coordinates=np.array([cores])
    )
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", fake.resolver)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", fake.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", fake.initialize)
    monkeypatch.setattr(tf.distribute, "TPUStrategy", fake.strategy)
    return fake


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "needs `tpu_address`"), ({"tpu_address": "local", "num_cores_per_replica": 0}, "num_cores")],
)
def test_bad_arguments_build_no_resolver(tpu, arguments, message):
    with pytest.raises(ValueError, match=message):
        distribute.get_distribution_strategy("tpu", **arguments)
    assert not tpu.mock_calls


@pytest.mark.parametrize(
    ("address", "connects"), [("", False), ("local", False), ("grpc://127.0.0.1:1", True)]
)
def test_only_a_remote_tpu_is_connected_to(tpu, address, connects):
    assert distribute.get_distribution_strategy("tpu", tpu_address=address) is tpu.strategy.return_value
    resolver = tpu.resolver.return_value
    assert tpu.mock_calls == [
        mock.call.resolver(tpu=address),
        *[mock.call.connect(resolver)] * connects,
        mock.call.initialize(resolver),
        mock.call.strategy(
            resolver, experimental_device_assignment=None, experimental_spmd_xla_partitioning=False
        ),
    ]


@pytest.mark.parametrize("cores", [2, 4, 8])
def test_replicas_share_out_every_core_in_whole_chips(tpu, cores):
    distribute.get_distribution_strategy("tpu", tpu_address="", num_cores_per_replica=cores, enable_spmd=True)
    options = tpu.strategy.call_args.kwargs
    placed = options["experimental_device_assignment"].core_assignment
    assert options["experimental_spmd_xla_partitioning"] is True
    assert placed.shape == (8 // cores, cores, 4)
    assert len(np.unique(placed.reshape(-1, 4), axis=0)) == 8
    assert all(len(np.unique(replica[:, :3], axis=0)) == cores // 2 for replica in placed)


@pytest.mark.parametrize("cores", [3, 6, 16])
def test_cores_must_divide_the_tpu(tpu, cores):
    with pytest.raises(ValueError, match="must divide the TPU's 8 cores"):
        distribute.get_distribution_strategy("tpu", tpu_address="", num_cores_per_replica=cores)
