"""Runs the tests in buckets/ against a real S3 server, in a network namespace of their own."""

import importlib.util
import os
import pathlib
import subprocess
import sys

import pytest

from tests.storage.buckets import server


def test_everything_in_a_bucket(request):
    if not (namespace := server.namespace_command()):
        pytest.skip("No network namespace can be made here (`unshare -n`).")
    if not (server.program() and importlib.util.find_spec("obstore")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "It needs MinIO and obstore: `make test-buckets`."
        )
    files = sorted(pathlib.Path(__file__).with_name("buckets").glob("inside_*.py"))
    command = [
        *namespace,
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *files,
    ]
    command += ["--sample"] if request.config.getoption("--sample") else []
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    ended = subprocess.run(command, env=inherited, capture_output=True, text=True, timeout=1200)
    assert ended.returncode == 0, ended.stdout[-20_000:] + ended.stderr[-2000:]
