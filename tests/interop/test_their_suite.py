"""Orbit's and Model Garden's own tests, run on this package."""

import pathlib
import subprocess
import sys

import pytest

TOOL = pathlib.Path(__file__).resolve().parents[3] / "shared/tools/orbit_suite.py"


@pytest.mark.skipif(not TOOL.exists(), reason="The runner of their suites is not beside this checkout.")
def test_as_many_pass_as_on_orbit_itself(tmp_path):
    done = subprocess.run([sys.executable, TOOL], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.splitlines()[-1:] == ["66 passed, 0 failed, 5 skipped"], done.stdout + done.stderr
