"""Each example of a custom loop is killed in the middle, run again, and compared with an unbroken run."""

import pathlib
import runpy
import signal
import sys
import time

import pytest

from tests import toy
from tests.faults.children import exit_code, start

EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"


def run_example(name, directory, arguments):
    sys.argv = [name, "--model-dir", str(directory), *arguments]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def assert_a_kill_changes_nothing(name, root, *arguments):
    killed = start(run_example, name, root / "killed", arguments)
    while killed.is_alive() and not (root / "killed/checkpoint").exists():
        time.sleep(0.01)
    killed.kill()
    assert exit_code(killed) == -signal.SIGKILL and not toy.events(root / "killed", "end")
    for directory in ("killed", "unbroken"):
        assert exit_code(start(run_example, name, root / directory, arguments)) == 0
    assert toy.events(root / "killed", "restore") and not toy.events(root / "unbroken", "warning")
    toy.assert_same_state(root / "killed", root / "unbroken")
    return [event["metrics"] for event in toy.events(root / "unbroken", "eval")]


def test_the_dcgan(tmp_path):
    scores = assert_a_kill_changes_nothing("dcgan.py", tmp_path, "--epochs", "4")
    assert scores[-1]["distance"] < scores[0]["distance"]


def test_the_transformer(tmp_path):
    scores = assert_a_kill_changes_nothing("text_transformer.py", tmp_path, "--steps", "50")
    assert scores[-1]["val_loss"] < 3.5 and scores[-1]["sparsity"] == pytest.approx(0.5, abs=0.01)
