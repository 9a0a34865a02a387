"""Checks the host lists and the TF_CONFIG variable that describe a cluster, which are often typed by hand."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from stationkeep import _checks

_JOBS = ("chief", "worker", "ps", "evaluator")
_ADDRESS = re.compile(r"(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})", re.ASCII)
_EXAMPLE = '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'


def configure_cluster(worker_hosts: str | Sequence[str] | None = None, task_index: int = -1) -> int:
    """Sets TF_CONFIG from a host list, unless it already describes a cluster.

    Args:
        worker_hosts: Every worker's "host:port", separated by commas or as a list.
        task_index: This process's place in that list. A single worker needs none.

    Returns:
        The number of workers, the chief included: 1 where there is no cluster.
    """
    cluster = tidy_tf_config().get("cluster")
    if cluster:
        return len(cluster.get("chief", ())) + len(cluster.get("worker", ()))
    if worker_hosts is None or worker_hosts == "":
        return 1
    if isinstance(worker_hosts, str):
        worker_hosts = worker_hosts.strip().removesuffix(",").split(",")
    hosts = _addresses("`worker_hosts`", worker_hosts, seen=set())
    if not hosts:
        return 1
    if task_index == -1 and len(hosts) > 1:
        raise ValueError(f"Must specify task_index: `worker_hosts` lists {len(hosts)} workers.")
    index = 0 if task_index == -1 else _task_index("task_index", task_index, len(hosts))
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": {"worker": hosts}, "task": {"type": "worker", "index": index}}
    )
    return len(hosts)


def tidy_tf_config() -> dict[str, Any]:
    """Checks TF_CONFIG, rewrites it without stray spaces, and returns it as a dict, which is empty if unset."""
    text = os.environ.get("TF_CONFIG", "").strip()
    if not text:
        os.environ.pop("TF_CONFIG", None)  # TensorFlow fails to parse a blank one.
        return {}
    try:
        config = json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(
            f"TF_CONFIG is not valid JSON ({error}). It looks like {_EXAMPLE}. Received: {text!r}"
        ) from None
    _require_object("TF_CONFIG", config)
    # Platforms add fields of their own, so unknown ones are an error only where no cluster was found.
    if "cluster" in config or set(config) - {"environment", "rpc_layer", "session_master"}:
        config["cluster"] = _cluster(config.get("cluster"))
        config["task"] = _task(config.get("task"), config["cluster"])
    os.environ["TF_CONFIG"] = json.dumps(config)
    return config


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key.strip() in fields:
            raise ValueError(f"TF_CONFIG has the field {key!r} twice.")
        fields[key.strip()] = value
    return fields


def _require_object(field: str, value: Any) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"`{field}` must be a JSON object, as in {_EXAMPLE}. Received: {value!r}")


def _cluster(jobs: Any) -> dict[str, list[str]]:
    _require_object("TF_CONFIG.cluster", jobs)
    seen: set[str] = set()
    cluster = {}
    for job, hosts in jobs.items():
        _checks.one_of("TF_CONFIG.cluster's job", job, _JOBS)
        if addresses := _addresses(f"`TF_CONFIG.cluster.{job}`", hosts, seen):
            cluster[job] = addresses
    if len(cluster.get("chief", ())) > 1:
        raise ValueError(f"`TF_CONFIG.cluster.chief` must list one host. Received: {cluster['chief']!r}")
    if "chief" not in cluster and "worker" not in cluster:
        raise ValueError(f"`TF_CONFIG.cluster` lists no worker and no chief. Received: {jobs!r}")
    return cluster


def _task(task: Any, cluster: dict[str, list[str]]) -> dict[str, Any]:
    _require_object("TF_CONFIG.task", task)
    job = task.get("type")
    job = job.strip() if isinstance(job, str) else job
    sizes = {name: len(hosts) for name, hosts in cluster.items()}
    # An evaluator is not part of the training cluster, so it need not be listed.
    sizes["evaluator"] = 1
    _checks.one_of("TF_CONFIG.task.type", job, list(sizes))
    index = task.get("index", 0 if sizes[job] == 1 else None)
    return {**task, "type": job, "index": _task_index("TF_CONFIG.task.index", index, sizes[job])}


def _task_index(field: str, value: Any, count: int) -> int:
    if isinstance(value, str) and value.strip().isdecimal():  # Shell scripts tend to quote it.
        value = int(value)
    index = _checks.integer(field, value, minimum=0)
    if index >= count:
        raise ValueError(f"`{field}` must be below {count}, the number of hosts listed. Received: {value!r}")
    return index


def _addresses(field: str, hosts: Any, seen: set[str]) -> list[str]:
    if not isinstance(hosts, list | tuple):
        raise ValueError(f'{field} must be a list of "host:port" strings. Received: {hosts!r}')
    addresses = []
    for position, host in enumerate(hosts):
        match = _ADDRESS.fullmatch(host.strip()) if isinstance(host, str) else None
        if not match or not 0 < int(match[1]) < 2**16:
            raise ValueError(
                f'Entry {position} of {field} must be "host:port", with a port from 1 to 65535. '
                f"Received: {host!r}"
            )
        if match[0].lower() in seen:
            raise ValueError(f"{field} repeats {match[0]!r}. Each task needs an address of its own.")
        seen.add(match[0].lower())
        addresses.append(match[0])
    return addresses
