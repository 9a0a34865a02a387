import json
import os
import re
from unittest import mock

import pytest
import tensorflow as tf

from stationkeep import distribute

HOSTS = ["127.0.0.1:2001", "127.0.0.1:2002"]
TASK = {"type": "worker", "index": 0}


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        os.environ.pop("TF_CONFIG", None)
        yield


def as_tensorflow_reads_it():
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    return resolver.cluster_spec().as_dict(), resolver.task_type, resolver.task_id


@pytest.mark.parametrize(
    "hosts", [",".join(HOSTS), " 127.0.0.1:2001 ,\t127.0.0.1:2002\n", ", ".join(HOSTS) + ", ", HOSTS]
)
def test_a_host_list_becomes_tf_config(hosts):
    assert distribute.configure_cluster(hosts, 1) == 2
    assert as_tensorflow_reads_it() == ({"worker": HOSTS}, "worker", 1)


def test_one_worker_needs_no_index():
    assert distribute.configure_cluster("[::1]:2001") == 1
    assert as_tensorflow_reads_it() == ({"worker": ["[::1]:2001"]}, "worker", 0)


@pytest.mark.parametrize("text", ["", " \n", "{}", '{"environment": "local"}'])
def test_a_tf_config_without_a_cluster_is_no_cluster(text):
    os.environ["TF_CONFIG"] = text
    assert distribute.configure_cluster() == 1
    assert as_tensorflow_reads_it() == ({}, None, None)


def test_tf_config_wins_and_is_tidied():
    os.environ["TF_CONFIG"] = """
        {"cluster": {"chief": [" localhost:2000"], "worker ": ["127.0.0.1:2001 ", "127.0.0.1:2002"],
                     "ps": []},
         "task": {"type": " worker", "index": "1"}, "job": {"name": "kept"}}
    """
    assert distribute.configure_cluster("localhost:1", 0) == 3
    assert as_tensorflow_reads_it() == ({"chief": ["localhost:2000"], "worker": HOSTS}, "worker", 1)
    assert json.loads(os.environ["TF_CONFIG"])["job"] == {"name": "kept"}


def test_an_evaluator_need_not_be_listed():
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": HOSTS}, "task": {"type": "evaluator"}})
    assert distribute.configure_cluster() == 2
    assert as_tensorflow_reads_it()[1:] == ("evaluator", 0)


@pytest.mark.parametrize(
    ("hosts", "index", "message"),
    [
        (",".join(HOSTS), -1, "Must specify task_index"),
        (",".join(HOSTS), 2, "`task_index` must be below 2"),
        (",".join(HOSTS), "first", "`task_index` must be an integer"),
        ("localhost", 0, "Entry 0 of `worker_hosts`"),
        ("localhost:1,,localhost:2", 0, "Entry 1 of `worker_hosts`"),
        ("localhost:1 localhost:2", 0, "Entry 0 of `worker_hosts`"),
        ("localhost:70000", 0, "1 to 65535"),
        ("grpc://localhost:1", 0, "Entry 0 of `worker_hosts`"),
        ("localhost:1, LOCALHOST:1", 0, "`worker_hosts` repeats"),
        (2222, 0, "`worker_hosts` must be a list"),
    ],
)
def test_a_bad_host_list_is_named_and_sets_nothing(hosts, index, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        distribute.configure_cluster(hosts, index)
    assert "TF_CONFIG" not in os.environ


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{'cluster': {}}", "TF_CONFIG is not valid JSON"),
        ('{"cluster": {"worker": ["localhost:1",]}}', "TF_CONFIG is not valid JSON"),
        ('{"cluster": {"worker": [], "worker": []}}', "'worker' twice"),
        ("null", "`TF_CONFIG` must be a JSON object"),
        ({"task": TASK}, "`TF_CONFIG.cluster` must be a JSON object"),
        ({"Cluster": {"worker": HOSTS}, "Task": TASK}, "`TF_CONFIG.cluster` must be a JSON object"),
        ({"cluster": HOSTS, "task": TASK}, "`TF_CONFIG.cluster` must be a JSON object"),
        ({"cluster": {"workers": HOSTS}, "task": TASK}, "'workers'"),
        ({"cluster": {"worker": []}, "task": TASK}, "`TF_CONFIG.cluster` lists no worker"),
        ({"cluster": {"worker": HOSTS[0]}, "task": TASK}, "`TF_CONFIG.cluster.worker` must be a list"),
        ({"cluster": {"worker": [2001]}, "task": TASK}, "Entry 0 of `TF_CONFIG.cluster.worker`"),
        ({"cluster": {"worker": HOSTS, "ps": HOSTS[:1]}, "task": TASK}, "`TF_CONFIG.cluster.ps` repeats"),
        ({"cluster": {"chief": HOSTS}, "task": TASK}, "`TF_CONFIG.cluster.chief` must list one"),
        ({"cluster": {"worker": HOSTS}}, "`TF_CONFIG.task` must be a JSON object"),
        ({"cluster": {"worker": HOSTS}, "task": {"type": "chief", "index": 0}}, "`TF_CONFIG.task.type`"),
        ({"cluster": {"worker": HOSTS}, "task": {"type": ["worker"]}}, "`TF_CONFIG.task.type`"),
        *[
            ({"cluster": {"worker": HOSTS}, "task": {"type": "worker", **index}}, "`TF_CONFIG.task.index`")
            for index in [
                {},
                {"index": 2},
                {"index": -1},
                {"index": True},
                {"index": "$RANK"},
                {"index": 0.5},
            ]
        ],
    ],
)
def test_a_bad_tf_config_is_named_and_left_as_typed(config, message):
    os.environ["TF_CONFIG"] = text = config if isinstance(config, str) else json.dumps(config)
    with pytest.raises(ValueError, match=re.escape(message)):
        distribute.configure_cluster()
    assert os.environ["TF_CONFIG"] == text


@pytest.mark.parametrize(
    ("name", "jobs", "message"),
    [
        ("multi_worker_mirrored", {"worker": ["localhost"]}, "Entry 0 of `TF_CONFIG.cluster.worker`"),
        (
            "multi_worker_mirrored",
            {"worker": HOSTS[:1], "ps": HOSTS[1:]},
            "`TF_CONFIG.cluster.ps` has no use",
        ),
        ("parameter_server", {"worker": HOSTS}, "`TF_CONFIG.cluster.ps`"),
        ("parameter_server", {"worker": HOSTS[:1], "ps": HOSTS[1:]}, "Only the chief"),
    ],
)
def test_cluster_strategies_refuse_before_connecting(name, jobs, message):
    os.environ["TF_CONFIG"] = json.dumps({"cluster": jobs, "task": TASK})
    with pytest.raises(ValueError, match=re.escape(message)):
        distribute.get_distribution_strategy(name)
