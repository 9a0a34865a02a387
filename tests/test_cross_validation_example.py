"""examples/cross_validation.py, on a few random images."""

import contextlib
import signal

import numpy as np

from examples import cross_validation, fashion_mnist
from tests import toy
from tests.faults.children import exit_code, start


def run_example(runs, printed, *flags):
    random = np.random.default_rng(0)
    images, labels = random.integers(256, size=(500, 784), dtype="uint8"), random.integers(10, size=500)
    fashion_mnist.load_data = lambda folder: fashion_mnist.Data(*[fashion_mnist.Split(images, labels)] * 3)
    with open(printed, "w") as file, contextlib.redirect_stdout(file):
        cross_validation.main(["--data", "unused", "--runs", str(runs), *flags])


def test_killed_in_the_third_fold_it_prints_the_scores_of_an_unbroken_run(tmp_path):
    broken, unbroken, texts = tmp_path / "broken", tmp_path / "unbroken", [tmp_path / name for name in "abc"]
    assert exit_code(start(run_example, unbroken, texts[0])) == 0
    assert exit_code(start(run_example, broken, texts[1], "--kill-in-fold", "3")) == -signal.SIGKILL
    assert exit_code(start(run_example, broken, texts[2])) == 0
    expected, killed, resumed = (text.read_text().splitlines() for text in texts)
    assert killed == expected[:2] and [line for line in resumed if "already" not in line] == expected
    assert len(resumed) == len(expected) + 2 and len(toy.events(broken / "fold-3", "restore")) == 1
    # The labels are random, so a fold that had seen its held-out rows would score far higher.
    assert float(expected[-1].split()[2].rstrip("%,")) < 20
    toy.assert_same_state(broken / "fold-3", unbroken / "fold-3")
