import shutil
import subprocess
import sys
import warnings

import pytest
import tensorflow as tf

from stationkeep import distribute


@pytest.mark.parametrize(
    ("name", "kind"),
    [("one_device", tf.distribute.OneDeviceStrategy), (" Mirrored", tf.distribute.MirroredStrategy)],
)
def test_local_strategies_use_one_cpu(name, kind):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        strategy = distribute.get_distribution_strategy(name, num_cores_per_replica=1, default_shard_dim=-1)
    assert isinstance(strategy, kind)
    assert [device[-5:] for device in strategy.extended.worker_devices] == ["CPU:0"]
    with distribute.get_strategy_scope(strategy):
        assert tf.distribute.get_strategy() is strategy


def test_off_and_none_enter_no_strategy():
    assert distribute.get_distribution_strategy("off") is tf.distribute.get_strategy()
    with distribute.get_strategy_scope(None):
        assert not tf.distribute.has_strategy()


def test_absent_gpus_warn():
    present = len(distribute.gpu_devices())
    with pytest.warns(UserWarning, match=f"`num_gpus` is {present + 2}, but TensorFlow sees {present}"):
        strategy = distribute.get_distribution_strategy("mirrored", present + 2, "hierarchical_copy")
    assert strategy.num_replicas_in_sync == present + 2


def test_ignored_arguments_warn():
    with pytest.warns(UserWarning, match="ignores enable_spmd, num_gpu"):
        distribute.get_distribution_strategy("off", num_gpu=2, enable_spmd=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_gpus": -1}, "can not be negative"),
        ({"num_gpus": "2"}, "`num_gpus` must be an integer"),
        ({"distribution_strategy": False}, "If you meant to pass the string 'off'"),
        ({"distribution_strategy": "mirror"}, "Unrecognized Distribution Strategy: 'mirror'"),
        ({"distribution_strategy": "off", "num_gpus": 2}, "When 2 GPUs are specified"),
        ({"distribution_strategy": "one_device", "num_gpus": 2}, "can not be used"),
        ({"all_reduce_alg": "ring"}, "`mirrored`, valid values"),
        ({"distribution_strategy": "multi_worker_mirrored", "all_reduce_alg": "x"}, "'ring' and 'nccl'"),
        ({"num_packs": -1}, "`num_packs`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        distribute.get_distribution_strategy(**arguments)


def test_the_cpu_cannot_be_split_anew_once_started():
    tf.zeros(1)
    assert len(distribute.use_cpu_devices(4)) == 4
    with pytest.raises(RuntimeError, match="already started with 4"):
        distribute.use_cpu_devices(3)


FRESH_PROCESS = """
import tensorflow as tf
from stationkeep import distribute
distribute.use_cpu_devices(3)
distribute.configure_cluster(" 127.0.0.1:2001 ")
strategy = distribute.get_distribution_strategy("multi_worker_mirrored", num_gpus=64, all_reduce_alg="ring")
print(len(tf.config.list_logical_devices("CPU")), strategy.cluster_resolver.task_type,
      int(strategy.reduce("SUM", strategy.run(lambda: tf.constant(7)), None)))
"""


def test_splitting_the_cpu_and_counting_gpus_leave_a_cluster_free_to_start():
    # TensorFlow's server listens on every interface, so it gets a network with loopback alone.
    isolated = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("Network namespaces are not allowed here.")
    done = subprocess.run(
        [*isolated, sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True, timeout=120
    )
    assert done.stdout.split() == ["3", "worker", "7"], done.stderr
    assert "`num_gpus` is 64" in done.stderr
